// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The input of a decode GEMM. The kernel that produces it quantizes it to int8, in the order of
// the MMA's B fragments, so a GEMM only loads it.
#pragma once

#include "cuda/panel.h"
#include "cuda/threads.h"

namespace gpu {

// One step (256 columns) of 8 tokens. The loads of consecutive tokens coalesce, and those of
// gathered tokens use whole 32-byte sectors.
struct alignas(16) Q8Tile {
  // [pair of chunks, token, threadID_in_group]: words t and t + 4 of both chunks.
  uint4 quants[kStepChunks / 2][kTileTokens][4];
  float scales[kTileTokens][kStepChunks];
  // [token, chunk % 4, chunk / 4, half]: scale times the sum of 16 quants.
  float sums[kTileTokens][4][2][2];
  // The sum of squares before the norm weight.
  float squares[kTileTokens][kStepChunks];

  // Zeroes the scales of `chunk` if it follows `last_chunk`, since a GEMM reads the whole step.
  GGUF_INLINE void clear_padding(uint32_t token, uint32_t last_chunk, uint32_t chunk) {
    if (last_chunk < chunk) {
      scales[token][chunk] = squares[token][chunk] = 0;
      sums[token][chunk % 4][chunk / 4][0] = sums[token][chunk % 4][chunk / 4][1] = 0;
    }
  }
};

// [num_tokens, 32 * num_chunks], in the forms that the consumers' weights need. Either may be null.
struct Activations {
  Q8Tile* quantized;  // [num_steps, num_tiles], for quantized weights
  Array unquantized;  // fp16 or bf16, for float weights. Rows are 16-byte aligned
  int num_chunks, num_tiles;
  // For a GEMM that is batched by head, each head starts a step. Otherwise this is num_chunks.
  int chunks_per_head;

  GGUF_INLINE Q8Tile& get_tile(uint32_t token, uint32_t step) const {
    return quantized[step * num_tiles + token / kTileTokens];
  }

  // The whole warp calls this. Each 8 lanes hold one chunk of one token, four columns in a lane.
  // `squares` is the lane's sum of squares, for `compute_inverse_rms`.
  GGUF_INLINE void store(uint32_t token, uint32_t chunk, float4 values, bool is_valid,
                         float squares = 0) const {
    const uint32_t word = lane() % 8;
    if (unquantized.data && is_valid)
      write_four(unquantized, token, chunk * kChunk + 4 * word, values);
    if (!quantized) return;
    const float columns[] = {values.x, values.y, values.z, values.w};
    // Comparing bits as integers ranks NaN and infinity highest, so they reach the result through
    // the scale. A float maximum would skip NaN.
    uint32_t max_bits = 0;
#pragma unroll
    for (float value : columns) max_bits = max(max_bits, __float_as_uint(value) & 0x7fffffffu);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      max_bits = max(max_bits, __shfl_xor_sync(kFullWarpMask, max_bits, step));
    }
    squares = warp_reduce_sum<8>(squares);
    const float max_magnitude = __uint_as_float(max_bits), scale = max_magnitude * (1.0f / 127);
    const float inverse_scale = max_magnitude > 1e-30f ? __fdividef(127, max_magnitude) : 0;
    uint32_t quants = 0;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Adding 1.5 * 2^23 leaves a small float's nearest integer in its low byte.
      const float biased = columns[i] * inverse_scale + 0x1.8p23f;
      quants |= (__float_as_uint(biased) & 255) << 8 * i;
      sum += biased - 0x1.8p23f;
    }
    sum = warp_reduce_sum<4>(sum);
    if (!is_valid) return;
    uint32_t first_step = 0;
    if (chunks_per_head != num_chunks) {
      first_step = chunk / chunks_per_head * cdiv(chunks_per_head, kStepChunks);
      chunk %= chunks_per_head;
    }
    Q8Tile& tile = get_tile(token, first_step + chunk / kStepChunks);
    const uint32_t row = token % kTileTokens, index = chunk % kStepChunks;
    reinterpret_cast<uint32_t*>(tile.quants[index / 2][row] + word % 4)[index % 2 * 2 + word / 4] =
        quants;
    if (word % 4 == 0) tile.sums[row][index % 4][index / 4][word / 4] = scale * sum;
    if (word == 0) tile.scales[row][index] = scale, tile.squares[row][index] = squares;
    if (int(chunk) == chunks_per_head - 1) tile.clear_padding(row, index, word);
  }

  // An RMSNorm between two GEMMs needs no launch. The first applies the norm's weight and stores
  // the squares, and the second multiplies its sums by `compute_inverse_rms`.
  GGUF_INLINE float compute_inverse_rms(uint32_t token, float eps) const {
    const int num_steps = cdiv(num_chunks, kStepChunks);
    float sum = 0;
    constexpr int kUnroll = 8;
#pragma unroll 1
    for (int first_step = 0; first_step < num_steps; first_step += kUnroll) {
      float4 squares[kUnroll][2] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first_step + i >= num_steps) continue;
        const float* source = get_tile(token, first_step + i).squares[token % kTileTokens];
        squares[i][0] = reinterpret_cast<const float4*>(source)[0];
        squares[i][1] = reinterpret_cast<const float4*>(source)[1];
      }
#pragma unroll
      for (const auto& [a, b] : squares) sum += (a.x + a.y + a.z + a.w) + (b.x + b.y + b.z + b.w);
    }
    return rsqrtf(__fdividef(sum, num_chunks * kChunk) + eps);
  }
};

}  // namespace gpu
