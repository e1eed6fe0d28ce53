// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// GGUF's block formats, each described once, in the terms of block.h. Those that index a grid
// are in grid_formats.h.
//
// In the formulas, q is the number that the file stores for a weight, and s and m are the
// numbers that it stores for the weight's group. A number may be split between a field of
// `low` bits and one of `high` bits.
#pragma once

#include "gguf/block.h"
#include "gguf/grid_formats.h"

namespace gguf {

// The quants of Q5_0 and Q5_1. Bit i of `high` is the fifth bit of weight i.
template <class Block>
GGUF_INLINE auto five_bit_quants(Block b, int w) {
  return nibbles(FIELD(low), w) | spread(FIELD(high).word(0) >> (4 * w)) << 4;
}

// Word `w` of a group of 16, from a field of 2-bit numbers. Each run of 32 bytes holds 128
// numbers: the first 32 in the bytes' lowest two bits, the next 32 above them, and so on.
template <class Pairs>
GGUF_INLINE auto bit_pairs(Pairs field, int group, int w) {
  return from_each_byte(field.run(group / 8, 32).run(group % 2, 16).word(w), group % 8 / 2 * 2, 2);
}

// Word `w` of a group of 32, from a field of 4-bit numbers. Each run of 32 bytes holds one
// group in its low nibbles, and the next in its high ones.
template <class Nibbles>
GGUF_INLINE auto paired_nibbles(Nibbles field, int group, int w) {
  return from_each_byte(field.run(group / 2, 32).word(w), group % 2 * 4, 4);
}

// The scale and offset of Q4_K and Q5_K, whose s and m have six bits. Groups 0 to 3 have
// theirs in the low bits of `scales` and `minimums`. Groups 4 to 7 have their top two bits in
// what is left of those bytes, and their low four in `low_nibbles`, with s below m.
template <class Block>
GGUF_INLINE auto six_bit_affine(Block b, int group) {
  auto s = FIELD(scales)[group % 4], m = FIELD(minimums)[group % 4];
  if (group < 4) {
    s = s & 63u;
    m = m & 63u;
  } else {
    const auto low = FIELD(low_nibbles)[group % 4];
    s = (low & 15u) | (s >> 6 << 4);
    m = (low >> 4) | (m >> 6 << 4);
  }
  return affine_of(FIELD(d).float16() * b.number(s), FIELD(dmin).float16() * b.number(m));
}

// Floats have no blocks in a file. Packing pads their rows to blocks of 32 values.
struct F32 {
  static constexpr int kId = 0, kValues = 32, kGroup = 32, kBits = 32;
  struct Fields {
    Numbers<32, 32> values;
  };
  static_assert(sizeof(Fields) == 128);

  GGUF_VALUE { return b.float32(FIELD(values).word(i)); }
};

// IEEE half precision.
struct F16 {
  static constexpr int kId = 1, kValues = 32, kGroup = 32, kBits = 16;
  struct Fields {
    Numbers<16, 32> values;
  };
  static_assert(sizeof(Fields) == 64);

  GGUF_VALUE { return b.float16(FIELD(values).unmasked(i)); }
};

// The upper 16 bits of a float32.
struct BF16 {
  static constexpr int kId = 30, kValues = 32, kGroup = 32, kBits = 16;
  struct Fields {
    Numbers<16, 32> values;
  };
  static_assert(sizeof(Fields) == 64);

  GGUF_VALUE {
    const auto pair = FIELD(values).word(i / 2);
    return b.float32(i % 2 ? pair & 0xffff0000u : pair << 16);
  }
};

// A sign, 4 bits of exponent and 3 of mantissa, with NaN but no infinity. It is decoded through
// a float16, whose exponent has one more bit and a bias that is greater by 8.
struct F8_E4M3 {
  static constexpr int kId = 43, kValues = 32, kGroup = 32, kBits = 16;
  struct Fields {
    Numbers<8, 32> values;
  };
  static_assert(sizeof(Fields) == 32);

  GGUF_VALUE {
    // A word's even or odd bytes become two float16 at once. Only NaN's magnitude, 127, carries
    // into the eighth bit, and that completes the exponent of a float16 NaN.
    const auto pair = FIELD(values).word(i / 4) >> (i % 2 * 8);
    const auto magnitudes = pair & 0x007f007fu, nan = (magnitudes + 0x00010001u) & 0x00800080u;
    const auto halves = (magnitudes | nan) << 7 | (pair & 0x00800080u) << 8;
    return b.float16(halves >> (i % 4 / 2 * 16)) * 256.0f;
  }
};

// d * (2q - 1): 1.125 bits per weight.
struct Q1_0 {
  static constexpr int kId = 41, kValues = 128, kGroup = 32, kBits = 1;
  struct Fields {
    Float16 d;
    Numbers<1, 128> quants;
  };
  static_assert(sizeof(Fields) == 18);

