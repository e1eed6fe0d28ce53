// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The types and helpers of a translated kernel. It includes nothing, to compile quickly.

// Integers have no sign. An operation that needs one goes through `sx`.
using i1 = bool;
using i8 = unsigned char;
using i16 = unsigned short;
using i32 = unsigned;
using i64 = unsigned long;
using f32 = float;
using f64 = double;

inline long sx(i1 x) { return -long(x); }
inline long sx(i8 x) { return static_cast<signed char>(x); }
inline long sx(i16 x) { return short(x); }
inline long sx(i32 x) { return int(x); }
inline long sx(i64 x) { return long(x); }

// A float of E exponent and M mantissa bits. Conversion rounds to even, and stops at kLargest.
template <class Bits, int E, int M, i32 kLargest, i32 kLastNumber, bool kHasInfinity>
struct SmallFloat {
  static constexpr int kBias = (1 << (E - 1)) - 1, kShift = 23 - M;
  static constexpr i32 kSign = 1 << (E + M), kRebias = i32(127 - kBias) << 23;
  static constexpr f32 kSmallest = __builtin_bit_cast(f32, kRebias + (1 << 23)) / (1 << M);
  Bits bits;

  SmallFloat() = default;
  SmallFloat(f32 x) {
    const i32 word = __builtin_bit_cast(i32, x), size = word & 0x7FFFFFFF;
    i32 code = (size - kRebias + (1 << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    if (E < 8 && size < kRebias + (1 << 23)) code = __builtin_rintf(__builtin_fabsf(x) / kSmallest);
    bits = (word >> 31) * kSign | (x != x ? kSign - 1 : code < kLargest ? code : kLargest);
  }
  operator f32() const {
    if (E == 8) return __builtin_bit_cast(f32, i32(bits) << 16);
    const i32 code = bits & (kSign - 1);
    f32 size = code >> M ? __builtin_bit_cast(f32, (code << kShift) + kRebias) : code * kSmallest;
    if (code > kLastNumber) {
      size = kHasInfinity && code == kLastNumber + 1 ? __builtin_inff() : __builtin_nanf("");
    }
    return bits & kSign ? -size : size;
  }
};
using bf16 = SmallFloat<i16, 8, 7, 0x7F80, 0x7F7F, true>;
using f16 = SmallFloat<i16, 5, 10, 0x7C00, 0x7BFF, true>;
using f8E4M3FN = SmallFloat<i8, 4, 3, 0x7E, 0x7E, false>;
using f8E5M2 = SmallFloat<i8, 5, 2, 0x7B, 0x7B, true>;

// A GPU does not trap on these, and masked lanes do meet them.
template <class T>
T divide(T a, T b) {
  return b ? a / b : 0;
}
template <class T>
T modulo(T a, T b) {
  return b ? a % b : 0;
}
inline long to_integer(f64 x, int bits) {
  const f64 limit = __builtin_ldexp(1, bits - 1);
  return x != x ? 0 : x >= limit ? long(~0ul >> (65 - bits)) : long(x < -limit ? -limit : x);
}

template <class T>
T larger(T a, T b) {
  return a != a || a > b ? a : b;
}
template <class T>
T smaller(T a, T b) {
  return a != a || a < b ? a : b;
}

// libdevice's functions that the compiler has under no name of its own.
inline f32 nv_rsqrtf(f32 x) { return 1 / __builtin_sqrtf(x); }
inline f32 nv_fast_dividef(f32 a, f32 b) { return a / b; }
inline int nv_isnanf(f32 x) { return x != x; }
inline int nv_isinff(f32 x) { return __builtin_isinf(x) != 0; }
inline int nv_finitef(f32 x) { return __builtin_isfinite(x); }

// out[m, n] += a[m, k] @ b[k, n]
template <class T>
[[gnu::optimize("O3"), gnu::noinline]] void dot(const T* __restrict a, const T* __restrict b,
                                                T* __restrict out, int m, int k, int n) {
  for (int i = 0; i < m; ++i) {
    for (int step = 0; step < k; ++step) {
      for (int j = 0; j < n; ++j) out[i * n + j] += a[i * k + step] * b[step * n + j];
    }
  }
}
