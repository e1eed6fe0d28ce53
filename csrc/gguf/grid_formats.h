// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The formats whose blocks hold indices into a grid: a fixed table of values, which
// vllm/kernels/gguf/grids.py supplies. They are described in the terms of block.h.
//
// An entry of a grid holds the values of one, four or eight consecutive weights, a byte each.
// In the formulas, v is a weight's value in the grid, and s is the number that the file stores
// for the weight's group. Quants must be unsigned, so a signed value is raised by a constant,
// which `centred` takes away again.
#pragma once

#include "gguf/block.h"

namespace gguf {

// In a grid with eight values to an entry, the half of an entry that word `w` of a group needs.
template <class Block, class Word>
GGUF_INLINE Word half_of_entry(Block b, Word entry, int w) {
  return b.grid((entry << 1) | uint32_t(w % 2));
}

// For each byte n: zero + magnitudes[n], or zero - magnitudes[n] if bit n of `signs` is set.
template <class Word>
GGUF_INLINE Word signed_around(uint32_t zero, Word magnitudes, Word signs) {
  return magnitudes + zero * kEachByte - ((magnitudes & (spread(signs) * 255u)) << 1);
}

// The four signs of word `w`, in the low bits. The file has seven signs for eight weights.
// The eighth is their parity, since an even number of the weights is negative.
template <class Word>
GGUF_INLINE Word even_signs(Word seven, int w) {
  if (w % 2 == 0) return seven;
  seven = seven & 127u;
  Word parity = seven ^ (seven >> 4);
  parity = parity ^ (parity >> 2);
  return (seven >> 4) | ((parity ^ (parity >> 1)) << 3);
}

// 2s + 1, as a float.
template <class Block, class Word>
GGUF_INLINE auto odd_number(Block b, Word s) {
  return b.number((s << 1) | 1u);
}

// The quants of IQ1: 8 * (v +- 1/8) + 9, with the minus where bit 0 of `sign` is set.
// The grid holds 8 * (v + 1), which leaves 0 or 2 to add.
template <class Block, class Word>
GGUF_INLINE Word shifted_ternary(Block b, Word entry, Word sign, int w) {
  return half_of_entry(b, entry, w) + ((sign & 1u) ^ 1u) * (2 * kEachByte);
}

// d * (2s + 1) * (v +- 1/8), from 2,048 entries of eight values -1, 0 or 1: 1.5625 bits per weight.
struct IQ1_S {
  static constexpr int kId = 19, kValues = 256, kGroup = 32, kBits = 5;
  struct Fields {
    Float16 d;
    Numbers<8, 32> entries_low;
    // For each group: 3 high bits of each of its four entries, 3 bits of s, and the sign of 1/8.
    Numbers<16, 8> codes;
  };
  static_assert(sizeof(Fields) == 50);

  GGUF_QUANTS {
    const auto code = FIELD(codes).unmasked(group);
    const auto entry = FIELD(entries_low).of_group(group)[w / 2] | ((code >> (w / 2 * 3)) & 7u)
                                                                       << 8;
    return shifted_ternary(b, entry, code >> 15, w);
  }
  GGUF_AFFINE {
    const auto s = (FIELD(codes).unmasked(group) >> 12) & 7u;
    return centred(FIELD(d).float16() * 0.125f * odd_number(b, s), 9);
  }
};

// d * (2s + 1) * (v +- 1/8), with the grid of IQ1_S: 1.75 bits per weight.
struct IQ1_M {
  static constexpr int kId = 29, kValues = 256, kGroup = 16, kBits = 5;
  struct Fields {
    Numbers<8, 32> entries_low;
    Numbers<4, 32> codes;   // for each entry: its 3 high bits, and the sign of 1/8
    Numbers<16, 4> scales;  // each has 3 bits of s for four groups, then a nibble of the float16 d
  };
  static_assert(sizeof(Fields) == 56);

