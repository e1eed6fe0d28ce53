// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The loops that multiply panels by tiles. tile.h explains the scheme.
#pragma once

#include "cpu/grid_decoders.h"
#include "cpu/k_decoders.h"

namespace cpu {

constexpr int kStride = kPanelRows / kLanes;  // vectors per token in PanelSums

// Adds the product of 32 floats of each row with each token t to sums[t * kStride].
template <class Format>
INLINE void add_floats(PanelBlock<Format> block, const FloatChunk* x, int num_tokens,
                       Floats* sums) {
#pragma GCC unroll 4
  for (int first = 0; first < kChunk; first += 8) {
    Floats weights[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) weights[i] = Format::value(block, first + i);
    for (int t = 0; t < num_tokens; ++t) {
      const float* values = x[t].values + first;
      Floats sum = weights[0] * values[0];
#pragma GCC unroll 8
      for (int i = 1; i < 8; ++i) sum += weights[i] * values[i];
      sums[t * kStride] += sum;
    }
  }
}

// The same address, but the compiler cannot reuse what it has loaded from there. With one token,
// it would keep the words that several chunks share, and spill them: AVX2 has too few registers.
template <class T>
INLINE const T* reloaded(const T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// The loops over the blocks of a step's panels.
template <class Format>
struct Sweep {
  static constexpr bool kIsQuantized = gguf::kIsQuantized<Format>;
  using Chunk = std::conditional_t<kIsQuantized, ByteChunk, FloatChunk>;
  using Block = PanelBlock<Format>;
  using Decoders = Decoder<Format>[kStride];  // for the rows of each vector
  static constexpr int kBlockBytes = gguf::kBlockBytes<Format> * kPanelRows;
  static constexpr int kBlockChunks = Format::kValues / kChunk;

  INLINE static void begin_block(const uint8_t* block, const uint32_t* grid, Decoders& decoders) {
#pragma GCC unroll 4
    for (int part = 0; part < kStride; ++part) decoders[part].begin({block, grid, part * kLanes});
  }

  INLINE static void prepare(const uint8_t* block, Decoders& decoders, int chunk) {
#pragma GCC unroll 4
    for (int part = 0; part < kStride; ++part) {
      decoders[part].prepare({block, nullptr, part * kLanes}, chunk);
    }
  }

  INLINE static void prepare(const uint8_t* block, Decoders& decoders) {
    for (int chunk = 0; chunk < kBlockChunks; ++chunk) prepare(block, decoders, chunk);
  }

  // Hardware prefetchers stop at the end of each page. So each chunk asks for its share of the
  // cache lines of a later block.
  template <int Chunks = 1>
  INLINE static void prefetch(const uint8_t* later, int first) {
    constexpr int kChunkLines = divide_up(kBlockBytes, 64 * kBlockChunks);
#pragma GCC unroll 32
    for (int i = 0; i < Chunks * kChunkLines; ++i) {
      const int at = 64 * (first * kChunkLines + i);
      if (at < kBlockBytes || !Decoder<Format>::kIsUnrolled) __builtin_prefetch(later + at);
    }
  }

  // Adds the product of one chunk of some rows with each token t to sums[t * kStride].
  INLINE static void add_tokens(Block rows, const Decoder<Format>& decoder, int chunk,
                                const Chunk* x, int num_tokens, Floats* sums) {
    if constexpr (kIsQuantized) {
      Words quants[kChunkWords];
#pragma GCC unroll 8
      for (int w = 0; w < kChunkWords; ++w) quants[w] = decoder.quants(rows, chunk, w);
      const auto scales = decoder.scales(rows, chunk);
      for (int t = 0; t < num_tokens; ++t) {
        typename Decoder<Format>::Dot dot;
#pragma GCC unroll 8
        for (int w = 0; w < kChunkWords; ++w) dot.add(w, quants[w], x[t].word(w));
        sums[t * kStride] = scales.add(sums[t * kStride], dot, x[t]);
      }
    } else {
      add_floats(rows, x, num_tokens, sums);
    }
  }

  // Adds the product of kChunksAtOnce chunks of all 16 rows with one token to sums[kStride].
  INLINE static void add_token(const uint8_t* block, const uint32_t* grid, const Decoders& decoders,
                               int first, const ByteChunk* x, Floats* sums, int ahead) {
    constexpr int kChunks = Decoder<Format>::kChunksAtOnce, kWords = Decoder<Format>::kWordsAtOnce;
    prefetch<kChunks>(reloaded(block + ahead), first);
    const uint8_t* source = reloaded(block);
    x = reloaded(x + first);
    typename Decoder<Format>::OneTokenDot dots[kStride][kChunks];
#pragma GCC unroll 8
    for (int words = 0; words < kChunkWords; words += kWords) {
#pragma GCC unroll 8
      for (int n = 0; n < kStride * kChunks; ++n) {
        const int part = n / kChunks, c = n % kChunks;
        const Block rows{source, grid, part * kLanes};
#pragma GCC unroll 8
        for (int w = words; w < words + kWords; ++w) {
          Decoder<Format>::add_word(dots[part][c], decoders[part], rows, first + c, w,
                                    x[c].word(w));
        }
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < kStride * kChunks; ++n) {
      const int part = n / kChunks, c = n % kChunks;
      const auto scales = decoders[part].scales({block, grid, part * kLanes}, first + c);
      sums[part] = scales.add(sums[part], dots[part][c], x[c]);
    }
  }

  INLINE static void add_token(const uint8_t* block, const uint32_t* grid, const Decoders& decoders,
                               int chunk, const FloatChunk* x, Floats* sums, int ahead) {
    prefetch(block + ahead, chunk);
#pragma GCC unroll 2
    for (int part = 0; part < kStride; ++part) {
      add_tokens({block, grid, part * kLanes}, decoders[part], chunk, x, 1, sums + part);
    }
  }

  static const uint8_t* start(const Packed& weight, const Step::Product& product) {
    const int64_t panels = divide_up(weight.rows, kPanelRows);
    return weight.data + (product.matrix * panels + product.panel) * weight.panel_bytes;
  }

  // Calls body(n) for n = 0, By, .. below End.
  template <int End, int By = 1, class Body>
  INLINE static void for_chunks(Body body) {
    if constexpr (Decoder<Format>::kIsUnrolled) {
#pragma GCC unroll 8
      for (int n = 0; n < End; n += By) body(n);
    } else {
#pragma GCC unroll 1
      for (int n = 0; n < End; n += By) body(n);
    }
  }

  // For several tokens: one panel from start to end.
  static void one_panel(const Packed& weight, const Step::Product& product, PanelSums& out) {
    // One page ahead is too near for AVX-512: K-quant experts then read memory up to 15% slower.
    constexpr int kAhead = 8192;
    const int num_tokens = product.tile.num_tokens;
    const uint32_t* grid = weight.grid;
    auto* x = reinterpret_cast<const Chunk*>(product.tile.data);
    auto* sums = reinterpret_cast<Floats*>(out.at);
    std::memset(out.at, 0, num_tokens * sizeof out.at[0]);
    for (const uint8_t *block = start(weight, product), *end = block + weight.panel_bytes;
         block < end; block += kBlockBytes, x += kBlockChunks * num_tokens) {
      Decoders decoders;
      begin_block(block, grid, decoders);
      prepare(block, decoders);
      for_chunks<kBlockChunks>([&](int chunk) INLINE_LAMBDA {
        prefetch(block + kAhead, chunk);
#pragma GCC unroll 2
        for (int part = 0; part < kStride; ++part) {
          add_tokens({block, grid, part * kLanes}, decoders[part], chunk, x + chunk * num_tokens,
                     num_tokens, sums + part);
        }
      });
    }
  }

  // For one token: the step's panels take turns.
  static void side_by_side(const Packed& weight, const Step& step, PanelSums* out) {
    // Where memory bounds a format, a turn is at most 64 columns. With a K-quant's whole block,
    // the other strands would rest for too long to keep their prefetchers running.
    constexpr int kTurnChunks =
        Decoder<Format>::kIsUnrolled ? std::min(kBlockChunks, 2) : kBlockChunks;
    // The strands share this distance. Q8_0 reads memory 10% slower with the K-quants' distance.
    constexpr int kAhead = kBlockChunks > 1 ? 6144 : 1920;
    const int count = step.count, ahead = kAhead / count;
    const uint32_t* grid = weight.grid;
    const uint8_t* panels[kStrands];
    for (int i = 0; i < count; ++i) panels[i] = start(weight, step.at[i]);
    Floats sums[kStrands][kStride] = {};
    Decoders decoders[kStrands];
    for (int i = 0; i < count; ++i) prepare(panels[i], decoders[i]);
    for (int64_t offset = 0, done = 0; offset < weight.panel_bytes;
         offset += kBlockBytes, done += kBlockChunks) {
#pragma GCC unroll 4
      for (int first = 0; first < kBlockChunks; first += kTurnChunks) {
#pragma GCC unroll 1
        for (int i = 0; i < count; ++i) {
          auto* x = reinterpret_cast<const Chunk*>(step.at[i].tile.data) + done;
          const uint8_t* block = panels[i] + offset;
          const uint8_t* next = block + (offset + kBlockBytes < weight.panel_bytes) * kBlockBytes;
          if (first == 0) begin_block(block, grid, decoders[i]);
          for_chunks<kTurnChunks, Decoder<Format>::kChunksAtOnce>([&](int chunk) INLINE_LAMBDA {
            add_token(block, grid, decoders[i], first + chunk, x, sums[i], ahead);
            prepare(next, decoders[i], first + chunk);
          });
        }
      }
    }
    for (int i = 0; i < count; ++i) std::memcpy(out[i].at, sums[i], sizeof sums[i]);
  }

  static void multiply(const Packed& weight, const Step& step, PanelSums* out) {
    if (step.at[0].tile.num_tokens == 1) return side_by_side(weight, step, out);
    for (int i = 0; i < step.count; ++i) one_panel(weight, step.at[i], out[i]);
  }
};

}  // namespace cpu
