// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The loop of sparse attention in the latent's space. A team of four warps takes 8 heads of one
// token over its selected rows, 16 at a time. The heads are the 8 columns of both MMAs, so none is
// padding:
//
//     scores [16 rows, heads]  = rows [16, 576]           times the queries' transpose
//     sums [512, heads]       += the latents' transpose   times softmax's weights [16, heads]
//
// Each warp takes a quarter of the 576 columns, and then a quarter of the 512. The queries stay in
// registers. A thread block's teams share the rows, and the first team copies them.
#pragma once

#include "cuda/paged.h"
#include "cuda/threads.h"

namespace gpu {

constexpr int kAttendWarps = 4, kGroupHeads = 8;

GGUF_INLINE int team() { return warp() / kAttendWarps; }
GGUF_INLINE int quarter() { return warp() % kAttendWarps; }

// Rows are padded, so that the eight of a matrix lie in different banks.
using Stage = uint16_t[kStageRows][kLatent + kRope + 8];

// Each warp's part of the logits. An entry has those of rows r and r + 8 for one head.
struct alignas(16) TeamScores {
  float2 parts[kAttendWarps][kGroupHeads * kStageRows / 2];

  // Swizzled to avoid bank conflicts. Rows 2i and 2i + 1 stay adjacent.
  GGUF_INLINE static int get_index(int head, int row) { return (8 * head + row) ^ (head / 2 * 4); }
};

template <int Teams>
struct AttendMemory {
  // One stage loads while the other is used. Those of an fp8 cache are first decoded.
  union alignas(16) {
    Stage stages[2];
    struct {
      uint8_t stages[2][kStageRows][kFp8RowBytes];
      Stage decoded;
    } fp8;
  };
  TeamScores scores[Teams];
  bool is_row[2][kStageRows];
};

// Eight threads copy each row. A null `row` becomes zeros, since 0 times a stale NaN is NaN.
template <bool IsFp8>
GGUF_INLINE void start_row_copy(void* destination, const uint8_t* row, const void* cache_data) {
  constexpr int kBytes = IsFp8 ? kFp8RowBytes : 2 * (kLatent + kRope);
  const uint8_t* source = row ? row : static_cast<const uint8_t*>(cache_data);
#pragma unroll
  for (int first = 0; first < kBytes; first += 8 * 16) {
    const int offset = first + threadIdx.x % 8 * 16;
    if (offset < kBytes) {
      start_copy(static_cast<uint8_t*>(destination) + offset, source + offset, row != nullptr);
    }
  }
}

// Converts a row of an fp8 cache. The caller is thread `index` of the `num_threads` that share it.
template <bool IsFloat16>
GGUF_INLINE void dequantize_row(uint16_t* destination, const uint8_t* from, int index,
                                int num_threads) {
  uint2* to = reinterpret_cast<uint2*>(destination);
  // An F8_E4M3's bits are moved into a float16, which then is 256 times too small.
  const float scale = *reinterpret_cast<const float*>(from + kFp8ScaleAt) * 256;
#pragma unroll 4
  for (int i = index; i < kLatent / 4; i += num_threads) {
    const uint32_t word = reinterpret_cast<const uint32_t*>(from)[i];
    const auto pair = [&](uint32_t picks) {
      const uint32_t bytes = __byte_perm(word, 0, picks);  // each in the top of 16 bits
      const uint32_t both = (bytes & 0x80008000u) | (bytes >> 1 & 0x3f803f80u);
      return pack_halves<IsFloat16>(from_float16(both) * scale, from_float16(both >> 16) * scale);
    };
    to[i] = {pair(0x1404), pair(0x3424)};
  }
#pragma unroll 2
  for (int i = index; i < kRope / 4; i += num_threads) {
    const uint2 four = reinterpret_cast<const uint2*>(from + kFp8RopeAt)[i];
    const auto pair = [](uint32_t both) {
      return IsFloat16 ? to_halves(from_half(both, false), from_half(both >> 16, false), true)
                       : both;
    };
    to[kLatent / 4 + i] = {pair(four.x), pair(four.y)};
  }
}

constexpr int kWarpLatent = kLatent / kAttendWarps, kWarpSteps = kWarpLatent / 16;

// The first column of a warp's step. Its last step is in the RoPE key.
GGUF_INLINE int column_of_step(int step) {
  return step < kWarpSteps ? quarter() * kWarpLatent + 16 * step : kLatent + 16 * quarter();
}

// A thread's part of its quad's head, for each step.
using Query = uint2[kWarpSteps + 1];

GGUF_INLINE uint2 query_part(const uint16_t* sixteen) {
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(sixteen) + thread_in_group();
  return {pairs[0], pairs[4]};
}

// A running softmax. Each quad follows its own head, and every warp does so alike.
struct Softmax {
  float largest = -INFINITY, total = 0;  // `total` is the thread's own part