  GGUF_QUANTS {
    const auto code = FIELD(codes)[2 * group + w / 2];
    return shifted_ternary(b, FIELD(entries_low)[2 * group + w / 2] | (code & 7u) << 8, code >> 3,
                           w);
  }
  GGUF_AFFINE {
    const auto scales = FIELD(scales);
    const auto d =
        scales.nibble(3) | scales.nibble(7) << 4 | scales.nibble(11) << 8 | scales.nibble(15) << 12;
    const auto s = (scales.unmasked(group / 4) >> (group % 4 * 3)) & 7u;
    return centred(b.float16(d) * 0.125f * odd_number(b, s), 9);
  }
};

// d * (2s + 1) / 8 * +-v, from 256 entries of eight values: 2.0625 bits per weight.
struct IQ2_XXS {
  static constexpr int kId = 16, kValues = 256, kGroup = 32, kBits = 7;
  struct Fields {
    Float16 d;
    // For each group: a word of four entries, and a word of 7 signs for each and 4 bits of s.
    Numbers<8, 64> codes;
  };
  static_assert(sizeof(Fields) == 66);

  GGUF_QUANTS {
    const auto codes = FIELD(codes).of_group(group);
    const auto magnitudes = half_of_entry(b, codes[w / 2], w);
    return signed_around(64, magnitudes, even_signs(codes.word(1) >> (w / 2 * 7), w));
  }
  GGUF_AFFINE {
    const auto s = FIELD(codes).of_group(group).word(1) >> 28;
    return centred(FIELD(d).float16() * 0.125f * odd_number(b, s), 64);
  }
};

// d * (2s + 1) / 8 * +-v, from 512 entries of eight values: 2.3125 bits per weight.
struct IQ2_XS {
  static constexpr int kId = 17, kValues = 256, kGroup = 16, kBits = 7;
  struct Fields {
    Float16 d;
    Numbers<16, 32> codes;  // 9 bits of an entry, then 7 signs
    Numbers<4, 16> scales;
  };
  static_assert(sizeof(Fields) == 74);

  GGUF_QUANTS {
    const auto code = FIELD(codes).of_group(group).unmasked(w / 2);
    return signed_around(64, half_of_entry(b, code & 511u, w), even_signs(code >> 9, w));
  }
  GGUF_AFFINE {
    return centred(FIELD(d).float16() * 0.125f * odd_number(b, FIELD(scales)[group]), 64);
  }
};

// d * (2s + 1) / 8 * +-v, from 1,024 entries of eight values: 2.5625 bits per weight.
struct IQ2_S {
  static constexpr int kId = 22, kValues = 256, kGroup = 16, kBits = 7;
  struct Fields {
    Float16 d;
    Numbers<8, 32> entries_low;
    Numbers<4, 64> signs;  // a bit for each weight, read four at a time
    Numbers<2, 32> entries_high;
    Numbers<4, 16> scales;
  };
  static_assert(sizeof(Fields) == 82);

  GGUF_QUANTS {
    const auto high = (FIELD(entries_high).nibble(group) >> (w / 2 * 2)) & 3u;
    const auto entry = FIELD(entries_low)[2 * group + w / 2] | high << 8;
    return signed_around(64, half_of_entry(b, entry, w), FIELD(signs)[4 * group + w]);
  }
  GGUF_AFFINE {
    return centred(FIELD(d).float16() * 0.125f * odd_number(b, FIELD(scales)[group]), 64);
  }
};

// d * (2s + 1) / 4 * +-v, from 256 entries of four values: 3.0625 bits per weight.
struct IQ3_XXS {
  static constexpr int kId = 18, kValues = 256, kGroup = 32, kBits = 7;
  struct Fields {
    Float16 d;
    Numbers<8, 64> entries;
    Numbers<32, 8> codes;  // for each group: 7 signs for each eight weights, then 4 bits of s
  };
  static_assert(sizeof(Fields) == 98);

