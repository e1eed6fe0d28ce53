// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Paged caches, and the positions of the tokens that read and write them.
#pragma once

#include "cuda/numbers.h"

namespace gpu {

// The sizes of latent attention in every published model of this family.
constexpr int kLatent = 512, kRope = 64;
// A row of an fp8 cache, as vllm/kernels/sparse_mla/fp8_row.py lays it out.
constexpr int kFp8RopeAt = kLatent, kFp8ScaleAt = kFp8RopeAt + 2 * kRope;
constexpr int kFp8RowBytes = kFp8ScaleAt + 16;
// The KV rows of one MMA tile of attention.
constexpr int kStageRows = 16;
// The widest key of the indexer.
constexpr int kIndexWidth = 128;

// A cache is [blocks, block_size, width], and its rows start on 16-byte boundaries.
GGUF_INLINE uint8_t* cache_row(const Array& cache, int64_t block, int row) {
  const int64_t index = block * cache.outer_stride + row * cache.inner_stride;
  return static_cast<uint8_t*>(cache.data) + (cache.dtype == kBytes ? index : 2 * index);
}

GGUF_INLINE uint8_t* cache_slot(const Array& cache, int64_t slot) {
  const uint32_t size = cache.inner;
  return cache_row(cache, uint32_t(slot) / size, uint32_t(slot) % size);
}

// vllm/kernels/sparse_mla/context.py explains the fields.
struct Paged {
  Array cache;
  const int* requests;
  const int* lengths;
  const int* block_table;
  int64_t block_table_stride;
  int tokens;  // that `requests` and `lengths` have. Later ones pad a graph's batch

  GGUF_INLINE int length(int token) const { return token < tokens ? lengths[token] : 0; }
  GGUF_INLINE const int* blocks_of(int token) const {
    return block_table + (token < tokens ? requests[token] : 0) * block_table_stride;
  }
  GGUF_INLINE const uint8_t* row(const int* blocks, uint32_t position) const {
    const uint32_t size = cache.inner;
    return cache_row(cache, blocks[position / size], position % size);
  }
};

// `Paged` for the decode kernels, with fewer instructions per row. Its loads go through L2, which
// is valid before the PDL wait.
struct PagedKvCache {
  const uint8_t* data;
  const int* requests;  // [num_tokens]: the token's row of block_tables
  const int* seq_lens;  // [num_tokens]
  const int* block_tables;
  int num_tokens;  // any later tokens pad a graph's batch
  uint32_t block_table_stride, block_size;
  uint32_t block_stride, row_stride;  // in bytes
  // position / block_size is position * div_multiplier >> div_shift, for a position under 2^31.
  uint32_t div_multiplier, div_shift;

  GGUF_INLINE int load_seq_len(int token) const {
    return token < num_tokens ? __ldcg(seq_lens + token) : 0;
  }
  GGUF_INLINE const int* load_block_table(int token) const {
    const uint32_t request = token < num_tokens ? __ldcg(requests + token) : 0;
    return block_tables + uint64_t{request} * block_table_stride;
  }
  GGUF_INLINE uint32_t get_block_index(uint32_t position) const {
    return uint64_t{position} * div_multiplier >> div_shift;
  }
  GGUF_INLINE uint32_t get_row_in_block(uint32_t position) const {
    return position - get_block_index(position) * block_size;
  }
  GGUF_INLINE const uint8_t* get_row(uint32_t block_id, uint32_t row_in_block) const {
    return data + uint64_t{block_id} * block_stride + row_in_block * row_stride;
  }
};

struct Rope {
  const int64_t* positions;
  Array cos_sin;    // [max_positions, kRope]: the cosines, then the sines
  int interleaved;  // whether column 2i turns with 2i + 1. If not, i does with i + kRope / 2

  // The columns of pair number `pair`.
  GGUF_INLINE int first(int pair) const { return interleaved ? 2 * pair : pair; }
  GGUF_INLINE int second(int pair) const { return interleaved ? 2 * pair + 1 : pair + kRope / 2; }

  struct Turn {
    float cos, sin;
    GGUF_INLINE float2 operator()(float a, float b) const {
      return {a * cos - b * sin, b * cos + a * sin};
    }
  };
  // Reads through L2, which is valid before the PDL wait.
  GGUF_INLINE Turn load_rotation(int64_t position, int pair) const {
    const int64_t index = position * cos_sin.outer_stride + pair;
    if (cos_sin.dtype == kFloat32) {
      const float* source = static_cast<const float*>(cos_sin.data) + index;
      return {__ldcg(source), __ldcg(source + kRope / 2)};
    }
    const uint16_t* source = static_cast<const uint16_t*>(cos_sin.data) + index;
    const uint16_t cos = __ldcg(source), sin = __ldcg(source + kRope / 2);
    return {from_half(cos, cos_sin.dtype == kFloat16), from_half(sin, cos_sin.dtype == kFloat16)};
  }
};

}  // namespace gpu
