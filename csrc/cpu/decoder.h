// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// How one block of a vector of rows is multiplied, chunk by chunk.
//
// PlainDecoder serves any format, by its description in gguf/formats.h. The formats that experts
// usually have derive their own from it, with fewer instructions. With each decoder, one token
// gets the same bits as it does in a batch.
#pragma once

#include "cpu/chunk.h"
#include "gguf/formats.h"

namespace cpu {

using gguf::Field;
using gguf::from_each_byte;
using gguf::kEachByte;

// For weights of scale * quant - offset, in one or two groups.
template <int Groups, bool HasOffset = true>
struct GroupScales {
  template <class Dot>
  INLINE Floats add(Floats sum, const Dot& dot, const ByteChunk& x) const {
#pragma GCC unroll 2
    for (int g = 0; g < Groups; ++g) {
      if constexpr (HasOffset) sum -= of[g].offset * (Groups == 1 ? x.sum : x.half_sums[g]);
      sum += to_floats(dot.totals[g]) * (of[g].scale * x.scale);
    }
    return sum;
  }

  gguf::Affine<Floats> of[Groups];
};

template <class Format>
struct PlainDecoder {
  using Block = PanelBlock<Format>;
  static constexpr int kGroups = kChunk / Format::kGroup;  // in a chunk
  static constexpr uint32_t kShift = is_signed(Format::kBits) ? 128 : 0;

  // With one token: the chunks, and the words of each, that are taken together and share loads.
  static constexpr int kChunksAtOnce = 1, kWordsAtOnce = kChunkWords;
  // Unrolling makes `chunk` a constant. Longer code outgrows the cache of decoded instructions.
  static constexpr bool kIsUnrolled = true;

  // Reads what a block's chunks share.
  INLINE void begin(Block) {}
  // Writes what `quants` reads from memory. With one token, it comes a whole block earlier, since
  // a load from a store that is still under way is slow.
  INLINE void prepare(Block, int /* chunk */) {}

  INLINE Words quants(Block b, int chunk, int w) const {
    constexpr int kWords = kChunkWords / kGroups;
    return Format::quants(b, chunk * kGroups + w / kWords, w % kWords) ^ kShift * kEachByte;
  }

  // What multiplies those quants by a token's words: in a batch, and through `add_word` alone.
  using Dot = cpu::Dot<Format::kBits, kGroups>;
  using OneTokenDot = Dot;
  template <class AnyDot, class Self>
  INLINE static void add_word(AnyDot& dot, const Self& self, Block b, int chunk, int w, Words x) {
    dot.add(w, self.quants(b, chunk, w), x);
  }

  // Its `add` makes floats of those products.
  INLINE auto scales(Block b, int chunk) const {
    // Lowering Q8_0's quants by 128 cancels its offset.
    GroupScales<kGroups, !(kShift && std::is_same_v<Format, gguf::Q8_0>)> scales;
#pragma GCC unroll 2
    for (int g = 0; g < kGroups; ++g) {
      scales.of[g] = Format::affine(b, chunk * kGroups + g);
      if constexpr (kShift != 0) scales.of[g].offset -= scales.of[g].scale * float(kShift);
    }
    return scales;
  }
};

template <class Format>
struct Decoder : PlainDecoder<Format> {};

}  // namespace cpu
