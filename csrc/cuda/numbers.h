// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Conversions between float32 and the types that tensors hold.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "arrays.h"
#include "cuda/ptx.h"
#include "gguf/block.h"

namespace gpu {

GGUF_INLINE float from_float16(uint32_t low_bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(low_bits)));
}

// A "half" is a float16 or a bfloat16, whichever the model runs in.
GGUF_INLINE float from_half(uint32_t low_bits, bool is_float16) {
  return is_float16 ? from_float16(low_bits) : __uint_as_float(low_bits << 16);
}

GGUF_INLINE uint16_t to_half(float value, bool is_float16) {
  return is_float16 ? __half_as_ushort(__float2half_rn(value))
                    : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

GGUF_INLINE uint32_t to_halves(float low, float high, bool is_float16) {
  return to_half(low, is_float16) | uint32_t{to_half(high, is_float16)} << 16;
}

// Element [row, column] of a matrix of any of the three float types.
GGUF_INLINE float read(const Array& from, int64_t row, int column) {
  const int64_t index = row * from.outer_stride + column;
  if (from.dtype == kFloat32) return static_cast<const float*>(from.data)[index];
  return from_half(static_cast<const uint16_t*>(from.data)[index], from.dtype == kFloat16);
}

GGUF_INLINE void write(const Array& to, int64_t row, int column, float value) {
  const int64_t index = row * to.outer_stride + column;
  if (to.dtype == kFloat32) {
    static_cast<float*>(to.data)[index] = value;
  } else {
    static_cast<uint16_t*>(to.data)[index] = to_half(value, to.dtype == kFloat16);
  }
}

GGUF_INLINE float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
GGUF_INLINE float4 multiply(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
GGUF_INLINE float4 multiply(float4 a, float b) { return multiply(a, {b, b, b, b}); }

// Four columns from `column` on, whose address is a multiple of their size.
GGUF_INLINE void write_four(const Array& to, int64_t row, int column, float4 values) {
  const int64_t index = row * to.outer_stride + column;
  if (to.dtype == kFloat32) {
    *reinterpret_cast<float4*>(static_cast<float*>(to.data) + index) = values;
    return;
  }
  *reinterpret_cast<uint2*>(static_cast<uint16_t*>(to.data) + index) =
      to.dtype == kFloat16
          ? uint2{pack_halves<true>(values.x, values.y), pack_halves<true>(values.z, values.w)}
          : uint2{pack_halves<false>(values.x, values.y), pack_halves<false>(values.z, values.w)};
}

// The first `count` of four columns, at any address.
GGUF_INLINE void write_up_to_four(const Array& to, int64_t row, int column, float4 values,
                                  int count) {
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(to.data) % 16 == 0 && ((int(to.outer_stride) | column) & 3) == 0;
  if (count >= 4 && is_aligned) return write_four(to, row, column, values);
#pragma unroll 1
  for (int i = 0; i < min(count, 4); ++i) {
    write(to, row, column + i, values.x);
    values = {values.y, values.z, values.w, 0};
  }
}

// A row of a matrix of halves.
GGUF_INLINE uint16_t* get_16bit_row(const Array& matrix, int64_t row) {
  return static_cast<uint16_t*>(matrix.data) + row * matrix.outer_stride;
}

// An integer that sorts as the float does, with -0 equal to 0.
GGUF_INLINE uint32_t sorting_key(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? 0u - bits : bits | 0x80000000u;
}

GGUF_INLINE float from_sorting_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffffu : 0u - key);
}

}  // namespace gpu
