// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Vector types, and the few operations on them that need intrinsics.
//
// CMakeLists.txt compiles all of csrc/cpu once for each level: scalar, AVX2, AVX-512, and AVX-512
// with VNNI. The other files use the compiler's vector types, whose width is set here.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef VECTOR_BITS
#include <immintrin.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))

namespace cpu {

#ifdef VECTOR_BITS
constexpr int kLanes = VECTOR_BITS / 32;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));  // two per lane
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Each level defines:
//
//     widen(h)                    16-bit integers to 32 bits
//     from_float16(h)             IEEE half precision to single
//     multiply_bytes(u, s)        unsigned times signed bytes, with each two neighbouring
//                                 products added into 16 bits
//     multiply_shorts(a, b)       the sum of each lane's two products of 16-bit integers
//     with_lanes<Lanes>(w, from)  w, but `from` in each lane whose bit is set in `Lanes`
//     alternate_lanes<F>(a, b)    of each four lanes: a[F], a[F + 2], b[F] and b[F + 2]
//     gather(table, index)        table[index] for each lane
//     pick_bytes(table, indices)  each byte n, replaced by byte n of a 16-byte table
#if VECTOR_BITS == 512

INLINE Words widen(Halves h) { return __builtin_convertvector(h, Words); }
INLINE Floats from_float16(Halves h) {
  // Without the mask, GCC 12 warns of a variable in its own header.
  return (Floats)_mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
}
INLINE Shorts multiply_bytes(Words u, Words s) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
}
INLINE Ints multiply_shorts(Words a, Words b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
INLINE Words shuffle_bytes(Words w, Words picks) {
  return (Words)_mm512_shuffle_epi8((__m512i)w, (__m512i)picks);
}
template <int Lanes>
INLINE Words with_lanes(Words w, Words from) {
  return (Words)_mm512_mask_blend_epi32(Lanes, (__m512i)w, (__m512i)from);
}
template <int First>
INLINE Words alternate_lanes(Words a, Words b) {
  return (Words)_mm512_maskz_shuffle_ps(0xffff, (__m512)a, (__m512)b, First ? 0xdd : 0x88);
}
INLINE Words gather(const uint32_t* table, Words index) {
  return (Words)_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, (__m512i)index, table, 4);
}
INLINE Words pick_bytes(const uint32_t* table, Words indices) {
  const __m512i copies = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Words)_mm512_shuffle_epi8(copies, (__m512i)indices);
}
#ifdef VECTOR_VNNI
// Adds to each lane the four products of its unsigned and signed bytes.
INLINE Ints dot_bytes(Ints sum, Words u, Words s) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s);
}
#endif

#elif VECTOR_BITS == 256

INLINE Words widen(Halves h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE Floats from_float16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Shorts multiply_bytes(Words u, Words s) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
}
INLINE Ints multiply_shorts(Words a, Words b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINE Words shuffle_bytes(Words w, Words picks) {
  return (Words)_mm256_shuffle_epi8((__m256i)w, (__m256i)picks);
}
// multiply_bytes for two signed operands, as |a| * (b with the sign of a applied).
// `b` must not hold -128, which cannot be negated.
INLINE Shorts multiply_signed_bytes(Words a, Words b) {
  const __m256i first = (__m256i)a;
  return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(first), _mm256_sign_epi8((__m256i)b, first));
}
template <int Lanes>
INLINE Words with_lanes(Words w, Words from) {
  return (Words)_mm256_blend_epi32((__m256i)w, (__m256i)from, Lanes);
}
template <int First>
INLINE Words alternate_lanes(Words a, Words b) {
  return (Words)_mm256_shuffle_ps((__m256)a, (__m256)b, First ? 0xdd : 0x88);
}
INLINE Words gather(const uint32_t* table, Words index) {
  return (Words)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)index, 4);
}
INLINE Words pick_bytes(const uint32_t* table, Words indices) {
  const __m256i copies = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Words)_mm256_shuffle_epi8(copies, (__m256i)indices);
}

#else

INLINE Words widen(Halves h) { return __builtin_convertvector(h, Words); }
INLINE Floats from_float16(Halves h) {
  const Words bits = widen(h), magnitude = (bits & 0x7fffu) << 13;
  // Multiplying corrects the exponent's bias, for subnormal numbers too.
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  const Words special = (Words)((bits & 0x7c00u) == 0x7c00u) & 0x7f800000u;
  return (Floats)(finite | special | (bits & 0x8000u) << 16);
}
INLINE Shorts multiply_bytes(Words u, Words s) {
  const Shorts even = (Shorts)(s << 8) >> 8, odd = (Shorts)s >> 8;
  return (Shorts)(u & 0x00ff00ffu) * even + (Shorts)(u >> 8 & 0x00ff00ffu) * odd;
}
INLINE Ints multiply_shorts(Words a, Words b) {
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
template <int Lanes>
INLINE Words with_lanes(Words w, Words from) {
  return (Words{1, 2, 4, 8} & Lanes) != 0 ? from : w;
}
template <int First>
INLINE Words alternate_lanes(Words a, Words b) {
  return Words{a[First], a[First + 2], b[First], b[First + 2]};
}
INLINE Words gather(const uint32_t* table, Words index) {
  return Words{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
INLINE Words pick_bytes(const uint32_t* table, Words indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = reinterpret_cast<const uint8_t*>(table)[byte];
  return load<Words>(bytes);
}

#endif

// The sum of each lane's two 16-bit integers, times `factor`.
INLINE Ints add_shorts(Shorts s, uint16_t factor) {
  return multiply_shorts((Words)s, factor * 0x10001u + Words{});
}

// Each lane's bytes in another order: byte i of the result is byte `from_i`, or zero for kNone.
constexpr int kNone = 0x80;
INLINE Words arrange(Words w, int from_0, int from_1 = kNone, int from_2 = kNone,
                     int from_3 = kNone) {
#ifdef VECTOR_BITS
  const uint32_t picks = from_0 | from_1 << 8 | from_2 << 16 | uint32_t(from_3) << 24;
  Words starts;  // of the lanes, within each 16 bytes
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) starts[lane] = lane % 4 * 0x04040404u;
  return shuffle_bytes(w, starts + picks);
#else
  const auto byte = [w](int from) { return from == kNone ? Words{} : w >> 8 * from & 255u; };
  return byte(from_0) | byte(from_1) << 8 | byte(from_2) << 16 | byte(from_3) << 24;
#endif
}

// Negates byte n of each lane if bit n is set in byte n of `flags`.
INLINE Words negate_bytes(Words w, Words flags) {
  constexpr uint32_t kBits = 0x08040201u;
#if VECTOR_BITS == 256
  // The sum makes a byte negative if it has its bit, and otherwise greater than zero.
  return (Words)_mm256_sign_epi8((__m256i)w, (__m256i)((flags & kBits) + (0x80808080u - kBits)));
#else
  return (Words)((Bytes)(flags & kBits) != 0 ? -(Bytes)w : (Bytes)w);
#endif
}

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// e^x with a relative error under 2^-21. Arguments are clamped to [-87, 88].
INLINE Floats exponential(Floats x) {
  x = x < -87.0f ? splat(-87.0f) : x;
  x = x > 88.0f ? splat(88.0f) : x;
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return series * (Floats)(((Words)shifted + 127u) << 23);
}

INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

INLINE float sum_lanes(Floats v) {
  for (int step = kLanes / 2; step > 0; step /= 2) {
    for (int lane = 0; lane < step; ++lane) v[lane] += v[lane + step];
  }
  return v[0];
}

}  // namespace cpu