  GGUF_QUANTS {
    const auto signs = even_signs(FIELD(codes).word(group) >> (w / 2 * 7), w);
    return signed_around(64, b.grid(FIELD(entries).of_group(group)[w]), signs);
  }
  GGUF_AFFINE {
    const auto s = FIELD(codes).word(group) >> 28;
    return centred(FIELD(d).float16() * 0.25f * odd_number(b, s), 64);
  }
};

// d * (2s + 1) * +-v, from 512 entries of four values: 3.4375 bits per weight.
struct IQ3_S {
  static constexpr int kId = 21, kValues = 256, kGroup = 32, kBits = 5;
  struct Fields {
    Float16 d;
    Numbers<8, 64> entries_low;
    Numbers<1, 64> entries_high;
    Numbers<4, 64> signs;  // a bit for each weight, read four at a time
    Numbers<4, 8> scales;
  };
  static_assert(sizeof(Fields) == 110);

  GGUF_QUANTS {
    const auto entry =
        FIELD(entries_low).of_group(group)[w] | ((FIELD(entries_high).byte(group) >> w) & 1u) << 8;
    return signed_around(16, b.grid(entry), FIELD(signs).of_group(group)[w]);
  }
  GGUF_AFFINE { return centred(FIELD(d).float16() * odd_number(b, FIELD(scales)[group]), 16); }
};

// d * v, from 16 unevenly spaced values: 4.5 bits per weight. The grid holds v + 127.
struct IQ4_NL {
  static constexpr int kId = 20, kValues = 32, kGroup = 32, kBits = 8;
  struct Fields {
    Float16 d;
    Numbers<4, 32> entries;
  };
  static_assert(sizeof(Fields) == 18);

  GGUF_QUANTS { return b.grid_bytes(nibbles(FIELD(entries), w)); }
  GGUF_AFFINE { return centred(FIELD(d).float16(), 127); }
};

// d * (s - 32) * v, with the grid of IQ4_NL: 4.25 bits per weight.
struct IQ4_XS {
  static constexpr int kId = 23, kValues = 256, kGroup = 32, kBits = 8;
  struct Fields {
    Float16 d;
    Numbers<2, 8> scales_high;
    Numbers<4, 8> scales_low;
    Numbers<4, 256> entries;
  };
  static_assert(sizeof(Fields) == 136);

  GGUF_QUANTS { return b.grid_bytes(nibbles(FIELD(entries).of_group(group), w)); }
  GGUF_AFFINE {
    const auto s = FIELD(scales_low)[group] | FIELD(scales_high)[group] << 4;
    return centred(FIELD(d).float16() * (b.number(s) - 32.0f), 127);
  }
};

// 2^(exponent - 128) * v, where v is twice a 4-bit float: 4.25 bits per weight. The grid holds v
// + 12.
struct MXFP4 {
  static constexpr int kId = 39, kValues = 32, kGroup = 32, kBits = 5;
  struct Fields {
    Numbers<8, 1> exponent;
    Numbers<4, 32> entries;
  };
  static_assert(sizeof(Fields) == 17);

  GGUF_QUANTS { return b.grid_bytes(nibbles(FIELD(entries), w)); }
  // As a float32's exponent, the byte gives 2^(exponent - 127). For 0 it gives a scale of zero,
  // which drops only weights under 2^-124.
  GGUF_AFFINE { return centred(b.float32(FIELD(exponent)[0] << 23) * 0.5f, 12); }
};

// s / 2 * v, with the grid of MXFP4, where s is an F8_E4M3 without a sign: 4.5 bits per weight.
struct NVFP4 {
  static constexpr int kId = 40, kValues = 64, kGroup = 16, kBits = 5;
  struct Fields {
    Numbers<8, 4> scales;
    Numbers<4, 64> entries;  // each run of 8 bytes: 8 low nibbles, then 8 high ones
  };
  static_assert(sizeof(Fields) == 36);

  GGUF_QUANTS {
    return b.grid_bytes(from_each_byte(FIELD(entries).of_group(group).word(w % 2), w / 2 * 4, 4));
  }
  // In a float16, the same bits stand for s / 256. llama.cpp reads 127, which is NaN, as zero.
  GGUF_AFFINE {
    const auto s = FIELD(scales)[group], is_number = ((s ^ 127u) + 255u) >> 8;
    return centred(b.float16((s & 127u) * is_number << 7) * 128.0f, 12);
  }
};

}  // namespace gguf
