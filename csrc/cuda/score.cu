// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A thread block takes one split of one token's keys. In each iteration a warp takes 32 keys, which
// go from global memory straight into the B fragments of four MMAs. 16 heads are the MMAs' rows.

#include "cuda/launch.h"
#include "cuda/score.h"
#include "cuda/sequence_splits.h"

namespace gpu {

constexpr int kScoreWarps = 8, kScoreThreads = 32 * kScoreWarps, kMaxIndexHeads = 64;
constexpr int kIndexChunks = kIndexWidth / kChunk;

struct ScoreSharedMemory {
  // A fragments: [16 heads, k-step, lane]. The dot product's order is free, so thread t of a group
  // takes columns 8t to 8t + 7 of each chunk, which are one 16-byte load of a key.
  uint4 queries[kMaxIndexHeads / 16][2 * kIndexChunks][32];
  float head_weights[kMaxIndexHeads];
  int histogram[kRadixBins];
};

// A lane holds columns 2 * lane and 2 * lane + 1 of a query's RoPE part.
struct QueryRotation {
  Rope::Turn low, high;
  bool is_interleaved;

  GGUF_INLINE QueryRotation(const Rope& rope, int64_t position) : is_interleaved(rope.interleaved) {
    low = rope.load_rotation(position, is_interleaved ? lane() : 2 * lane() % 32);
    high = rope.load_rotation(position, is_interleaved ? lane() : 2 * lane() % 32 + 1);
    if (is_interleaved || lane() < 16) low.sin = -low.sin;
    if (!is_interleaved && lane() < 16) high.sin = -high.sin;
  }

  template <bool IsFloat16>
  GGUF_INLINE uint32_t apply_rope(uint32_t pair) const {
    const uint32_t other_half = __shfl_xor_sync(kFullWarpMask, pair, 16);
    const uint32_t partners = is_interleaved ? __byte_perm(pair, 0, 0x1032) : other_half;
    return pack_halves<IsFloat16>(
        from_half(pair, IsFloat16) * low.cos + from_half(partners, IsFloat16) * low.sin,
        from_half(pair >> 16, IsFloat16) * high.cos +
            from_half(partners >> 16, IsFloat16) * high.sin);
  }
};

// Warp w stages heads w, w + 8 and so on. Missing heads and columns are zeros.
struct QueryLoader {
  uint32_t rope_pairs[kMaxIndexHeads / 8], nope_pairs[kMaxIndexHeads / 8], head_weight;

  // `pairs` points at this lane's pair of the warp's first head.
  GGUF_INLINE QueryLoader(const ScoreParams& p, const uint32_t* pairs, const uint16_t* weight) {
    const bool has_nope_pair = kRope + 2 * lane() < p.head_dim;
#pragma unroll
    for (int i = 0; i < kMaxIndexHeads / 8; ++i, pairs += 4 * p.head_dim) {
      const bool has_head = 8 * i + warp() < p.num_heads;
      rope_pairs[i] = has_head ? pairs[0] : 0;
      nope_pairs[i] = has_head && has_nope_pair ? pairs[kRope / 2] : 0;
    }
    head_weight = int(threadIdx.x) < p.num_heads ? *weight : 0;
  }

  template <bool IsFloat16>
  GGUF_INLINE void store(int num_heads, const QueryRotation& rotation,
                         ScoreSharedMemory& shared) const {
    const int k_step = lane() / 16 * 2 + lane() / 2 % 2, owner = 4 * warp() + lane() / 4 % 4;
#pragma unroll
    for (int tile = 0; tile < kMaxIndexHeads / 16; ++tile) {
      if (16 * tile >= num_heads) break;
      reinterpret_cast<uint2*>(&shared.queries[tile][k_step][owner])[lane() % 2] = {
          rotation.apply_rope<IsFloat16>(rope_pairs[2 * tile]),
          rotation.apply_rope<IsFloat16>(rope_pairs[2 * tile + 1])};
      reinterpret_cast<uint2*>(&shared.queries[tile][4 + k_step][owner])[lane() % 2] = {
          nope_pairs[2 * tile], nope_pairs[2 * tile + 1]};
    }
    if (threadIdx.x < kMaxIndexHeads) {
      shared.head_weights[threadIdx.x] = from_half(head_weight, IsFloat16);
    }
  }
};

GGUF_INLINE const uint8_t* shuffle_pointer(const uint8_t* pointer, int source_lane) {
  const uint64_t address = reinterpret_cast<uint64_t>(pointer);
  const uint64_t high = __shfl_sync(kFullWarpMask, uint32_t(address >> 32), source_lane);
  return reinterpret_cast<const uint8_t*>(
      high << 32 | __shfl_sync(kFullWarpMask, uint32_t(address), source_lane));
}

// Follows one key of each iteration through the block table, one iteration ahead of its use.
struct KeyIterator {
  const ScoreParams& p;
  const int* block_table;
  int position, last_position;
  uint32_t block_id = 0, row_in_block = 0;

