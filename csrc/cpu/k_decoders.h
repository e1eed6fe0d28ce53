// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Decoders for Q2_K to Q5_K, whose fields gguf/formats.h explains.
//
// With one token, a core's vector units bound these formats before its memory does. So they decode
// four scales at once, one in each byte of a word, and shift as few bits as they can.
#pragma once

#include "cpu/decoder.h"

namespace cpu {

// Bit `from` of each byte, moved to bit `to`.
INLINE Words moved_bit(Words word, int from, int to) {
  return (from > to ? word >> (from - to) : word << (to - from)) & (kEachByte << to);
}

template <class Format>
struct SixBitDecoder : PlainDecoder<Format> {
  using Block = PanelBlock<Format>;
  static constexpr int kChunksAtOnce = 2, kWordsAtOnce = 1;

  INLINE void begin(Block b) {
    const Words scales = FIELD(scales).word(0), minimums = FIELD(minimums).word(0);
    const Words low = FIELD(low_nibbles).word(0);
    s[0] = from_each_byte(scales, 0, 6);
    s[1] = from_each_byte(low, 0, 4) | (scales >> 2 & 0x30 * kEachByte);
    m[0] = from_each_byte(minimums, 0, 6);
    m[1] = from_each_byte(low, 4, 4) | (minimums >> 2 & 0x30 * kEachByte);
    d = FIELD(d).float16(), dmin = FIELD(dmin).float16();
  }

  INLINE Words quants(Block b, int chunk, int w) const {
    if constexpr (Format::kBits == 4) {
      return Format::quants(b, chunk, w);
    } else {
      return gguf::paired_nibbles(FIELD(low), chunk, w) | moved_bit(FIELD(high).word(w), chunk, 4);
    }
  }

  INLINE GroupScales<1> scales(Block b, int chunk) const {
    return {{{d * b.number(arrange(s[chunk / 4], chunk % 4)),
              dmin * b.number(arrange(m[chunk / 4], chunk % 4))}}};
  }

  Words s[2], m[2];
  Floats d, dmin;
};

template <>
struct Decoder<gguf::Q4_K> : SixBitDecoder<gguf::Q4_K> {};
template <>
struct Decoder<gguf::Q5_K> : SixBitDecoder<gguf::Q5_K> {};

// Word `w` of a chunk, from a field of 2-bit numbers. Those of an odd chunk stay in bits 2 and 3,
// so they are 4 times too large.
template <class TwoBits>
INLINE Words unshifted_pairs(TwoBits field, int chunk, int w) {
  return (field.run(chunk / 4, 32).word(w) >> (chunk & 2) * 2) & (kEachByte * 3 << chunk % 2 * 2);
}

// A number for each of a block's 16 groups, in a signed byte. They scale the groups' products as
// integers, which halves the work on floats.
struct GroupBytes {
  INLINE Words factor(int chunk, int half) const {
    return ShortDot::factor(words[chunk / 2], chunk % 2 * 2 + half);
  }
  // 256 times those of a chunk, as two 16-bit integers.
  INLINE Words both(int chunk) const {
    return arrange(words[chunk / 2], kNone, chunk % 2 * 2, kNone, chunk % 2 * 2 + 1);
  }

  Words words[4];
};

template <>
struct Decoder<gguf::Q2_K> : PlainDecoder<gguf::Q2_K> {
  using Dot = ShortDot;
  using OneTokenDot = Dot;
  static constexpr int kChunksAtOnce = 2, kWordsAtOnce = 1;

  struct Scales {
    INLINE Floats add(Floats sum, const Dot& dot, const ByteChunk& x) const {
      sum -= to_floats(x.byte_sums_times(m)) * (dmin * x.scale);
      return sum + to_floats(dot.times(s)) * (d * x.scale);
    }

    Words s[2], m;
    Floats d, dmin;
  };

  INLINE void begin(Block b) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      s.words[i] = from_each_byte(FIELD(scales).word(i), 0, 4);
      m.words[i] = from_each_byte(FIELD(scales).word(i), 4, 4);
    }
    d[0] = FIELD(d).float16() / 256, d[1] = d[0] / 4;
    dmin = FIELD(dmin).float16() / (4 * 256);
  }

  INLINE Words quants(Block b, int chunk, int w) const {
    return unshifted_pairs(FIELD(quants), chunk, w);
  }

  INLINE Scales scales(Block, int chunk) const {
    return {{s.factor(chunk, 0), s.factor(chunk, 1)}, m.both(chunk), d[chunk % 2], dmin};
  }

  GroupBytes s, m;
  Floats d[2], dmin;  // d for even and for odd chunks
};

template <>
struct Decoder<gguf::Q3_K> : PlainDecoder<gguf::Q3_K> {
  using Dot = ShortDot;
  using OneTokenDot = Dot;
  static constexpr int kChunksAtOnce = 2, kWordsAtOnce = 1;
  // An odd chunk's quants then reach 28, and 16 such products would overflow VNNI's sum.
  static constexpr bool kLeavesOddChunks = ShortDot::kFillsLanes;

  struct Scales {
    INLINE Floats add(Floats sum, const Dot& dot, const ByteChunk& x) const {
      // Quants are 4 too large, which is the factor that the sums of bytes have.
      return sum + to_floats(dot.times(s) - (x.byte_sums_times(both) << shift)) * (d * x.scale);
    }

    Words s[2], both;
    Floats d;
    int shift;
  };

  INLINE void begin(Block b) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Words low = from_each_byte(FIELD(scales_low).word(i % 2), i / 2 * 4, 4);
      const Words high = from_each_byte(FIELD(scales_high).word(0), 2 * i, 2);
      s.words[i] = (Words)((Bytes)(low | high << 4) - 32);
    }
    d[0] = FIELD(d).float16() / 256, d[1] = d[0] / 4;
  }

  INLINE static int shift_of(int chunk) { return kLeavesOddChunks ? chunk % 2 * 2 : 0; }

  INLINE Words quants(Block b, int chunk, int w) const {
    const Words low = kLeavesOddChunks ? unshifted_pairs(FIELD(low), chunk, w)
                                       : gguf::bit_pairs(FIELD(low), 2 * chunk + w / 4, w % 4);
    return low | moved_bit(FIELD(high).word(w), chunk, 2 + shift_of(chunk));
  }

  INLINE Scales scales(Block, int chunk) const {
    const int shift = shift_of(chunk);
    return {{s.factor(chunk, 0), s.factor(chunk, 1)}, s.both(chunk), d[shift / 2], shift};
  }

  GroupBytes s;
  Floats d[2];  // for quants as they are, and for those that are 4 times too large
};

}  // namespace cpu
