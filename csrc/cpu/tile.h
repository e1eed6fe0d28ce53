// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The inner product of all packed kernels: a panel of 16 rows times a tile of tokens.
//
// A panel interleaves its rows word by word (see vllm/kernels/gguf/panels.py), so one load gives
// the same four bytes of several rows, one row in each lane. A group of weights is unpacked into
// registers once, and then multiplied by every token of the tile, whose activations are
// broadcast to all lanes. Each lane keeps its own row's sum, so nothing is added across lanes.
//
// With one token, the ceiling is the memory's bandwidth. With a full tile, it is the rate at
// which the processor multiplies bytes.
//
// A core that reads one range of memory stays under that ceiling, since its hardware prefetcher
// runs only a limited distance ahead in each range. So for one token, the panels are cut into
// strands, and each step multiplies one panel of every strand side by side:
//
//     panels   | 0  1  2  3 | 4  5  6  7 | 8  9 10 |    three strands
//     step 0     ^            ^            ^
//     step 1        ^            ^            ^
//     ..
//     step 3              ^            ^
//
// Experts need no cutting: each is a strand.
#pragma once

#include "cpu/array.h"
#include "gguf/block.h"

namespace cpu {

constexpr int kTileTokens = 64;
constexpr int kStrands = 3;  // two to four are about as fast, and eight no faster than one

// One block of a panel, with a row in each lane. gguf/block.h says what each member does.
template <class BlockFormat>
struct PanelBlock {
  using Format = BlockFormat;

  const uint8_t* block;
  const uint32_t* table;  // the format's grid
  int row;                // the first lane's row

  INLINE const uint8_t* address(int i) const { return block + (i * kPanelRows + row) * 4; }
  INLINE Words word(int i) const { return load<Words>(address(i)); }
  INLINE Floats tail_float16() const {
    return from_float16(
        load<Halves>(block + (gguf::kBlockBytes<Format> - 2) * kPanelRows + row * 2));
  }
  INLINE Words tail_byte() const {
    using Tails = uint8_t __attribute__((vector_size(kLanes)));
    const auto bytes = load<Tails>(block + (gguf::kBlockBytes<Format> - 1) * kPanelRows + row);
    return __builtin_convertvector(bytes, Words);
  }
  INLINE Words grid(Words index) const { return gather(table, index); }
  INLINE Words grid_bytes(Words indices) const { return pick_bytes(table, indices); }
  INLINE static Floats number(Words w) { return to_floats((Ints)w); }
  INLINE static Floats float32(Words w) { return (Floats)w; }
  INLINE static Floats float16(Words w) { return from_float16(__builtin_convertvector(w, Halves)); }
};

// The activations of up to kTileTokens tokens, in chunks of 32 columns: int8 for quantized
// weights, and float32 for the others. The order is [chunk][token], so that the loop over tokens
// for one group of weights reads consecutive memory.
struct Tile {
  char* data;
  int num_tokens;
};

// The sums of one panel: [token][row].
struct alignas(64) PanelSums {
  float at[kTileTokens][kPanelRows];
};

// Panels [0, panels), cut into strands as drawn above.
struct Strands {
  // Takes fewer than kStrands if that would leave one of the threads without a step.
  Strands(int64_t panels, bool for_one_token, int num_threads)
      : panels(panels),
        count(for_one_token ? std::clamp<int64_t>(panels / num_threads, 1, kStrands) : 1),
        steps(divide_up(panels, count)) {}

  int64_t panels, count;
  int64_t steps;  // the length of a strand. Step s has panels s, s + steps, and so on
};

// What one step multiplies: a panel of each strand, each by its own tile. The tiles have the
// same number of tokens.
struct Step {
  struct Product {
    int64_t matrix, panel;
    Tile tile;
  };
  void add(int64_t matrix, int64_t panel, Tile tile) { at[count++] = {matrix, panel, tile}; }

  Product at[kStrands];
  int count = 0;
};

// A packed weight, with the code for its format.
class Multiplier {
 public:
  explicit Multiplier(const Packed& weight);

  // False if gguf/formats.h lacks the weight's format.
  bool known() const { return multiply_ != nullptr; }
  int64_t rows() const { return weight_.rows; }
  int64_t panels() const { return divide_up(weight_.rows, kPanelRows); }
  int64_t token_bytes() const;  // the room that one token takes in a tile
  bool shares_tiles_with(const Multiplier& other) const { return quantized_ == other.quantized_; }

  // Converts one token's activations, row[columns] of `dtype`, into its place in a tile.
  void fill(Tile tile, int token, const char* row, Dtype dtype) const;

  // sums[i].at[t][r] = token t of the tile . row r of the panel, for product i of the step.
  void multiply(const Step& step, PanelSums (&sums)[kStrands]) const {
    multiply_(weight_, step, sums);
    if (weight_.factors == nullptr) return;
    for (int i = 0; i < step.count; ++i) {
      const float factor = weight_.factors[step.at[i].matrix];
      for (int t = 0; t < step.at[i].tile.num_tokens; ++t) {
        for (float& sum : sums[i].at[t]) sum *= factor;
      }
    }
  }

 private:
  Packed weight_;
  bool quantized_ = false;
  void (*multiply_)(const Packed&, const Step&, PanelSums*) = nullptr;
};

}  // namespace cpu
