// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Reading and writing rows of an Array as float32, and scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <new>

#include "cpu/api.h"
#include "cpu/vector.h"

namespace cpu {

constexpr int64_t divide_up(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t d) { return divide_up(n, d) * d; }

INLINE int element_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : dtype == kBytes ? 1 : 2; }

INLINE char* address(const Array& a, int64_t outer, int64_t inner = 0, int64_t column = 0) {
  const int64_t index = outer * a.outer_stride + inner * a.inner_stride + column;
  return static_cast<char*>(a.data) + index * element_bytes(a.dtype);
}

// `dtype` is kFloat16 or kBFloat16, here and in from_float32.
INLINE Floats to_float32(Halves h, Dtype dtype) {
  return dtype == kFloat16 ? from_float16(h) : (Floats)(widen(h) << 16);
}

// Rounds to the nearest value, ties to even: before the low bits are dropped, just under half of
// the last kept bit is added, and 1 more if that bit is set.
INLINE Halves from_float32(Floats v, Dtype dtype) {
  const Words bits = (Words)v;
  Words rounded;
  if (dtype == kBFloat16) {
    rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  } else {
    const Words size = bits & 0x7fffffffu;
    // A float16 has 13 fewer bits of mantissa, and its exponent's bias is 112 lower.
    const Words normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
    // The lowest bit of 0.5f is worth 2^-24, as is that of a subnormal float16. So the sum rounds.
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000u;
    rounded = (Floats)size < 0x1p-14f ? subnormal : normal;
    rounded = (Floats)size >= 65520.0f ? 0x7c00u : rounded;  // infinity
    rounded |= bits >> 16 & 0x8000u;
  }
  return __builtin_convertvector(v == v ? rounded : 0x7fffu, Halves);  // NaN stays NaN
}

INLINE void read_floats(const char* from, Dtype dtype, int64_t count, float* to) {
  if (dtype == kFloat32) {
    std::memcpy(to, from, count * 4);
    return;
  }
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(to + i, to_float32(load<Halves>(from + 2 * i), dtype));
  }
  for (; i < count; ++i) to[i] = to_float32(Halves{load<uint16_t>(from + 2 * i)}, dtype)[0];
}

INLINE void write_floats(const float* from, int64_t count, char* to, Dtype dtype) {
  if (dtype == kFloat32) {
    std::memcpy(to, from, count * 4);
    return;
  }
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(to + 2 * i, from_float32(load<Floats>(from + i), dtype));
  }
  for (; i < count; ++i) store(to + 2 * i, from_float32(splat(from[i]), dtype)[0]);
}

// Uninitialized memory that starts on a cache line. Allocate it outside OpenMP's parallel
// regions: the constructor may throw, and an exception must not leave such a region.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T) + 1, 64)))) {
    if (!data_) throw std::bad_alloc();
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::free(data_); }
  T* at(int64_t index) const { return data_ + index; }

 private:
  T* data_;
};

}  // namespace cpu
