// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The exact top-k of a token's logits, across thread blocks. The indices ascend, the lowest index
// wins a tie, and -1 pads a short context.
//
// 1. The histogram of `score` gives the cut bin, which holds the k-th largest logit. Each thread
//    block writes a bitmap of its logits above that bin, and appends those in it to a list.
// 2. The last block to arrive radix-selects among these candidates, adds the selected ones to the
//    bitmap, and converts the bitmap to indices. The order of the list does not affect the result.
#pragma once

#include "cuda/score.h"
#include "cuda/sequence_splits.h"

namespace gpu {

constexpr int kTopkWarps = 16, kTopkThreads = 32 * kTopkWarps;
// A thread takes 8 logits of a tile, which are one byte of the bitmap, and 8 bins of a histogram.
constexpr int kTopkTileSize = 8 * kTopkThreads;
static_assert(kRadixBins == 8 * kTopkThreads);
// The bitmap is converted in windows of kWindowWords words per thread.
constexpr int kWindowWords = 4, kWindowSize = 32 * kWindowWords * kTopkThreads;
// Candidates per thread that stay in registers. Each pass reloads any others.
constexpr int kCachedCandidates = 4;
constexpr int kPositionBits = 28;

struct TopkParams {
  const int* seq_lens;     // [num_tokens]
  const uint32_t* logits;  // [num_tokens, logits_stride]: sorting keys
  const int* histograms;   // [num_tokens, kRadixBins], 16-byte aligned
  uint32_t* bitmaps;       // [num_tokens, logits_stride / 32]
  uint64_t* candidates;    // [num_tokens, max_candidates]
  int* counters;           // [num_tokens, 2], zero-initialized: candidates, arrived blocks
  int* topk_indices;       // [num_tokens, output_stride]
  float* topk_logits;      // the same shape, or null
  int logits_stride;       // a multiple of 32
  int max_candidates;      // if the cut bin holds more, all logits count as candidates
  int output_stride, top_k;
  int num_tokens, blocks_per_token;
};

// The bin of the k-th largest value. The top k include `num_selected` of its `count` values.
struct RadixCut {
  int bin, count, num_selected;
};

struct TopkSharedMemory {
  union alignas(16) {
    int histogram[kRadixBins];
    int staged_indices[kRadixBins];
  };
  int window[kWindowWords][kTopkThreads];  // bitmap of the selected candidates
  int warp_totals[kWindowWords / 2][kTopkWarps];
  RadixCut cut;
};

// Orders by logit, then by descending position. All of a token's candidates are distinct and > 0.
GGUF_INLINE uint64_t pack_candidate(uint32_t logit, int position) {
  return uint64_t{logit} << kPositionBits | ((1 << kPositionBits) - 1 - position);
}

GGUF_INLINE int get_candidate_position(uint64_t candidate) {
  return ~uint32_t(candidate) & ((1 << kPositionBits) - 1);
}

struct EightWords {
  uint4 low, high;

  GGUF_INLINE static EightWords load_global(const void* source) {
    return {__ldcg(static_cast<const uint4*>(source)),
            __ldcg(static_cast<const uint4*>(source) + 1)};
  }
  // Selects among registers, so a run-time index needs no local memory.
  GGUF_INLINE uint32_t operator[](int i) const {
    const auto select = [i](uint4 four) {
      const uint32_t even = i & 2 ? four.z : four.x, odd = i & 2 ? four.w : four.y;
      return i & 1 ? odd : even;
    };
    const uint32_t from_low = select(low), from_high = select(high);
    return i & 4 ? from_high : from_low;
  }
};

// The first of a thread's 8 bins. Thread 0 has the highest ones.
GGUF_INLINE int get_first_bin() { return kRadixBins - 8 - 8 * threadIdx.x; }

// The histogram counts at least k values. Every thread calls this with the counts of its bins.
GGUF_INLINE RadixCut find_radix_cut(const EightWords& counts, int k, TopkSharedMemory& shared) {
  int thread_total = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) thread_total += counts[i];
  const int warp_total = __reduce_add_sync(kFullWarpMask, thread_total);
  if (lane() == 0) shared.warp_totals[0][warp()] = warp_total;
  __syncthreads();
  k -= __reduce_add_sync(kFullWarpMask, lane() < warp() ? shared.warp_totals[0][lane()] : 0);
  if (0 < k && k <= warp_total) {
    k -= compute_inclusive_sum(thread_total) - thread_total;
    const bool has_cut = 0 < k && k <= thread_total;
    RadixCut cut = {};
#pragma unroll
    for (int i = 7; i >= 0; k -= counts[i--]) {
      if (k > 0) cut = {i, int(counts[i]), k};
    }
    if (has_cut) shared.cut = {get_first_bin() + cut.bin, cut.count, cut.num_selected};
  }
  __syncthreads();
  return shared.cut;
}

