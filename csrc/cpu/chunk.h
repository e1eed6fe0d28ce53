// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A chunk of a token's activations, and its integer products with a vector of rows.
#pragma once

#include "cpu/tile.h"

namespace cpu {

constexpr int kChunkWords = kChunk / 4;

// 32 activations of one token, rounded: activation = scale * byte.
struct ByteChunk {
  INLINE Words word(int w) const { return words[w] + Words{}; }
  // a * (the first 16 bytes' sum) + b * (the others' sum), times 4, for 16-bit integers a and b.
  INLINE Ints byte_sums_times(Words a_and_b) const {
    return multiply_shorts(a_and_b, load<uint32_t>(byte_sums) + Words{});
  }

  uint32_t words[kChunkWords];  // signed bytes
  float scale;
  // A weight is scale * quant - offset, so a group's product includes offset * (the sum of its
  // activations). These are the sums of all 32 rounded activations, and of each 16.
  float sum, half_sums[2];
  int16_t byte_sums[2];  // of each 16 bytes, times 4
};

struct FloatChunk {
  float values[kChunk];
};

// Whether quants of this width are lowered by 128 and multiplied as signed bytes. That keeps
// 8-bit quants from saturating a 16-bit sum, but needs an instruction that only AVX2 has
// (see multiply_signed_bytes).
constexpr bool is_signed(int bits) { return bits == 8 && kLanes == 8; }

// The dot products of a chunk's one or two groups. `add` takes its words in order.
template <int Bits, int Groups>
struct Dot {
  static constexpr int kWords = kChunkWords / Groups;

  INLINE void add(int w, Words quants, Words x) {
    Ints& total = totals[w / kWords];
#ifdef VECTOR_VNNI
    total = dot_bytes(total, quants, x);
#else
    if constexpr (is_signed(Bits)) {
#if VECTOR_BITS == 256
      total += add_shorts(multiply_signed_bytes(quants, x), 1);
#endif
    } else if constexpr (Bits == 8) {
      // multiply_bytes adds two products in 16 bits, which 8-bit quants could saturate. So their
      // low and high nibbles are multiplied separately.
      run += multiply_bytes(gguf::from_each_byte(quants, 0, 4), x);
      high += multiply_bytes(gguf::from_each_byte(quants, 4, 4), x);
      if ((w + 1) % kWords) return;
      total = add_shorts(run, 1) + add_shorts(high, 16);
      run = high = Shorts{};
    } else {
      // Products are added in 16 bits for as many words as cannot overflow, and only then widened.
      run += multiply_bytes(quants, x);
      if ((w + 1) % std::min(kWords, 128 >> Bits)) return;
      total += add_shorts(run, 1);
      run = Shorts{};
    }
#endif
  }

  Ints totals[Groups] = {};
  Shorts run{}, high{};
};

// The same for two groups with small quants, whose products never leave 16 bits. So one
// instruction can scale and widen them.
struct ShortDot {
#ifdef VECTOR_VNNI
  static constexpr bool kFillsLanes = false;  // a product is its lane's low 16 bits
  INLINE void add(int w, Words quants, Words x) {
    runs[w / 4] = (Shorts)dot_bytes((Ints)runs[w / 4], quants, x);
  }
#else
  static constexpr bool kFillsLanes = true;  // it is the sum of the lane's two halves
  INLINE void add(int w, Words quants, Words x) { runs[w / 4] += multiply_bytes(quants, x); }
#endif

  // 256 times a word's signed byte `i`, in the form that `times` takes.
  INLINE static Words factor(Words bytes, int i) {
    return arrange(bytes, kNone, i, kNone, kFillsLanes ? i : kNone);
  }

  INLINE Ints times(const Words (&factors)[2]) const {
    return multiply_shorts((Words)runs[0], factors[0]) +
           multiply_shorts((Words)runs[1], factors[1]);
  }

  Shorts runs[2] = {};
};

}  // namespace cpu
