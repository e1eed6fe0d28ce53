// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Distributes a grid over the contexts of a batch, in proportion to their lengths. It runs on the
// device, so one CUDA graph serves all lengths.
//
// A token gets as many splits as its share of `target_splits`, rounded down, and at least one. So
// there are fewer than `target_splits + num_tokens` in total. Tokens of one request get aligned
// splits, which read the same cache rows at about the same time and share them through L2.
#pragma once

#include "cuda/threads.h"

namespace gpu {

// The sum of `value` over this lane and all lower ones.
GGUF_INLINE int compute_inclusive_sum(int value) {
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const int lower = __shfl_up_sync(kFullWarpMask, value, offset);
    if (lane() >= offset) value += lower;
  }
  return value;
}

// A token's splits are [first, first + count) among those of the batch.
struct SplitRange {
  int first, count;
};

// Split `index` of a token's `count`. A surplus thread block has a count of 0.
struct Split {
  int token, seq_len, index, count;

  // The split takes tiles [get_boundary(0, n), get_boundary(1, n)) of the token's n.
  GGUF_INLINE int get_boundary(int side, uint32_t num_tiles) const {
    return num_tiles * (index + side) / count;
  }
};

// Each warp computes this on its own, without barriers. All lanes call every method.
template <int TileSize>
class SequenceSplitter {
 public:
  // Tokens with a length of at most `skipped_len` get no split.
  GGUF_INLINE SequenceSplitter(const int* seq_lens, int num_tokens, int skipped_len,
                               int target_splits)
      : seq_lens_(seq_lens), num_tokens_(num_tokens), skipped_len_(skipped_len) {
    first_seq_len_ = load_seq_len(lane());
    int num_tiles = count_tiles(first_seq_len_);
#pragma unroll 4
    for (int first = 32; first < num_tokens; first += 32) {
      num_tiles += count_tiles(load_seq_len(first + lane()));
    }
    total_tiles_ = __reduce_add_sync(kFullWarpMask, num_tiles);
    // The 0.5 keeps a rounding error from lowering a share that is an exact integer.
    splits_per_tile_ = fminf(__fdividef(target_splits + 0.5f, max(total_tiles_, 1)), 1);
  }

  GGUF_INLINE Split find_split(int global_index) const {
#pragma unroll 1
    for (int first = 0; first < num_tokens_ && total_tiles_; first += 32) {
      const int seq_len = first ? load_seq_len(first + lane()) : first_seq_len_;
      const int count = count_splits(seq_len), end = compute_inclusive_sum(count);
      if (const uint32_t matches = __ballot_sync(kFullWarpMask, global_index < end)) {
        const int source = __ffs(matches) - 1;
        return {first + source, __shfl_sync(kFullWarpMask, seq_len, source),
                global_index - __shfl_sync(kFullWarpMask, end - count, source),
                __shfl_sync(kFullWarpMask, count, source)};
      }
      global_index -= __shfl_sync(kFullWarpMask, end, 31);
    }
    return {};
  }

  GGUF_INLINE SplitRange get_range(int token) const {
    int first = 0, count = 0;
#pragma unroll 2
    for (int base = 0; base <= token; base += 32) {
      const int other = base + lane();
      const int num_splits = count_splits(base ? load_seq_len(other) : first_seq_len_);
      first += other < token ? num_splits : 0;
      count += other == token ? num_splits : 0;
    }
    return {__reduce_add_sync(kFullWarpMask, first), __reduce_add_sync(kFullWarpMask, count)};
  }

 private:
  GGUF_INLINE int load_seq_len(int token) const {
    return token < num_tokens_ ? __ldcg(seq_lens_ + token) : 0;
  }
  GGUF_INLINE int count_tiles(int seq_len) const {
    return seq_len > skipped_len_ ? cdiv(seq_len, TileSize) : 0;
  }
  GGUF_INLINE int count_splits(int seq_len) const {
    const int num_tiles = count_tiles(seq_len);
    return num_tiles ? max(1, int(num_tiles * splits_per_tile_)) : 0;
  }

  const int* seq_lens_;
  int num_tokens_, skipped_len_, first_seq_len_, total_tiles_;
  float splits_per_tile_;
};

}  // namespace gpu
