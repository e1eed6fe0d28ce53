// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Decoders for IQ1, IQ2 and IQ3, whose fields gguf/grid_formats.h explains. With one token, the
// loads of their entries bound them.
#pragma once

#include "cpu/decoder.h"
#include "cpu/entries.h"

namespace cpu {

template <class Format>
struct GridDecoder : PlainDecoder<Format> {
  static constexpr int kWordsAtOnce = 2;
  static constexpr bool kIsUnrolled = false;
};

// For a format that splits an index between fields. It runs the format's own description to learn
// which entries that asks for, and puts their indices in memory.
template <class Format, int EntryWords>
struct SplitIndexDecoder : GridDecoder<Format> {
  using Block = PanelBlock<Format>;

  template <class AnyBlock>
  INLINE static Words described(AnyBlock b, int chunk, int w) {
    constexpr int kWords = Format::kGroup / 4;
    return Format::quants(b, chunk * (kChunkWords / kWords) + w / kWords, w % kWords);
  }

  INLINE void prepare(Block b, int chunk) {
    struct Asking : Block {
      INLINE Words grid(Words index) const { return *asked = index / EntryWords; }
      Words* asked;
    };
#pragma GCC unroll 8
    for (int w = 0; w < kChunkWords; w += EntryWords) {
      described(Asking{b, &entries[chunk][w / EntryWords]}, chunk, w);
    }
  }

  INLINE Words looked_up(Block b, int chunk, int w) const {
    const auto* words = reinterpret_cast<const uint8_t*>(&entries[chunk][w / EntryWords]);
    const Indices<uint32_t> indices{words, 0};
    return EntryWords == 1 ? short_entries(b.table, indices)
                           : long_entries(b.table, indices, w % 2);
  }

  Words entries[8][kChunkWords / EntryWords];
};

template <>
struct Decoder<gguf::IQ1_M> : SplitIndexDecoder<gguf::IQ1_M, 2> {
  struct Answered : Block {
    INLINE Words grid(Words) const { return found; }
    Words found;
  };

  INLINE Words quants(Block b, int chunk, int w) const {
    return described(Answered{b, looked_up(b, chunk, w)}, chunk, w);
  }
};

template <>
struct Decoder<gguf::IQ1_S> : GridDecoder<gguf::IQ1_S> {
  // Its quants are the grid's own, of at most 16. The shift by 1/8 goes into the offset.
  using Dot = cpu::Dot<4, 1>;
  using OneTokenDot = Dot;

  INLINE void prepare(Block b, int chunk) {
    const Words low = FIELD(entries_low).word(chunk), code = FIELD(codes).unmasked(chunk);
    const Words high = (code & 0xffffu) | (code << 10 & 0xffff0000u);
    entries[chunk][0] = (low & 0x00ff00ffu) | (high << 8 & 0x07000700u);
    entries[chunk][1] = (low >> 8 & 0x00ff00ffu) | (high << 5 & 0x07000700u);
  }

  INLINE Words quants(Block b, int chunk, int w) const {
    const auto* words = reinterpret_cast<const uint8_t*>(&entries[chunk][w / 2 % 2]);
    return long_entries(b.table, Indices<uint16_t>{words, w / 4 * 2}, w % 2);
  }

  INLINE GroupScales<1> scales(Block b, int chunk) const {
    const Floats scale = gguf::IQ1_S::affine(b, chunk).scale;
    return {{{scale, scale * b.number((FIELD(codes).unmasked(chunk) >> 14 & 2u) + 7u)}}};
  }

  Words entries[8][2];  // in 16 bits each: the first and third of a chunk, and the other two
};

// For weights of scale * +-magnitude, where magnitudes have `Bits` bits. `Self` has `looked_up`,
// which gives those, and `signs`, with a bit for each of a chunk's weights.
template <class Self, class Base, int Bits>
struct SignedDecoder : Base {
  using Block = typename Base::Block;
  static constexpr int kGroups = Base::kGroups;
  static constexpr uint32_t kZero = 1 << Bits;
  using Dot = cpu::Dot<Bits + 1, kGroups>;
  // One token takes the signs itself, so quants have a bit less, and fewer sums need widening.
  using OneTokenDot = cpu::Dot<Bits, kGroups>;

  struct Scales {
    template <class AnyDot>
    INLINE Floats add(Floats sum, const AnyDot& dot, const ByteChunk& x) const {
#pragma GCC unroll 2
      for (int g = 0; g < kGroups; ++g) {
        Ints product = dot.totals[g];
        if constexpr (std::is_same_v<AnyDot, Dot>) {
          const uint32_t halves = kGroups == 1 ? 0x10001u : 1u << 16 * g;
          product -= x.byte_sums_times(kZero / 4 * halves + Words{});
        }
        sum += to_floats(product) * (of[g] * x.scale);
      }
      return sum;
    }

