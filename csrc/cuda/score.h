// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The indexer's logits for decode: for each key, the sum over heads of weight * relu(query . key).
// The kernel also builds a histogram of their leading bits, which is the top-k's first radix pass.
#pragma once

#include "cuda/paged.h"

namespace gpu {

constexpr int kRadixBits = 12, kRadixBins = 1 << kRadixBits;

struct ScoreParams {
  PagedKvCache cache;
  const uint16_t* queries;       // fp16 or bf16, [num_tokens, num_heads, head_dim], before RoPE
  const uint16_t* head_weights;  // the same dtype, [num_tokens, num_heads]
  // [num_new_slots]: the cache slots that the preceding kernel writes, or -1. With at most 32, a
  // warp whose first keys are in none of them loads those keys before the PDL wait.
  const int64_t* new_slots;
  Rope rope;
  uint32_t* logits;  // [num_tokens, logits_stride]: the sorting_key of each
  int* histograms;   // [num_tokens, kRadixBins], zero-initialized
  int logits_stride, num_heads, head_dim, is_float16, num_new_slots;
  int skipped_len;    // a token with at most this seq_len gets no logits
  int target_splits;  // see sequence_splits.h
  int prefetch_l2;    // whether the mainloop prefetches the next iteration's keys
  // Lets the next kernel start before this one's wait. Until its own wait, that kernel reads only
  // weights and sequence lengths.
  int launches_dependents_early;
};

}  // namespace gpu
