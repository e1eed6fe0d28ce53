// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The indexer's scores for a prompt, where the tensor cores are the limit. A thread block takes
// neighbouring tokens over a span of keys. The keys are the MMAs' rows, and pass through shared
// memory. Each warp keeps two slots of 32 heads in registers, as the columns: those of two tokens,
// or all of one that has more heads.

#include "cuda/launch.h"
#include "cuda/paged.h"
#include "cuda/threads.h"

namespace gpu {

constexpr int kPromptWarps = 8, kSlotHeads = 32, kSpanKeys = 512, kStageKeys = 64;
constexpr int kKeyChunks = kIndexWidth / kChunk;

struct ScorePrompt {
  Paged context;  // tokens that see at most top_k get no scores
  Array queries;  // halves, [tokens, heads, width], after RoPE, and on 16-byte boundaries
  Array weights;  // [tokens, heads]
  Array scores;   // float32 [tokens, at least the longest context]
  int top_k;

  GGUF_INLINE int slots_each() const { return queries.inner > kSlotHeads ? 2 : 1; }
};

// Rows are padded, so that a quarter of a warp reads from all banks.
using KeyStage = uint4[kStageKeys][kIndexWidth / 8 + 4];

// As in gemm_step.h, thread t of a group takes columns 8t to 8t + 7 of each chunk. Padding is
// zeros.
struct Slot {
  uint4 queries[kSlotHeads / 8][kKeyChunks];
  float weights[kSlotHeads / 8][2];

  GGUF_INLINE void load(const ScorePrompt& p, int token, int first_head) {
    const int heads = token < p.context.tokens ? p.queries.inner : 0;
#pragma unroll
    for (int n = 0; n < kSlotHeads / 8; ++n) {
      const int head = first_head + 8 * n + mma_group();
      const uint16_t* query = get_16bit_row(p.queries, token) + head * p.queries.inner_stride;
#pragma unroll
      for (int c = 0; c < kKeyChunks; ++c) {
        const bool exists = head < heads && c * kChunk < p.queries.width;
        queries[n][c] =
            exists ? reinterpret_cast<const uint4*>(query)[4 * c + thread_in_group()] : uint4{};
      }
    }
    const float weight =
        first_head + lane() < heads ? read(p.weights, token, first_head + lane()) : 0;
#pragma unroll
    for (int i = 0; i < kSlotHeads / 4; ++i) {
      weights[i / 2][i % 2] =
          __shfl_sync(kFullWarpMask, weight, i / 2 * 8 + 2 * thread_in_group() + i % 2);
    }
  }

  // The thread's part of the scores of keys g and g + 8.
  template <bool IsFloat16>
  GGUF_INLINE float2 score(const uint32_t (&keys)[2 * kKeyChunks][4]) const {
    float dots[kSlotHeads / 8][4] = {};
#pragma unroll
    for (int step = 0; step < 2 * kKeyChunks; ++step) {
#pragma unroll
      for (int n = 0; n < kSlotHeads / 8; ++n) {
        const uint4 q = queries[n][step / 2];
        mma_16bit<IsFloat16>(dots[n], keys[step], step % 2 ? uint2{q.z, q.w} : uint2{q.x, q.y});
      }
    }
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kSlotHeads / 2; ++i) {
      sums[i / 2 % 2] += weights[i / 4][i % 2] * fmaxf(dots[i / 4][i % 4], 0);
    }
    return {sums[0], sums[1]};
  }
};

// Of two lanes that differ in `bit`, the lower gets the sum of their `low`, and the other of
// `high`.
GGUF_INLINE float sum_across(int bit, float low, float high) {
  const bool is_high = lane() & bit;
  return (is_high ? high : low) + __shfl_xor_sync(kFullWarpMask, is_high ? low : high, bit);
}

