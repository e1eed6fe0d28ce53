// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A token's rows of the two caches: norm, RoPE and the write. Each takes one warp, which
// loads all but the GEMM's result before its PDL wait.
#pragma once

#include "cuda/paged.h"
#include "cuda/threads.h"

namespace gpu {

// The nearest F8_E4M3 of a value up to 256, with ties to even.
GGUF_INLINE uint32_t to_fp8(float value) {
  const uint32_t bits = __float_as_uint(value), size = bits & 0x7fffffffu;
  // Under 2^-6 it is subnormal: a multiple of 2^-9, as the lowest bit of the float 2^14 is.
  const uint32_t small = __float_as_uint(__uint_as_float(size) + 0x1p14f) & 15;
  // Otherwise, lower the exponent's bias from 127 to 7, and round off 20 bits.
  const uint32_t normal = (size - (120u << 23) + 0x7ffffu + (size >> 20 & 1)) >> 20 & 127;
  return (bits >> 24 & 128) | (size < 121u << 23 ? small : normal);
}

struct LatentStore {
  Array given;  // [tokens, kLatent + kRope]
  Array gain;   // [1, kLatent]
  Array cache;
  const int64_t* slots;  // [tokens]. A negative one is padding
  Rope rope;
  float eps;
  int tokens;

  GGUF_INLINE void store(int token) const {
    const int64_t slot = token < tokens ? __ldcg(slots + token) : -1;
    if (slot < 0) return;
    constexpr int kEach = kLatent / 32;
    const bool is_float16 = given.dtype == kFloat16, is_fp8 = cache.dtype == kBytes;
    const uint16_t *from = get_16bit_row(given, token), *gains = get_16bit_row(gain, 0);
    const auto at = [&](int column) { return from_half(from[column], is_float16); };
    float values[kEach], squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      values[i] = from_half(__ldcg(gains + 32 * i + lane()), is_float16);
    const auto rotation = rope.load_rotation(__ldcg(rope.positions + token), lane());
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float value = at(32 * i + lane());
      squares += value * value;
      values[i] *= value;
    }
    const int first = rope.first(lane()), second = rope.second(lane());
    const float2 turned = rotation(at(kLatent + first), at(kLatent + second));
    const float factor = rsqrtf(warp_reduce_sum(squares) * (1.0f / kLatent) + eps);

    uint8_t* row = cache_slot(cache, slot);
    uint16_t* key = reinterpret_cast<uint16_t*>(row + (is_fp8 ? kFp8RopeAt : 2 * kLatent));
    key[first] = to_half(turned.x, is_float16 && !is_fp8);
    key[second] = to_half(turned.y, is_float16 && !is_fp8);
    if (!is_fp8) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        reinterpret_cast<uint16_t*>(row)[32 * i + lane()] = to_half(values[i] * factor, is_float16);
      }
      return;
    }
    // The largest magnitude, rounded down to a power of two, and at least 2^-100.
    uint32_t power = 27u << 23;
#pragma unroll
    for (float& value : values) power = max(power, __float_as_uint(value *= factor) & 0x7f800000u);
    const float scale = __uint_as_float(__reduce_max_sync(kFullWarpMask, power)) * (1.0f / 128);
    const float inverse = __uint_as_float((254u << 23) - __float_as_uint(scale));
#pragma unroll
    for (int i = 0; i < kEach; ++i) row[32 * i + lane()] = to_fp8(values[i] * inverse);
    if (lane() == 0) *reinterpret_cast<float*>(row + kFp8ScaleAt) = scale;
  }
};

// The indexer's key: a layer norm, then RoPE on its first kRope columns.
struct KeyStore {
  Array given;  // [tokens, width], with whole chunks and from kRope to kIndexWidth columns
  const float* gain;
  const float* bias;
  Array cache;
  const int64_t* slots;
  Rope rope;
  float eps;
  int tokens;

  GGUF_INLINE void store(int token) const {
    const int64_t slot = token < tokens ? __ldcg(slots + token) : -1;
    if (slot < 0) return;
    constexpr int kEach = kIndexWidth / 32;
    const int width = given.width;
    const bool is_float16 = given.dtype == kFloat16;
    int columns[kEach];
    float values[kEach], gains[kEach], biases[kEach], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      columns[i] = i == 0 ? rope.first(lane()) : i == 1 ? rope.second(lane()) : 32 * i + lane();
      const int column = min(columns[i], width - 1);
      gains[i] = __ldcg(gain + column), biases[i] = __ldcg(bias + column);
    }
    const auto rotation = rope.load_rotation(__ldcg(rope.positions + token), lane());
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = from_half(get_16bit_row(given, token)[min(columns[i], width - 1)], is_float16);
      if (columns[i] < width) sum += values[i];
    }
    const float mean = __fdividef(warp_reduce_sum(sum), width);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] -= mean;
      if (columns[i] < width) squares += values[i] * values[i];
    }
    const float factor = rsqrtf(__fdividef(warp_reduce_sum(squares), width) + eps);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = values[i] * factor * gains[i] + biases[i];
    const float2 turned = rotation(values[0], values[1]);
    values[0] = turned.x, values[1] = turned.y;
    uint16_t* row = reinterpret_cast<uint16_t*>(cache_slot(cache, slot));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (columns[i] < width) row[columns[i]] = to_half(values[i], is_float16);
    }
  }
};

}  // namespace gpu