// One token's rows of the arrays in TopkParams.
struct TopkRow {
  const uint32_t* logits;
  uint32_t* bitmap;
  uint64_t* candidates;
  int* counters;
  int seq_len;
};

// Step 1 for the 8 logits from position `first` on. The whole warp calls this.
GGUF_INLINE void partition_logits(const TopkRow& row, const EightWords& logits, int first,
                                  uint32_t cut_bin, bool appends_candidates) {
  uint32_t above_mask = 0, candidate_mask = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t bin = logits[i] >> (32 - kRadixBits);
    if (bin > cut_bin) above_mask |= 1 << i;
    if (bin == cut_bin) candidate_mask |= 1 << i;
  }
  const uint32_t valid_mask = (1 << max(0, min(row.seq_len - first, 8))) - 1;
  if ((first & ~31) < row.seq_len) {
    reinterpret_cast<uint8_t*>(row.bitmap)[first / 8] = above_mask & valid_mask;
  }
  candidate_mask &= valid_mask;
  const int count = __builtin_popcount(candidate_mask),
            warp_count = __reduce_add_sync(kFullWarpMask, count);
  if (!appends_candidates || !warp_count) return;
  const int warp_offset = lane() == 0 ? atomicAdd(row.counters, warp_count) : 0;
  int offset = compute_inclusive_sum(count) - count;
  offset += __shfl_sync(kFullWarpMask, warp_offset, 0);
#pragma unroll 1
  for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
    const int i = __ffs(candidate_mask) - 1;
    row.candidates[offset++] = pack_candidate(logits[i], first + i);
  }
}

// The list of candidates, or all logits if that list would have overflowed.
struct CandidateList {
  const TopkRow& row;
  bool has_overflowed;
  int size;
  uint64_t cached[kCachedCandidates] = {};

  GGUF_INLINE void load_cached() {
#pragma unroll
    for (int i = 0; i < kCachedCandidates; ++i) {
      const int index = i * kTopkThreads + threadIdx.x;
      if (!has_overflowed && index < size) cached[i] = __ldcg(row.candidates + index);
    }
  }

  // Visits at least the candidates at positions [begin, end). It may also visit zeros.
  template <class Visitor>
  GGUF_INLINE void visit_range(int begin, int end, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kCachedCandidates; ++i) {
      if (i * kTopkThreads < size) visit(cached[i]);
    }
    if (!has_overflowed) begin = kCachedCandidates * kTopkThreads, end = size;
#pragma unroll 1
    for (int i = begin + threadIdx.x; i < end; i += kTopkThreads) {
      visit(has_overflowed ? pack_candidate(__ldcg(row.logits + i), i)
                           : __ldcg(row.candidates + i));
    }
  }
};

