// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Turns quantized weights into halves, for products with many tokens. Each weight then serves so
// many MMAs that those of 16 bits are faster than int8 ones, whose sums need scaling chunk by
// chunk.
#pragma once

#include <type_traits>

#include "cuda/panel.h"
#include "cuda/rows.h"

namespace gpu {

// The formats that `cuda.is_readable` admits.
template <class Format>
constexpr bool kUnpacks = gguf::kIsQuantized<Format> || std::is_same_v<Format, gguf::F8_E4M3>;

// Calls `put(w, four)` with columns 4w to 4w + 3 of a chunk, for a pair of the panel's rows.
template <class Block, class Put>
GGUF_INLINE void unpack_chunk(const uint8_t* blocks, const uint32_t* grid, uint32_t chunk, int pair,
                              Put put) {
  using Format = typename Block::Format;
  constexpr uint32_t kChunks = Format::kValues / kChunk;
  constexpr int kGroups = kChunk / Format::kGroup, kWords = Format::kGroup / 4;
  const Block block{blocks + chunk / kChunks * Block::kBytes, grid, pair};
  gguf::Affine<Floats> affine;
#pragma unroll
  for (int w = 0; w < kChunk / 4; ++w) {
    Floats four[4];
    if constexpr (gguf::kIsQuantized<Format>) {
      const int group = chunk % kChunks * kGroups + w / kWords;
      if (w % kWords == 0) affine = Format::affine(block, group);
      const auto [scale, offset] = affine;
      const Words quants = Format::quants(block, group, w % kWords);
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const auto placed = [&](uint32_t in, uint32_t picks) {
          return each(quants,
                      [&](uint32_t q) { return __uint_as_float(__byte_perm(q, in, picks)); });
        };
        if constexpr (Format::kBits < 8) {
          // As the third byte of the float 128, a quant adds itself to it.
          four[i] = placed(0x43000000u, 0x7044 | i << 8) * scale - (offset + scale * 128.0f);
        } else {
          four[i] = (placed(0x4b000000u, 0x7440 | i) - 0x1p23f) * scale - offset;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = Format::value(block, 4 * w + i);
    }
    put(w, four);
  }
}

constexpr int kUnpackWarps = 8;

// Panels of a stack, counted through all its matrices, times their factors.
struct Unpack {
  Packed weight;
  Array out;  // halves, [panels * kPanelRows, columns]. Rows start on 16-byte boundaries
  int first_panel;
};

}  // namespace gpu
