// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The terms in which a block format is described, for the CPU and for CUDA.
//
// A block is a run of weights from one row. Its weights fall into groups that share a
// scale and an offset, and every quantized format is decoded to
//
//     weight = scale * quant - offset,    0 <= quant < 2^kBits
//
// A format is a struct with:
//
//     kId        its type number in a GGUF file
//     kValues    weights in a block
//     kGroup     weights in a group: 16 or 32
//     kBits      bits in a decoded quant, which may be more than the file spends on it
//     Fields     the block's fields in the file's order, named as in vllm/utils/gguf_formats.py
//     quants(b, group, w)   quants 4w to 4w + 3 of a group, one in each byte of a word
//     affine(b, group)      the group's scale and offset
//
// A format of floats has `value(b, i)` in place of the last two.
//
// `b` is the same block in several rows of a panel (see vllm/kernels/gguf/panels.py), so each
// "word" here is a vector of 32-bit integers with one row in each lane. Formats read it through
// FIELD(name). Each device supplies its type, PanelBlock, with:
//
//     Format              the format's struct
//     word(i)             the block's i-th 32-bit word
//     tail_float16(), tail_byte()   the block's tail: the scale that lies outside its words
//     grid(i)             word i of the format's grid; see vllm/kernels/gguf/grids.py
//     grid_bytes(word)    each byte n of a word, replaced by byte n of a 16-byte grid
//     number(word)        an integer under 2^23, as a float
//     float16(word), float32(word)  the float whose bits are a word's low 16, or all 32
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GGUF_INLINE __device__ __forceinline__
#else
#define GGUF_INLINE [[gnu::always_inline]] inline
#endif

namespace gguf {

// A byte times this is a word with four copies of the byte.
constexpr uint32_t kEachByte = 0x01010101u;

template <class Format>
constexpr int kBlockBytes = sizeof(typename Format::Fields);

template <class Format>
constexpr bool kIsQuantized = Format::kBits <= 8;

// The type of a field: `Count` numbers of `Bits` bits each, packed from the lowest bit up.
// It only gives the field its size and place. Memory is never read through it.
template <int Bits, int Count>
struct Numbers {
  static constexpr int kBits = Bits;
  uint8_t bytes[Bits * Count / 8];
};
using Float16 = Numbers<16, 1>;

// Reads the field of type `Type` that starts at byte `Offset` of a file's block.
template <class Block, class Type, int Offset>
struct Field {
  using Format = typename Block::Format;
  static constexpr int kTailBytes = kBlockBytes<Format> % 4;
  static constexpr bool kIsTail = sizeof(Type) == kTailBytes;
  // In a block without a tail, two 16-bit fields may share a word.
  static constexpr int kFirstBit = kTailBytes ? 0 : Offset % 4 * 8;
  static_assert(sizeof(Type) % 4 == 0 || kIsTail || !kTailBytes, "only the tail may split a word");

  Block b;
  // A tail at the start of the file's block shifts the rest by under a word, which this drops.
  int first_word = Offset / 4;

  GGUF_INLINE auto word(int i) const { return b.word(first_word + i); }

  // Byte i and nibble i, whatever the width of the field's own numbers.
  GGUF_INLINE auto byte(int i) const { return (word(i / 4) >> (i % 4 * 8)) & 255u; }
  GGUF_INLINE auto nibble(int i) const { return (word(i / 8) >> (i % 8 * 4)) & 15u; }

  // Number i in the low bits, with the word's later numbers still above it.
  GGUF_INLINE auto unmasked(int i) const {
    constexpr int kPerWord = 32 / Type::kBits;
    if constexpr (sizeof(Type) < 4) {
      return word(0) >> (kFirstBit + i * Type::kBits);
    } else {
      return word(i / kPerWord) >> (i % kPerWord * Type::kBits);
    }
  }

  GGUF_INLINE auto operator[](int i) const {
    if constexpr (kIsTail) {
      static_assert(kTailBytes == 1, "read a 16-bit tail with float16()");
      return b.tail_byte();
    } else {
      return unmasked(i) & ((1u << Type::kBits) - 1);
    }
  }

  GGUF_INLINE auto float16() const {
    static_assert(sizeof(Type) == 2);
    if constexpr (kIsTail) {
      return b.tail_float16();
    } else {
      return b.float16(unmasked(0));
    }
  }

  // Run number n, where the field is cut into runs of `bytes` bytes.
  GGUF_INLINE Field run(int n, int bytes) const { return {b, first_word + n * (bytes / 4)}; }

  // One group's part of a field that gives each group the same number of whole words.
  GGUF_INLINE Field of_group(int group) const {
    constexpr int kGroups = Format::kValues / Format::kGroup;
    static_assert(sizeof(Type) % (4 * kGroups) == 0);
    return run(group, sizeof(Type) / kGroups);
  }
};

// The named field of `b`, in a function that takes a `Block b`.
#define FIELD(name)                                    \
  (Field<Block, decltype(Block::Format::Fields::name), \
         offsetof(typename Block::Format::Fields, name)>{b})

// The heads of a format's functions.
#define GGUF_QUANTS      \
  template <class Block> \
  GGUF_INLINE static auto quants(Block b, [[maybe_unused]] int group, int w)
#define GGUF_AFFINE      \
  template <class Block> \
  GGUF_INLINE static auto affine(Block b, [[maybe_unused]] int group)
#define GGUF_VALUE       \
  template <class Block> \
  GGUF_INLINE static auto value(Block b, int i)

template <class Float>
struct Affine {
  Float scale, offset;
};

template <class Float>
GGUF_INLINE Affine<Float> affine_of(Float scale, Float offset) {
  return {scale, offset};
}

// For a format whose weights are scale * (quant - zero).
template <class Float>
GGUF_INLINE auto centred(Float scale, float zero) {
  return affine_of(scale, scale * zero);
}

// `bits` bits from each byte of a word, starting at bit `shift` of the byte.
template <class Word>
GGUF_INLINE Word from_each_byte(Word word, int shift, int bits) {
  return (word >> shift) & (((1u << bits) - 1) * kEachByte);
}

// Numbers 4w to 4w + 3 of the 32 in a run of 16 bytes. The low nibbles hold the first 16.
template <class Run>
GGUF_INLINE auto nibbles(Run run, int w) {
  return from_each_byte(run.word(w % 4), w / 4 * 4, 4);
}

// The low four bits of a word, each moved to bit 0 of its own byte. The product adds copies
// of them that are shifted by 0, 7, 14 and 21 bits.
template <class Word>
GGUF_INLINE Word spread(Word word) {
  return ((word & 15u) * 0x00204081u) & kEachByte;
}

}  // namespace gguf