  GGUF_QUANTS { return spread(FIELD(quants).word(group) >> (4 * w)); }
  GGUF_AFFINE { return centred(FIELD(d).float16() * 2.0f, 0.5f); }
};

// d * (q - 1): 2.25 bits per weight.
struct Q2_0 {
  static constexpr int kId = 42, kValues = 64, kGroup = 32, kBits = 2;
  struct Fields {
    Float16 d;
    Numbers<2, 64> quants;
  };
  static_assert(sizeof(Fields) == 18);

  GGUF_QUANTS {
    // A byte holds four neighbours. Shifts by 0, 6, 12 and 18 bits give each a byte of its own.
    const auto four = FIELD(quants).of_group(group).byte(w), twice = four | four << 12;
    return from_each_byte(twice | twice << 6, 0, 2);
  }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 1); }
};

// d * (q - 8): 4.5 bits per weight.
struct Q4_0 {
  static constexpr int kId = 2, kValues = 32, kGroup = 32, kBits = 4;
  struct Fields {
    Float16 d;
    Numbers<4, 32> quants;
  };
  static_assert(sizeof(Fields) == 18);

  GGUF_QUANTS { return nibbles(FIELD(quants), w); }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 8); }
};

// d * q + minimum: 5 bits per weight.
struct Q4_1 {
  static constexpr int kId = 3, kValues = 32, kGroup = 32, kBits = 4;
  struct Fields {
    Float16 d, minimum;
    Numbers<4, 32> quants;
  };
  static_assert(sizeof(Fields) == 20);

  GGUF_QUANTS { return nibbles(FIELD(quants), w); }
  GGUF_AFFINE { return affine_of(FIELD(d).float16(), -FIELD(minimum).float16()); }
};

// d * (q - 16): 5.5 bits per weight.
struct Q5_0 {
  static constexpr int kId = 6, kValues = 32, kGroup = 32, kBits = 5;
  struct Fields {
    Float16 d;
    Numbers<1, 32> high;
    Numbers<4, 32> low;
  };
  static_assert(sizeof(Fields) == 22);

  GGUF_QUANTS { return five_bit_quants(b, w); }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 16); }
};

// d * q + minimum: 6 bits per weight.
struct Q5_1 {
  static constexpr int kId = 7, kValues = 32, kGroup = 32, kBits = 5;
  struct Fields {
    Float16 d, minimum;
    Numbers<1, 32> high;
    Numbers<4, 32> low;
  };
  static_assert(sizeof(Fields) == 24);

  GGUF_QUANTS { return five_bit_quants(b, w); }
  GGUF_AFFINE { return affine_of(FIELD(d).float16(), -FIELD(minimum).float16()); }
};

// d * q, with q signed: 8.5 bits per weight.
struct Q8_0 {
  static constexpr int kId = 8, kValues = 32, kGroup = 32, kBits = 8;
  struct Fields {
    Float16 d;
    Numbers<8, 32> quants;
  };
  static_assert(sizeof(Fields) == 34);

  // Flipping the top bit of a signed byte gives the unsigned byte that is 128 greater.
  GGUF_QUANTS { return FIELD(quants).word(w) ^ (128 * kEachByte); }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 128); }
};

// d * s * q - dmin * m: 2.625 bits per weight.
struct Q2_K {
  static constexpr int kId = 10, kValues = 256, kGroup = 16, kBits = 2;
  struct Fields {
    Numbers<8, 16> scales;  // s in the low nibble, and m in the high one
    Numbers<2, 256> quants;
    Float16 d, dmin;
  };
  static_assert(sizeof(Fields) == 84);

  GGUF_QUANTS { return bit_pairs(FIELD(quants), group, w); }
  GGUF_AFFINE {
    const auto pair = FIELD(scales)[group];
    return affine_of(FIELD(d).float16() * b.number(pair & 15u),
                     FIELD(dmin).float16() * b.number(pair >> 4));
  }
};

// d * (s - 32) * (q - 4), with 6-bit s: 3.4375 bits per weight.
struct Q3_K {
  static constexpr int kId = 11, kValues = 256, kGroup = 16, kBits = 3;
  struct Fields {
    Numbers<1, 256> high;  // bit n of byte i belongs to weight 32n + i
    Numbers<2, 256> low;
    Numbers<8, 8> scales_low;   // byte i has four bits each of groups i and i + 8
    Numbers<8, 4> scales_high;  // byte i has two bits each of groups i, i + 4, i + 8 and i + 12
    Float16 d;
  };
  static_assert(sizeof(Fields) == 110);

  GGUF_QUANTS {
    return bit_pairs(FIELD(low), group, w) |
           from_each_byte(FIELD(high).run(group % 2, 16).word(w), group / 2, 1) << 2;
  }
  GGUF_AFFINE {
    const auto low = (FIELD(scales_low)[group % 8] >> (group / 8 * 4)) & 15u;
    const auto high = (FIELD(scales_high)[group % 4] >> (group / 4 * 2)) & 3u;
    return centred(FIELD(d).float16() * (b.number(low | high << 4) - 32.0f), 4);
  }
};