    Floats of[kGroups];
  };

  INLINE static Words with_signs(Words values, Block b, int chunk, int w) {
    const Words eight = arrange(Self::signs(b, chunk), w / 2, w / 2, w / 2, w / 2);
    return negate_bytes(values, eight >> w % 2 * 4);
  }

  INLINE Words quants(Block b, int chunk, int w) const {
    const Words magnitudes = static_cast<const Self*>(this)->looked_up(b, chunk, w);
    return (Words)((Bytes)with_signs(magnitudes, b, chunk, w) + uint8_t{kZero});
  }

  INLINE static void add_word(OneTokenDot& dot, const Self& self, Block b, int chunk, int w,
                              Words x) {
    dot.add(w, self.looked_up(b, chunk, w), with_signs(x, b, chunk, w));
  }

  INLINE Scales scales(Block b, int chunk) const {
    Scales scales;
#pragma GCC unroll 2
    for (int g = 0; g < kGroups; ++g) {
      scales.of[g] = Block::Format::affine(b, chunk * kGroups + g).scale;
    }
    return scales;
  }
};

// Gives each byte of seven signs the eighth, which is their parity.
INLINE Words with_parity(Words bytes) {
  static constexpr uint32_t kOfNibbles[] = {0x00808000, 0x80000080, 0x80000080, 0x00808000};
  return bytes | pick_bytes(kOfNibbles, from_each_byte(bytes ^ bytes >> 4, 0, 4));
}

// IQ2_XXS and IQ3_XXS have a `code` for each chunk: four runs of seven signs, and then s.
template <class Format>
struct CodedDecoder : SignedDecoder<Decoder<Format>, GridDecoder<Format>, 6> {
  using Block = PanelBlock<Format>;

  INLINE void begin(Block b) { d = FIELD(d).float16() * Decoder<Format>::kUnit; }

  INLINE static Words signs(Block b, int chunk) {
    const Words code = Decoder<Format>::code(b, chunk);
    const Words halves = (code & 0x3fffu) | (code << 2 & 0x3fff0000u);
    return with_parity(halves + (halves & 0x3f803f80u));
  }

  INLINE typename CodedDecoder::Scales scales(Block b, int chunk) const {
    return {{d * b.number(Decoder<Format>::code(b, chunk) >> 27 | 1u)}};
  }

  Floats d;
};

template <>
struct Decoder<gguf::IQ2_XXS> : CodedDecoder<gguf::IQ2_XXS> {
  static constexpr float kUnit = 0.125f;
  INLINE static Words code(Block b, int chunk) { return FIELD(codes).of_group(chunk).word(1); }
  INLINE static Words looked_up(Block b, int chunk, int w) {
    const uint8_t* entries = b.address(FIELD(codes).of_group(chunk).first_word);
    return long_entries(b.table, Indices<uint8_t>{entries, w / 2}, w % 2);
  }
};

template <>
struct Decoder<gguf::IQ3_XXS> : CodedDecoder<gguf::IQ3_XXS> {
  static constexpr float kUnit = 0.25f;
  INLINE static Words code(Block b, int chunk) { return FIELD(codes).word(chunk); }
  INLINE static Words looked_up(Block b, int chunk, int w) {
    const uint8_t* entries = b.address(FIELD(entries).of_group(chunk).first_word + w / 4);
    return short_entries(b.table, PairedIndices{entries, w % 4});
  }
};

template <class Format, int EntryWords, int Bits>
using SplitSignedDecoder =
    SignedDecoder<Decoder<Format>, SplitIndexDecoder<Format, EntryWords>, Bits>;

template <>
struct Decoder<gguf::IQ2_XS> : SplitSignedDecoder<gguf::IQ2_XS, 2, 6> {
  INLINE static Words signs(Block b, int chunk) {
    const Words high_bytes = arrange(FIELD(codes).word(2 * chunk), 1, 3) |
                             arrange(FIELD(codes).word(2 * chunk + 1), kNone, kNone, 1, 3);
    return with_parity(from_each_byte(high_bytes, 1, 7));
  }
};

template <>
struct Decoder<gguf::IQ2_S> : SplitSignedDecoder<gguf::IQ2_S, 2, 6> {
  INLINE static Words signs(Block b, int chunk) { return FIELD(signs).word(chunk); }
};

template <>
struct Decoder<gguf::IQ3_S> : SplitSignedDecoder<gguf::IQ3_S, 1, 4> {
  INLINE static Words signs(Block b, int chunk) { return FIELD(signs).word(chunk); }
};

}  // namespace cpu