// Returns a threshold > 0 that exactly the selected candidates reach.
GGUF_INLINE uint64_t find_threshold(const CandidateList& list, RadixCut cut,
                                    TopkSharedMemory& shared) {
  uint64_t prefix = cut.bin;
  int shift = 32 + kPositionBits - kRadixBits;
#pragma unroll 1
  while (cut.num_selected < cut.count) {
    shift -= kRadixBits;
    prefix <<= kRadixBits;
    list.visit_range(0, list.row.seq_len, [&](uint64_t candidate) {
      const uint64_t digit = (candidate >> shift) - prefix;
      if (candidate && digit < kRadixBins) atomicAdd(shared.histogram + digit, 1);
    });
    __syncthreads();
    EightWords& bins = *reinterpret_cast<EightWords*>(shared.histogram + get_first_bin());
    const EightWords counts = bins;
    bins = {};
    cut = find_radix_cut(counts, cut.num_selected, shared);
    prefix += cut.bin;
  }
  return prefix ? prefix << shift : 1;
}

// Swizzled, since the lanes of a dense bitmap write 32 indices apart.
GGUF_INLINE int& get_staged_index(int rank, TopkSharedMemory& shared) {
  return shared.staged_indices[rank ^ (rank >> 5 & 31)];
}

// Step 2.
GGUF_INLINE void write_topk(const TopkParams& p, const TopkRow& row, const RadixCut& cut,
                            int output_offset, TopkSharedMemory& shared) {
  const bool has_overflowed = cut.count > p.max_candidates;
  CandidateList list = {row, has_overflowed, has_overflowed ? 0 : cut.count};
  list.load_cached();
  uint32_t next_words[kWindowWords];
  const auto load_window = [&](int begin) {
#pragma unroll
    for (int i = 0; i < kWindowWords; ++i) {
      const int word = begin / 32 + i * kTopkThreads + threadIdx.x;
      next_words[i] = 32 * word < row.seq_len ? __ldcg(row.bitmap + word) : 0;
    }
  };
  load_window(0);
  const uint64_t threshold = find_threshold(list, cut, shared);

  // Indices pass through shared memory, so that the stores coalesce, unless there are too many.
  const bool is_staged = p.top_k <= kRadixBins;
  int* topk_indices = p.topk_indices + output_offset;
  int num_written = 0;
#pragma unroll 1
  for (int begin = 0; begin < row.seq_len; begin += kWindowSize) {
    list.visit_range(begin, min(begin + kWindowSize, row.seq_len), [&](uint64_t candidate) {
      const uint32_t bit = get_candidate_position(candidate) - begin;
      if (candidate >= threshold && bit < kWindowSize) {
        atomicAdd(reinterpret_cast<int*>(shared.window) + bit / 32, int(1u << bit % 32));
      }
    });
    __syncthreads();
    uint32_t words[kWindowWords];
#pragma unroll
    for (int i = 0; i < kWindowWords; ++i) {
      words[i] = next_words[i] | shared.window[i][threadIdx.x];
      shared.window[i][threadIdx.x] = 0;
    }
    load_window(begin + kWindowSize);
    // Each prefix sum covers two rows of the window, in 16 bits each.
    int offsets[kWindowWords / 2];
#pragma unroll
    for (int i = 0; i < kWindowWords / 2; ++i) {
      const int counts = __builtin_popcount(words[2 * i]) | __builtin_popcount(words[2 * i + 1])
                                                                << 16;
      const int sums = compute_inclusive_sum(counts);
      if (lane() == 31) shared.warp_totals[i][warp()] = sums;
      offsets[i] = sums - counts;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kWindowWords && begin + 32 * i * kTopkThreads < row.seq_len; ++i) {
      const int field = i % 2 * 16;
      const int total =
          lane() < kTopkWarps ? shared.warp_totals[i / 2][lane()] >> field & 0xffff : 0;
      int rank = num_written + ((i < 2 ? offsets[0] : offsets[1]) >> field & 0xffff) +
                 __reduce_add_sync(kFullWarpMask, lane() < warp() ? total : 0);
      num_written += __reduce_add_sync(kFullWarpMask, total);
      const int first = begin + 32 * (i * kTopkThreads + threadIdx.x);
      uint32_t word = words[0];
      words[0] = words[1], words[1] = words[2], words[2] = words[3];
      if (!is_staged) {
        for (; word; word &= word - 1) topk_indices[rank++] = first + __ffs(word) - 1;
      }
      while (word) {
#pragma unroll
        for (int j = 0; j < 4; ++j, word &= word - 1) {
          if (word) get_staged_index(rank + j, shared) = first + __ffs(word) - 1;
        }
        rank += 4;
      }
    }
  }
  __syncthreads();
  if (is_staged) {
#pragma unroll 4
    for (int i = threadIdx.x; i < p.top_k; i += kTopkThreads) {
      topk_indices[i] = get_staged_index(i, shared);
    }
  }
  if (!p.topk_logits) return;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.top_k; i += kTopkThreads) {
    const int index = is_staged ? get_staged_index(i, shared) : topk_indices[i];
    p.topk_logits[output_offset + i] = from_sorting_key(__ldcg(row.logits + index));
  }
}