// d * s * q - dmin * m, with 6-bit s and m: 4.5 bits per weight.
struct Q4_K {
  static constexpr int kId = 12, kValues = 256, kGroup = 32, kBits = 4;
  struct Fields {
    Float16 d, dmin;
    Numbers<8, 4> scales, minimums, low_nibbles;
    Numbers<4, 256> quants;
  };
  static_assert(sizeof(Fields) == 144);

  GGUF_QUANTS { return paired_nibbles(FIELD(quants), group, w); }
  GGUF_AFFINE { return six_bit_affine(b, group); }
};

// d * s * q - dmin * m, with 6-bit s and m: 5.5 bits per weight.
struct Q5_K {
  static constexpr int kId = 13, kValues = 256, kGroup = 32, kBits = 5;
  struct Fields {
    Float16 d, dmin;
    Numbers<8, 4> scales, minimums, low_nibbles;
    Numbers<1, 256> high;  // bit n of byte i belongs to weight 32n + i
    Numbers<4, 256> low;
  };
  static_assert(sizeof(Fields) == 176);

  GGUF_QUANTS {
    return paired_nibbles(FIELD(low), group, w) | from_each_byte(FIELD(high).word(w), group, 1)
                                                      << 4;
  }
  GGUF_AFFINE { return six_bit_affine(b, group); }
};

// d * s * (q - 32), with s signed: 6.5625 bits per weight.
struct Q6_K {
  static constexpr int kId = 14, kValues = 256, kGroup = 16, kBits = 6;
  struct Fields {
    Numbers<4, 256> low;  // each run of 64 bytes: 64 low nibbles, then 64 high ones
    Numbers<2, 256> high;
    Numbers<8, 16> scales;
    Float16 d;
  };
  static_assert(sizeof(Fields) == 210);

  GGUF_QUANTS {
    return from_each_byte(FIELD(low).run(group / 8, 64).run(group % 4, 16).word(w),
                          group % 8 / 4 * 4, 4) |
           bit_pairs(FIELD(high), group, w) << 4;
  }
  GGUF_AFFINE {
    return centred(FIELD(d).float16() * (b.number(FIELD(scales)[group] ^ 128u) - 128.0f), 32);
  }
};

// d * (q - 1), where q is a base-3 digit: 1.6875 bits per weight.
//
// The digits lie in runs of 8, 4 and 1 words, whose bytes hold five, five and four each. A run
// gives the first digit of each of its bytes, then the second, and so on.
struct TQ1_0 {
  static constexpr int kId = 34, kValues = 256, kGroup = 32, kBits = 2;
  struct Fields {
    Numbers<8, 52> digits;
    Float16 d;
  };
  static_assert(sizeof(Fields) == 54);

  GGUF_QUANTS {
    const int i = group * 8 + w;  // the runs give 40, 20 and 4 words of quants
    const int digit = i < 40 ? i / 8 : i < 60 ? i / 4 - 10 : i - 60;
    const auto word = FIELD(digits).word(i < 40 ? i % 8 : i < 60 ? 8 + i % 4 : 12);
    // byte / 256 is a fraction in base 3. Times 3^digit, modulo 256, it starts with the wanted
    // digit, and times 3 again that digit is carried out into the next byte. Even and odd bytes
    // go separately, to leave room for the carry.
    constexpr uint64_t kPowersOf3 = 0x511b090301;  // 1, 3, 9, 27 and 81, a byte each
    const uint32_t power = kPowersOf3 >> (8 * digit) & 255, bytes = 0x00ff00ffu;
    const auto even = (((word & bytes) * power) & bytes) * 3u;
    const auto odd = ((((word >> 8) & bytes) * power) & bytes) * 3u;
    return ((even >> 8) & bytes) | (odd & ~bytes);
  }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 1); }
};

// d * (q - 1): 2.0625 bits per weight.
struct TQ2_0 {
  static constexpr int kId = 35, kValues = 256, kGroup = 32, kBits = 2;
  struct Fields {
    Numbers<2, 256> quants;
    Float16 d;
  };
  static_assert(sizeof(Fields) == 66);

  GGUF_QUANTS { return bit_pairs(FIELD(quants), 2 * group + w / 4, w % 4); }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 1); }
};

template <class... Formats>
struct FormatList {
  // Calls `visitor(Format{})` for the format whose kId is `id`. False if there is none.
  template <class Visitor>
  GGUF_INLINE static bool visit(int id, Visitor&& visitor) {
    return ((id == Formats::kId && (visitor(Formats{}), true)) || ...);
  }

  static bool is_quantized(int id) {
    return ((id == Formats::kId && kIsQuantized<Formats>) || ...);
  }
};

// `visit` tries them in this order, so the most used come first.
using AllFormats = FormatList<Q8_0, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, Q4_0, Q4_1, Q5_0, Q5_1, IQ1_S,
                              IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, MXFP4,
                              NVFP4, TQ1_0, TQ2_0, Q1_0, Q2_0, F32, F16, BF16, F8_E4M3>;

}  // namespace gguf

#undef GGUF_QUANTS
#undef GGUF_AFFINE
#undef GGUF_VALUE