  GGUF_INLINE void load_block_id() {
    const uint32_t clamped = min(position, last_position);
    block_id = __ldcg(block_table + p.cache.get_block_index(clamped));
    row_in_block = p.cache.get_row_in_block(clamped);
  }

  // Whether the key of any lane is in `new_slot`, of which lane i has entry i. Warp-uniform.
  GGUF_INLINE bool is_any_key_new(uint32_t new_slot) const {
    if (p.num_new_slots > 32) return true;
    const uint32_t slot = block_id * p.cache.block_size + row_in_block;
    bool is_new = false;
#pragma unroll 1
    for (int i = 0; i < p.num_new_slots; ++i)
      is_new |= slot == __shfl_sync(kFullWarpMask, new_slot, i);
    return __ballot_sync(kFullWarpMask, is_new);
  }

  // Returns the key at `position`, and advances that by one iteration.
  GGUF_INLINE const uint8_t* advance(bool prefetch_l2) {
    const uint8_t* key = p.cache.get_row(block_id, row_in_block);
    if (prefetch_l2) {
      // 16 keys at a time, or those up to the end of their cache block.
      const int num_rows = min(16, int(p.cache.block_size - row_in_block));
      const int num_bytes = (num_rows - 1) * p.cache.row_stride + 2 * p.head_dim;
#pragma unroll 1
      for (int source = 0; source < 32; source += 16) {
        prefetch(shuffle_pointer(key, source), __shfl_sync(kFullWarpMask, num_bytes, source));
      }
    }
    position += kScoreThreads;
    load_block_id();
    return key;
  }
};

struct KeyFragments {
  uint4 chunks[4][kIndexChunks] = {};  // [8 keys, chunk]

  // Lane i passes the address of key i.
  GGUF_INLINE void load(const uint8_t* key, int head_dim) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const uint4* source =
          reinterpret_cast<const uint4*>(shuffle_pointer(key, 8 * n + mma_group())) +
          thread_in_group();
#pragma unroll
      for (int c = 0; c < kIndexChunks; ++c) {
        if (c * kChunk < kRope || c * kChunk < head_dim) chunks[n][c] = __ldcg(source + 4 * c);
      }
    }
  }

  // The key whose logit `compute_logit` returns in this lane.
  GGUF_INLINE static int get_key_index() {
    return mma_group() / 2 * 8 + 2 * thread_in_group() + mma_group() % 2;
  }

  template <bool IsFloat16>
  GGUF_INLINE float compute_logit(int num_heads, const ScoreSharedMemory& shared) const {
    float logits[8] = {};
#pragma unroll 1
    for (int tile = 0; 16 * tile < num_heads; ++tile) {
      float dots[4][4] = {};
#pragma unroll
      for (int k_step = 0; k_step < 2 * kIndexChunks; ++k_step) {
        const uint4 query = shared.queries[tile][k_step][lane()];
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const uint4& key = chunks[n][k_step / 2];
          mma_16bit<IsFloat16>(dots[n], {query.x, query.y, query.z, query.w},
                               k_step % 2 ? uint2{key.z, key.w} : uint2{key.x, key.y});
        }
      }
      const float* weights = shared.head_weights + 16 * tile + mma_group();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        logits[i] += weights[0] * fmaxf(dots[i / 2][i % 2], 0);
        logits[i] += weights[8] * fmaxf(dots[i / 2][i % 2 + 2], 0);
      }
    }
    // A reduce-scatter over the 8 groups, which leaves logits[g] in group g.
