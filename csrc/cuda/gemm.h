// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The dense decode GEMM: one input times up to four weights. A kernel is compiled for one format,
// and also takes unpacked weights. gemm_mainloop.h describes a thread block's work.
#pragma once

#include "cuda/gated_activation.h"
#include "cuda/gemm_mainloop.h"
#include "cuda/store.h"

namespace gpu {

constexpr int kMaxGemmParts = 4;

struct GemmParams {
  GemmInput input;
  // Lets the next kernel start before this one's wait. That kernel must then read nothing that this
  // one's predecessor writes, until its own wait.
  int launches_dependents_early;
  // The first thread blocks run side jobs on the preceding kernel's results: cache stores, or else
  // the activation.
  int num_store_blocks;
  int num_seq_lens;
  const int* seq_lens;  // [num_seq_lens], for `min_seq_len`
  GemmPart parts[kMaxGemmParts];
  GatedActivation activation;
  LatentStore latent_store;
  KeyStore key_store;
  PrefetchRanges prefetch;
};

template <class Format, int Tiles>
GGUF_INLINE void run_gemm(const GemmParams& p) {
  __shared__ GemmSharedMemory shared;
  if (p.launches_dependents_early) launch_dependents();
  int block_index = blockIdx.x;
  if (block_index < p.num_store_blocks) {
    const int job = block_index * (blockDim.x / 32) + warp();
    return job % 2 ? p.key_store.store(job / 2) : p.latent_store.store(job / 2);
  }
  block_index -= p.num_store_blocks;
  if (block_index < p.activation.num_blocks) {
    prefetch_params(p.activation);
    wait_for_earlier_kernels();
    return p.activation.run(block_index);
  }
  block_index -= p.activation.num_blocks;

  int part_index = 0;
  while (block_index >= p.parts[part_index].num_blocks) {
    block_index -= p.parts[part_index++].num_blocks;
  }
  const GemmPart& part = p.parts[part_index];
  const GemmBlock<Tiles> block(p.input, part, block_index);
  if (part.min_seq_len >= 0) {
    const int token = block.first_token + lane();
    const bool has_seq_len = lane() < block.num_tokens && token < p.num_seq_lens;
    const int seq_len = has_seq_len ? __ldcg(p.seq_lens + token) : 0;
    // The grid's first block always waits, in case all others are skipped.
    if (__reduce_max_sync(kFullWarpMask, seq_len) <= part.min_seq_len) {
      if (blockIdx.x == 0) wait_for_earlier_kernels();
      return;
    }
  }
  const uint16_t norm_weight = block.load_norm_weight();
  StreamBarriers& barriers = dynamic_shared<StreamBarriers>();
  const Sums<Tiles> sums = part.weight.format == kUnpacked
                               ? block.template run_mainloop<UnpackedStep>(barriers)
                               : block.template run_mainloop<StepOf<Format>>(barriers);
  block.run_epilogue(sums, norm_weight, barriers, shared);
  p.prefetch.issue();
}

}  // namespace gpu
