// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Looks up a grid's entry for each lane, with plain loads.
//
// A gather instruction would load each word by itself, and on many processors takes far longer
// than that. Here the indices are read from memory, and one load brings a whole entry.
#pragma once

#include <algorithm>

#include "cpu/vector.h"

namespace cpu {

// An index at the same place in each word of a vector that lies in memory.
template <class Index>
struct Indices {
  INLINE size_t operator[](int lane) const { return load<Index>(words + 4 * lane + byte); }

  const uint8_t* words;
  int byte;
};

// The same for bytes, where loads alone would bound the time. Six lanes then take two neighbours
// with one load. More would run out of registers, and parting the pairs would be the bound.
struct PairedIndices {
  INLINE size_t operator[](int lane) const {
    if (lane % 4 == 3 || lane >= 8) return words[4 * lane + byte];
    uint32_t two = load<uint16_t>(words + 4 * lane + byte / 2 * 2);
    asm("" : "+r"(two));  // or the compiler makes two loads of it again
    return byte % 2 ? two >> 8 : two & 255;
  }

  const uint8_t* words;
  int byte;
};

// A bit for each lane that lies at `from` or later in its run of `period` lanes.
constexpr int later_lanes(int from, int period) {
  int lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (lane % period >= from) << lane;
  return lanes;
}

// A vector whose n-th `Width` lanes are those of item(n). Its masks repeat, since AVX-512 has
// registers for only seven.
template <int Width, int First = 0, int Count = kLanes / Width, class Item>
INLINE Words assemble(Item item) {
  if constexpr (Count == 1) {
    return item(First);
  } else {
    constexpr int kChain = kLanes == 8 ? 8 : 4, kHead = Count <= kChain ? Count - 1 : Count / 2;
    const Words head = assemble<Width, First, kHead>(item);
    const Words tail = assemble<Width, First + kHead, Count - kHead>(item);
    return with_lanes<later_lanes(kHead * Width, std::max(Count, kChain) * Width)>(head, tail);
  }
}

// For entries of one word.
template <class Index>
INLINE Words short_entries(const uint32_t* grid, Index index) {
  return assemble<1>([=](int lane) INLINE_LAMBDA { return grid[index[lane]] + Words{}; });
}

// One half of entries of two words. The compiler shares the loads between the two halves.
template <class Index>
INLINE Words long_entries(const uint32_t* grid, Index index, int half) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Words))));
  // The whole entries of two of every four lanes.
  const auto from = [=](int first) INLINE_LAMBDA {
    return assemble<2>([=](int n) INLINE_LAMBDA {
      return (Words)(load<uint64_t>(grid + 2 * index[n / 2 * 4 + first + n % 2]) + Longs{});
    });
  };
  const Words a = from(0), b = from(2);
  return half ? alternate_lanes<1>(a, b) : alternate_lanes<0>(a, b);
}

}  // namespace cpu