// Keys [begin, end) of one request. The thread writes those before `own_end` to `scores`.
template <bool IsFloat16>
GGUF_INLINE void score_span(const ScorePrompt& p, const int* blocks, int begin, int end,
                            const Slot (&slots)[2], float* scores, int own_end,
                            KeyStage (&stages)[2]) {
  // Four threads copy a key.
  const auto row_at = [&](int first) {
    return p.context.row(blocks, min(first + int(threadIdx.x) / 4, end - 1)) +
           16 * thread_in_group();
  };
  const uint8_t* row = row_at(begin);
  const auto start = [&](int first, int stage) {
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c) {
      start_copy(stages[stage][threadIdx.x / 4] + 4 * c + thread_in_group(), row + 2 * kChunk * c,
                 c * kChunk < p.queries.width);
    }
    close_copy_group();
    row = row_at(first + kStageKeys);
  };
  __syncthreads();  // the last request's keys have been used
  start(begin, 0);
  const bool is_served = __ballot_sync(kFullWarpMask, own_end > begin);
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += kStageKeys, stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    if (first + kStageKeys < end) start(first + kStageKeys, stage ^ 1);
    if (!is_served) continue;
#pragma unroll 2
    for (int sixteen = 0; sixteen < kStageKeys; sixteen += 16) {
      const int key = sixteen + mma_group();
      uint32_t keys[2 * kKeyChunks][4];
#pragma unroll
      for (int i = 0; i < 2 * kKeyChunks; ++i) {
        const int c = i / 2, half = i % 2;
        const uint4 eight = stages[stage][key + 8 * half][4 * c + thread_in_group()];
        keys[2 * c][half] = eight.x, keys[2 * c][half + 2] = eight.y;
        keys[2 * c + 1][half] = eight.z, keys[2 * c + 1][half + 2] = eight.w;
      }
      // Thread t of a quad ends with slot t / 2, and with the lower or the upper key.
      const float2 a = slots[0].score<IsFloat16>(keys), b = slots[1].score<IsFloat16>(keys);
      float score = sum_across(1, sum_across(2, a.x, b.x), sum_across(2, a.y, b.y));
      if (p.slots_each() == 2) score += __shfl_xor_sync(kFullWarpMask, score, 2);
      if (const int at = first + key + lane() % 2 * 8; at < own_end) scores[at] = score;
    }
  }
}

// Thread blocks that share a span have consecutive numbers.
extern "C" __global__ void __launch_bounds__(32 * kPromptWarps, 1)
    score_prompt(const __grid_constant__ ScorePrompt p) {
  __shared__ KeyStage stages[2];
  const int each = p.slots_each(), count = 2 * kPromptWarps / each;
  const int tiles = cdiv(p.context.tokens, count);
  const int first = blockIdx.x % tiles * count, begin = blockIdx.x / tiles * kSpanKeys;
  wait_for_earlier_kernels();
  // In every warp, each lane follows one of the tokens.
  int length = lane() < count ? p.context.length(first + lane()) : 0;
  if (length <= max(p.top_k, begin)) length = 0;
  const int request = length ? p.context.requests[first + lane()] : -1;
  if (!__ballot_sync(kFullWarpMask, length)) return;

  Slot slots[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    slots[i].load(p, first + (2 * warp() + i) / each, i % each * kSlotHeads);
  }
  const int slot = 2 * warp() + thread_in_group() / 2, own = slot / each;
  float* scores = static_cast<float*>(p.scores.data) + (first + own) * p.scores.outer_stride;
  // The tokens may belong to several requests, which take turns.
#pragma unroll 1
  while (const uint32_t left = __ballot_sync(kFullWarpMask, length)) {
    const int next = __ffs(left) - 1;
    const int served = request == __shfl_sync(kFullWarpMask, request, next) ? length : 0;
    const int end = min(__reduce_max_sync(kFullWarpMask, served), begin + kSpanKeys);
    const int own_length = __shfl_sync(kFullWarpMask, served, own),
              own_end = slot % each ? 0 : own_length;
    const int* blocks = p.context.blocks_of(first + next);
    p.queries.dtype == kFloat16
        ? score_span<true>(p, blocks, begin, end, slots, scores, own_end, stages)
        : score_span<false>(p, blocks, begin, end, slots, scores, own_end, stages);
    length -= served;
  }
}

REGISTER_KERNEL(score_prompt, 0);

}  // namespace gpu