  // Turns the thread's four scores into weights. Returns the factor for earlier sums.
  GGUF_INLINE float weigh(float (&scores)[4]) {
    float now = fmaxf(fmaxf(largest, fmaxf(scores[0], scores[1])), fmaxf(scores[2], scores[3]));
    now = fmaxf(now, __shfl_xor_sync(kFullWarpMask, now, 1));
    now = fmaxf(now, __shfl_xor_sync(kFullWarpMask, now, 2));
    const float base = now == -INFINITY ? 0 : now, factor = exp2f(largest - base);
    largest = now;
    total *= factor;
#pragma unroll
    for (float& score : scores) total += score = exp2f(score - base);
    return factor;
  }
};

// Entries [begin, end) of a token's list. A position outside its context counts for nothing.
struct Listed {
  const int* positions;
  int begin, end;
  bool is_dense = false;  // if so, entry i is position i
};

// sums[step][i] is that of head 2t + i % 2, and of column column_of_step(step) + g + i / 2 * 8.
struct Attended {
  Softmax softmax;
  float sums[kWarpSteps][4] = {};
};

// Adds 16 rows to `result`. It has one block barrier, and another must separate two calls. The
// logits' MMAs form `Chains` independent chains, which trades registers for latency.
template <bool IsFloat16, int Chains, class RowMask>
GGUF_INLINE void attend_tile(const Stage& rows, const Query& query, float sm_scale,
                             TeamScores& scores, Attended& result, RowMask is_visible) {
  auto& [softmax, sums] = result;
  const int t = thread_in_group();
  float dots[Chains][4] = {};
#pragma unroll
  for (int step = 0; step <= kWarpSteps; ++step) {
    uint32_t keys[4];
    load_matrices<false>(keys, rows[lane() % 16] + column_of_step(step) + lane() / 16 * 8);
    mma_16bit<IsFloat16>(dots[step % Chains], keys, query[step]);
  }
#pragma unroll
  for (int i = 4; i < 4 * Chains; ++i) dots[0][i % 4] += dots[i / 4][i % 4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    scores.parts[quarter()][TeamScores::get_index(2 * t + i, mma_group())] = {dots[0][i],
                                                                              dots[0][i + 2]};
  }
  __syncthreads();

  // Read back by head, the logits are in the order of the second MMA's operand.
  float weights[4] = {};
#pragma unroll
  for (const auto& part : scores.parts) {
    const float4 logits =
        *reinterpret_cast<const float4*>(part + TeamScores::get_index(mma_group(), 2 * t));
    weights[0] += logits.x, weights[1] += logits.z, weights[2] += logits.y, weights[3] += logits.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float logit = weights[i] * (sm_scale * 1.44269504f);
    weights[i] = is_visible(2 * t + i % 2 + i / 2 * 8) ? logit : -INFINITY;
  }
  const float factor = softmax.weigh(weights);
  const float factors[] = {__shfl_sync(kFullWarpMask, factor, 8 * t),
                           __shfl_sync(kFullWarpMask, factor, 8 * t + 4)};
  const uint2 operand = {to_halves(weights[0], weights[1], IsFloat16),
                         to_halves(weights[2], weights[3], IsFloat16)};
#pragma unroll
  for (int step = 0; step < kWarpSteps; ++step) {
    uint32_t latents[4];
    load_matrices<true>(
        latents, rows[lane() % 8 + lane() / 16 * 8] + column_of_step(step) + lane() / 8 % 2 * 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[step][i] *= factors[i % 2];
    mma_16bit<IsFloat16>(sums[step], latents, operand);
  }
}

template <bool IsFloat16, bool IsFp8, class Memory, class LoadQuery>
GGUF_INLINE Attended attend_rows(const Paged& context, int token, Listed list, float scale,
                                 Memory& shared, LoadQuery load_query) {
  const int length = context.length(token);
  const int* blocks = context.blocks_of(token);
  const auto position_at = [&](int first) {
    const int i = first + threadIdx.x / 8;
    return i >= list.end ? -1 : list.is_dense ? i : list.positions[i];
  };
  // A row is two dependent loads away, so each is issued a stage before its result is needed.
  int block, row;
  const auto look_up = [&](uint32_t position) {
    const uint32_t size = context.cache.inner;
    block = position < uint32_t(length) ? blocks[position / size] : -1, row = position % size;
  };
  int position = position_at(list.begin + kStageRows);
  look_up(position_at(list.begin));
  const auto start = [&](int first, int stage) {
    if (first < list.end && team() == 0) {
      const uint8_t* from = block < 0 ? nullptr : cache_row(context.cache, block, row);
      const int r = threadIdx.x / 8;
      void* destination = shared.stages[stage][r];
      if (IsFp8) destination = shared.fp8.stages[stage][r];
      start_row_copy<IsFp8>(destination, from, context.cache.data);
      if (threadIdx.x % 8 == 0) shared.is_row[stage][r] = from != nullptr;
      look_up(position), position = position_at(first + 2 * kStageRows);
    }
    close_copy_group();
  };
  start(list.begin, 0);
  Query query;
  load_query(query);

  Attended result;
#pragma unroll 1
  for (int first = list.begin, stage = 0; first < list.end; first += kStageRows, stage ^= 1) {
    start(first + kStageRows, stage ^ 1);
    wait_for_copies<1>();
    __syncthreads();
    if constexpr (IsFp8) {
      if (const int r = threadIdx.x / 8; team() == 0) {
        dequantize_row<IsFloat16>(shared.fp8.decoded[r], shared.fp8.stages[stage][r],
                                  threadIdx.x % 8, 8);
      }
      __syncthreads();
    }
    const Stage& rows = IsFp8 ? shared.fp8.decoded : shared.stages[stage];

    attend_tile<IsFloat16, 1>(rows, query, scale, shared.scores[team()], result,
                              [&](int row) { return shared.is_row[stage][row]; });
    __syncthreads();  // before this stage is loaded again
  }
  return result;
}

}  // namespace gpu