// For a context of at most top_k positions.
GGUF_INLINE void write_all_indices(const TopkParams& p, const TopkRow& row, int output_offset) {
#pragma unroll 1
  for (int i = threadIdx.x; i < p.top_k; i += kTopkThreads) {
    p.topk_indices[output_offset + i] = i < row.seq_len ? i : -1;
    if (!p.topk_logits) continue;
    const bool has_logit = i < min(row.seq_len, p.logits_stride);
    p.topk_logits[output_offset + i] = has_logit ? from_sorting_key(__ldcg(row.logits + i)) : 0;
  }
}

// For num_tokens * blocks_per_token thread blocks of kTopkThreads. Block 0 always waits for
// earlier kernels, and blocks without work do not.
GGUF_INLINE void select_topk(const TopkParams& p, uint32_t block_index, TopkSharedMemory& shared) {
  const int token = block_index / p.blocks_per_token, split = block_index % p.blocks_per_token;
  const int64_t row_offset = int64_t{token} * p.logits_stride;
  const TopkRow row = {p.logits + row_offset, p.bitmaps + row_offset / 32,
                       p.candidates + int64_t{token} * p.max_candidates, p.counters + 2 * token,
                       __ldcg(p.seq_lens + token)};
  if (row.seq_len <= p.top_k) {
    if (split) return;
    wait_for_earlier_kernels();
    return write_all_indices(p, row, token * p.output_stride);
  }
  const int num_splits = min(p.blocks_per_token, cdiv(row.seq_len, kTopkTileSize));
  if (split >= num_splits) return;
  *reinterpret_cast<EightWords*>(shared.histogram + get_first_bin()) = {};
#pragma unroll
  for (int i = 0; i < kWindowWords; ++i) shared.window[i][threadIdx.x] = 0;
  const auto load_logits = [&](int first) {
    return first < row.seq_len ? EightWords::load_global(row.logits + first) : EightWords{};
  };
  int first = split * kTopkTileSize + 8 * threadIdx.x;
  wait_for_earlier_kernels();

  const auto counts = EightWords::load_global(p.histograms + token * kRadixBins + get_first_bin());
  EightWords logits = load_logits(first);
  const RadixCut cut = find_radix_cut(counts, p.top_k, shared);
#pragma unroll 1
  for (; first - 8 * lane() < row.seq_len; first += num_splits * kTopkTileSize) {
    const EightWords next_logits = load_logits(first + num_splits * kTopkTileSize);
    partition_logits(row, logits, first, cut.bin, cut.count <= p.max_candidates);
    logits = next_logits;
  }
  if (num_splits == 1) {
    __syncthreads();
  } else if (!is_last_block(row.counters + 1, num_splits)) {
    return;
  }
  write_topk(p, row, cut, token * p.output_stride, shared);
}

}  // namespace gpu
