// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The AVX-512 intrinsics that csrc/cpu/vector.h uses, lane by lane. With these, the
// code of the AVX-512 levels runs on any processor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#define EMULATED_VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
using __m128i = EMULATED_VECTOR(int32_t, 16);
using __m256i = EMULATED_VECTOR(uint16_t, 32);
using __m512i = EMULATED_VECTOR(int32_t, 64);
using __m512 = EMULATED_VECTOR(float, 64);
using EmulatedShorts = EMULATED_VECTOR(int16_t, 64);
using EmulatedSigned = EMULATED_VECTOR(int8_t, 64);
using EmulatedUnsigned = EMULATED_VECTOR(uint8_t, 64);

[[gnu::noinline]] inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i halves) {
  __m512 out{};
  for (int i = 0; i < 16; ++i) {
    const int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
    float size = std::ldexp(exponent ? fraction + 1024 : fraction, std::max(exponent, 1) - 25);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    if (mask >> i & 1) out[i] = halves[i] >> 15 ? -size : size;
  }
  return out;
}

[[gnu::noinline]] inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const auto u = (EmulatedUnsigned)a;
  const auto s = (EmulatedSigned)b;
  EmulatedShorts out{};
  for (int i = 0; i < 32; ++i) {
    out[i] = std::clamp(u[2 * i] * s[2 * i] + u[2 * i + 1] * s[2 * i + 1], -32768, 32767);
  }
  return (__m512i)out;
}

[[gnu::noinline]] inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  __m512i out{};
  for (int i = 0; i < 32; ++i) out[i / 2] += ((EmulatedShorts)a)[i] * ((EmulatedShorts)b)[i];
  return out;
}

[[gnu::noinline]] inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 64; ++i) sum[i / 4] += ((EmulatedUnsigned)a)[i] * ((EmulatedSigned)b)[i];
  return sum;
}

[[gnu::noinline]] inline __m512i _mm512_mask_i32gather_epi32(__m512i out, uint16_t mask,
                                                             __m512i index, const void* table,
                                                             int scale) {
  for (int i = 0; i < 16; ++i) {
    const char* from = static_cast<const char*>(table) + index[i] * scale;
    if (mask >> i & 1) out[i] = *reinterpret_cast<const int32_t*>(from);
  }
  return out;
}

[[gnu::noinline]] inline __m512i _mm512_maskz_broadcast_i32x4(uint16_t mask, __m128i four) {
  __m512i out{};
  for (int i = 0; i < 16; ++i) out[i] = mask >> i & 1 ? four[i % 4] : 0;
  return out;
}

[[gnu::noinline]] inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  const auto bytes = (EmulatedUnsigned)a, picks = (EmulatedUnsigned)b;
  EmulatedUnsigned out{};
  for (int i = 0; i < 64; ++i) out[i] = picks[i] & 128 ? 0 : bytes[i / 16 * 16 + picks[i] % 16];
  return (__m512i)out;
}

[[gnu::noinline]] inline __m512i _mm512_mask_blend_epi32(uint16_t mask, __m512i a, __m512i b) {
  for (int i = 0; i < 16; ++i) a[i] = mask >> i & 1 ? b[i] : a[i];
  return a;
}

[[gnu::noinline]] inline __m512 _mm512_maskz_shuffle_ps(uint16_t mask, __m512 a, __m512 b,
                                                        int picks) {
  __m512i out{};
  for (int i = 0; i < 16; ++i) {
    const auto from = (__m512i)(i % 4 < 2 ? a : b);
    if (mask >> i & 1) out[i] = from[i / 4 * 4 + (picks >> i % 4 * 2 & 3)];
  }
  return (__m512)out;
}
