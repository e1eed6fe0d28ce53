// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Sparse attention for many tokens, which fill the GPU without splits. A thread block takes all
// selected rows of one token, with a team for each 8 of its heads.

#include "cuda/attend_rows.h"
#include "cuda/launch.h"

namespace gpu {

constexpr int kMostTeams = 4;

struct AttendWhole {
  Paged context;
  Array absorbed;       // halves, [tokens, heads, kLatent]. Heads start on 4-byte boundaries
  Array turned;         // the same for [tokens, heads, kRope], after RoPE
  Array out;            // as `absorbed`, and contiguous
  const int* selected;  // [tokens, selected_stride]: positions, or -1
  float* log_sums;      // [tokens, heads]: log2 of softmax's denominator, or kEmptyLogSum. Or null
  int selected_stride;
  int top_k;  // 0 for dense attention
  float scale;
};

// A list ends in padding if its context is short or shared with other ranks. That is left out.
GGUF_INLINE Listed list_of(const AttendWhole& p, int token) {
  const int length = p.context.length(token);
  const int* positions = p.selected + int64_t{token} * p.selected_stride;
  int end = p.top_k ? min(length, p.top_k) : length;
  if (p.top_k && end && positions[end - 1] < 0) end = 0;
#pragma unroll 8
  for (int i = end + lane(); i < p.top_k; i += 32) end = positions[i] < 0 ? end : i + 1;
  return {positions, 0, __reduce_max_sync(kFullWarpMask, end), p.top_k == 0};
}

template <bool IsFloat16, bool IsFp8>
GGUF_INLINE void attend_token(const AttendWhole& p, AttendMemory<kMostTeams>& shared) {
  const int heads = p.out.inner, teams = blockDim.x / (32 * kAttendWarps), t = thread_in_group();
  const int parts = cdiv(heads, teams * kGroupHeads), token = blockIdx.x / parts;
  const int first_head = (blockIdx.x % parts * teams + team()) * kGroupHeads;
  const auto head_of = [&](const Array& array, int head) {
    return get_16bit_row(array, token) + min(first_head + head, heads - 1) * array.inner_stride;
  };
  const auto [softmax, sums] = attend_rows<IsFloat16, IsFp8>(
      p.context, token, list_of(p, token), p.scale, shared, [&](Query& query) {
#pragma unroll
        for (int step = 0; step < kWarpSteps; ++step) {
          query[step] = query_part(head_of(p.absorbed, mma_group()) + column_of_step(step));
        }
        query[kWarpSteps] = query_part(head_of(p.turned, mma_group()) + 16 * quarter());
      });

  const float total = warp_reduce_sum<4>(softmax.total),
              inverse = total == 0 ? 0 : __fdividef(1, total);
  if (const int head = first_head + mma_group();
      p.log_sums && quarter() == 0 && t == 0 && head < heads) {
    p.log_sums[int64_t{token} * heads + head] =
        total == 0 ? kEmptyLogSum : softmax.largest + log2f(total);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float factor = __shfl_sync(kFullWarpMask, inverse, 4 * (2 * t + i));
    if (first_head + 2 * t + i >= heads) continue;
    uint16_t* to = head_of(p.out, 2 * t + i) + mma_group();
#pragma unroll
    for (int step = 0; step < kWarpSteps; ++step) {
      to[column_of_step(step)] = to_half(sums[step][i] * factor, IsFloat16);
      to[column_of_step(step) + 8] = to_half(sums[step][i + 2] * factor, IsFloat16);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * kAttendWarps * kMostTeams, 1)
    attend_whole(const __grid_constant__ AttendWhole p) {
  __shared__ AttendMemory<kMostTeams> shared;
  wait_for_earlier_kernels();
  const bool is_float16 = p.absorbed.dtype == kFloat16;
  if (p.context.cache.dtype == kBytes) {
    is_float16 ? attend_token<true, true>(p, shared) : attend_token<false, true>(p, shared);
  } else {
    is_float16 ? attend_token<true, false>(p, shared) : attend_token<false, false>(p, shared);
  }
}

REGISTER_KERNEL(attend_whole, 0);

}  // namespace gpu
