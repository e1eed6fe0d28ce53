// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The launch before attention. It has two independent jobs: the indexer's top-k, and the GEMM with
// `attn_k_b`, which absorbs each head's query into the latent space.

#include "cuda/gemm_mainloop.h"
#include "cuda/launch.h"
#include "cuda/top_k.h"

namespace gpu {

struct SelectAbsorbParams {
  GemmInput input;
  GemmPart part;  // for the last `part.num_blocks` thread blocks
  TopkParams topk;
};

// One kernel serves all formats, so that the top-k is compiled once. Only the mainloop differs.
extern "C" __global__ void __launch_bounds__(32 * kMaxGemmWarps, 1)
    select_absorb(const __grid_constant__ SelectAbsorbParams p) {
  __shared__ GemmSharedMemory shared;
  const int num_topk_blocks = gridDim.x - p.part.num_blocks;
  if (int(blockIdx.x) < num_topk_blocks) {
    return select_topk(p.topk, blockIdx.x, dynamic_shared<TopkSharedMemory>());
  }
  const GemmBlock<1> block(p.input, p.part, blockIdx.x - num_topk_blocks);
  StreamBarriers& barriers = dynamic_shared<StreamBarriers>();
  Sums<1> sums;
  gguf::AllFormats::visit(p.part.weight.format, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kBits <= 16) sums = block.run_mainloop<StepOf<Format>>(barriers);
  });
  block.run_epilogue(sums, 0, barriers, shared);
}

REGISTER_DECODE_KERNEL(select_absorb, sizeof(TopkSharedMemory));

}  // namespace gpu
