// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// How a thread reads a panel. It owns two neighbouring rows, whose words lie side by side
// (see vllm/kernels/gguf/panels.py). So one 64-bit load gives it a word of each row, and a warp
// reads four words of all 16 rows: 256 contiguous bytes.
#pragma once

#include "cuda/numbers.h"
#include "gguf/formats.h"

namespace gpu {

#define ROW_OPERATOR(op)                                \
  GGUF_INLINE friend Rows operator op(Rows a, Rows b) { \
    return {a.at[0] op b.at[0], a.at[1] op b.at[1]};    \
  }

// A value for each of the thread's rows. With elementwise operators, it can stand where the
// formats of gguf/formats.h have a CPU's vector.
template <class T>
struct Rows {
  T at[2];

  Rows() = default;
  GGUF_INLINE Rows(T both) : at{both, both} {}
  GGUF_INLINE Rows(T first, T second) : at{first, second} {}

  GGUF_INLINE friend Rows operator-(Rows a) { return a * T(-1); }
  // clang-format off
  ROW_OPERATOR(+) ROW_OPERATOR(-) ROW_OPERATOR(*)
  ROW_OPERATOR(&) ROW_OPERATOR(|) ROW_OPERATOR(^) ROW_OPERATOR(<<) ROW_OPERATOR(>>)
  // clang-format on
};

#undef ROW_OPERATOR

using Words = Rows<uint32_t>;
using Floats = Rows<float>;

template <class Function>
GGUF_INLINE auto each(Words words, Function f) {
  return Rows<decltype(f(0u))>(f(words.at[0]), f(words.at[1]));
}

// One block of two rows of a panel. gguf/block.h says what each member does.
template <class BlockFormat, bool InShared = false>
struct PanelBlock {
  using Format = BlockFormat;
  static constexpr int kBytes = gguf::kBlockBytes<Format> * kPanelRows;

  const uint8_t* block;
  const uint32_t* table;  // the format's grid
  int pair;               // of rows

  // Weights never change while kernels run, so they are read as constants. That lets the compiler
  // merge repeated loads, and issue them ahead of the MMAs.
  template <class T>
  GGUF_INLINE static T load(const T* from) {
    if constexpr (InShared) return *from;
    return __ldg(from);
  }
  GGUF_INLINE Words word(int i) const {
    const uint2 words = load(reinterpret_cast<const uint2*>(block) + pair + i * (kPanelRows / 2));
    return {words.x, words.y};
  }
  GGUF_INLINE Floats tail_float16() const {
    const uint32_t both =
        load(reinterpret_cast<const uint32_t*>(block + kBytes - 2 * kPanelRows) + pair);
    return float16({both, both >> 16});
  }
  GGUF_INLINE Words tail_byte() const {
    const uint32_t both =
        load(reinterpret_cast<const uint16_t*>(block + kBytes - kPanelRows) + pair);
    return {both & 255u, both >> 8};
  }
  GGUF_INLINE Words grid(Words index) const {
    return each(index, [&](uint32_t i) { return __ldg(table + i); });
  }
  GGUF_INLINE Words grid_bytes(Words indices) const {
    const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(table));
    return each(indices, [&](uint32_t word) {
      // __byte_perm picks four of eight bytes, by four nibbles. So the indices are packed into
      // nibbles, and their low three bits pick from each half of the grid. The fourth bit then
      // chooses between the two results.
      const uint32_t picks = __byte_perm(word | word >> 4, 0, 0x20);
      const uint32_t low = __byte_perm(bytes.x, bytes.y, picks & 0x7777);
      const uint32_t high = __byte_perm(bytes.z, bytes.w, picks & 0x7777);
      return __byte_perm(low, high, 0x3210 | (picks & 0x8888) >> 1);
    });
  }
  // 0x4b000000 is the float 2^23, whose lowest bit is worth 1. This avoids the slow conversion
  // unit.
  GGUF_INLINE static Floats number(Words small) { return float32(small | 0x4b000000u) - 0x1p23f; }
  GGUF_INLINE static Floats float32(Words words) {
    return each(words, [](uint32_t word) { return __uint_as_float(word); });
  }
  GGUF_INLINE static Floats float16(Words words) {
    return each(words, [](uint32_t word) { return from_float16(word); });
  }
};

}  // namespace gpu