#pragma unroll
    for (int count = 4; count; count /= 2) {
      const bool is_upper = mma_group() & count;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float sent = is_upper ? logits[i] : logits[i + count];
        const float kept = is_upper ? logits[i + count] : logits[i];
        logits[i] = kept + __shfl_xor_sync(kFullWarpMask, sent, 4 * count);
      }
    }
    return logits[0];
  }
};

template <bool IsFloat16>
GGUF_INLINE void score_split(const ScoreParams& p, const Split& split, ScoreSharedMemory& shared) {
  const int num_tiles = cdiv(split.seq_len, kScoreThreads);
  const int begin = kScoreThreads * split.get_boundary(0, num_tiles);
  const int end = min(kScoreThreads * split.get_boundary(1, num_tiles), split.seq_len);
  const int num_heads = p.num_heads, head_dim = p.head_dim;
  const int64_t rope_position = __ldcg(p.rope.positions + split.token);
  const uint32_t new_slot = lane() < p.num_new_slots ? __ldcg(p.new_slots + lane()) : -1;
  KeyIterator iterator = {p, p.cache.load_block_table(split.token), begin + int(threadIdx.x),
                          end - 1};
  iterator.load_block_id();
  const QueryRotation rotation(p.rope, rope_position);
  const bool has_new_keys = iterator.is_any_key_new(new_slot);
  const uint8_t* key = iterator.advance(has_new_keys);
  KeyFragments keys;
  if (!has_new_keys) keys.load(key, head_dim);
#pragma unroll
  for (int i = 0; i < kRadixBins; i += kScoreThreads) shared.histogram[i + threadIdx.x] = 0;
  uint32_t* logits = p.logits + int64_t{split.token} * p.logits_stride;
  const uint16_t* query = p.queries + (split.token * num_heads + warp()) * head_dim + 2 * lane();
  const uint16_t* head_weight = p.head_weights + split.token * num_heads + threadIdx.x;
  wait_for_earlier_kernels();

  const QueryLoader queries(p, reinterpret_cast<const uint32_t*>(query), head_weight);
  if (has_new_keys) keys.load(key, head_dim);
  queries.store<IsFloat16>(num_heads, rotation, shared);
  __syncthreads();
#pragma unroll 1
  for (int first = begin;; first += kScoreThreads) {
    const bool is_last = first + kScoreThreads >= end;
    if (!is_last) key = iterator.advance(p.prefetch_l2);
    const uint32_t logit = sorting_key(keys.compute_logit<IsFloat16>(num_heads, shared));
    if (const int position = first + 32 * warp() + keys.get_key_index(); position < end) {
      logits[position] = logit;
      atomicAdd(shared.histogram + (logit >> (32 - kRadixBits)), 1);
    }
    if (is_last) break;
    keys.load(key, head_dim);
  }
  __syncthreads();
  int* histogram = p.histograms + split.token * kRadixBins + threadIdx.x;
  int counts[kRadixBins / kScoreThreads];
#pragma unroll
  for (int i = 0; i < kRadixBins / kScoreThreads; ++i) {
    counts[i] = shared.histogram[i * kScoreThreads + threadIdx.x];
  }
#pragma unroll
  for (int i = 0; i < kRadixBins / kScoreThreads; ++i) {
    if (counts[i]) atomicAdd(histogram + i * kScoreThreads, counts[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kScoreThreads, 2)
    score(const __grid_constant__ ScoreParams p) {
  if (p.launches_dependents_early) launch_dependents();
  const SequenceSplitter<kScoreThreads> splitter(p.cache.seq_lens, p.cache.num_tokens,
                                                 p.skipped_len, p.target_splits);
  const Split split = splitter.find_split(blockIdx.x);
  if (!split.count) {
    if (blockIdx.x == 0) wait_for_earlier_kernels();
    return;
  }
  ScoreSharedMemory& shared = dynamic_shared<ScoreSharedMemory>();
  p.is_float16 ? score_split<true>(p, split, shared) : score_split<false>(p, split, shared);
}

REGISTER_DECODE_KERNEL(score, sizeof(ScoreSharedMemory));

}  // namespace gpu
