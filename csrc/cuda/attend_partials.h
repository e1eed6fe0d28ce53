// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The results of split-KV attention, which `attend` writes and `merge` reads.
//
// Each split of a token has one record:
//   float4 accumulators[num_heads][kLatent / 32][8]   entry g has columns g + 8i of its chunk
//   float2 statistics[num_heads]                      max logit in log2 units, softmax denominator
//
// The max logit of a split without rows is kEmptyLogSum.
#pragma once

#include "cuda/paged.h"
#include "cuda/sequence_splits.h"

namespace gpu {

enum SplitMode : int {
  // Token t has records [t * num_splits, (t + 1) * num_splits), and uses at most one per tile.
  kUniformSplits,
  // `SequenceSplitter` divides num_splits among the tokens. For dense attention.
  kProportionalSplits,
  // For DCP: records are [num_splits, num_tokens], and all are written. Each rank has a run of
  // splits. Before the all-to-all, run r has rank r's heads over this rank's rows; after it, this
  // rank's heads over rank r's rows.
  kDcpSplits,
};

struct AttentionPartials {
  float* records;
  uint32_t record_size;  // in floats, a multiple of 32
  int num_tokens, num_heads, num_splits;
  int max_rows;  // per token: top_k, or INT_MAX for dense attention
  SplitMode mode;

  GGUF_INLINE int count_uniform_splits(int seq_len) const {
    return min(num_splits, cdiv(min(seq_len, max_rows), kStageRows));
  }
  GGUF_INLINE float* get_record(uint32_t index) const { return records + index * record_size; }
  // Offsets within a record, in floats.
  GGUF_INLINE int get_accumulator_offset(int head, int chunk) const {
    return head * kLatent + chunk * kChunk;
  }
  GGUF_INLINE int get_statistics_offset(int head) const { return num_heads * kLatent + 2 * head; }
};

}  // namespace gpu
