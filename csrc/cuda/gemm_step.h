// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// One step of a decode GEMM: some columns of one panel, in shared memory, times `Tiles` tiles of 8
// tokens, in global memory. Each step type has:
//
//     kChunks, kStageBytes   the step's width, and its size in shared memory
//     Inputs<Tiles>          where a thread finds its tokens
//     start_copy             starts to load a step
//     accumulate             adds its product. It calls `acquire()` for the weights only after it
//                            has issued the loads of the tokens, so that the latencies overlap
#pragma once

#include <type_traits>

#include "cuda/activations.h"
#include "cuda/rows.h"

namespace gpu {

// The rows of the activations that a thread reads for its first tile: that of MMA column g, and
// those of columns 2t and 2t + 1. Each further tile is 8 rows on.
struct TokenRows {
  uint32_t operand, result[2];
};

// One panel of a weight in global memory.
struct PanelView {
  const uint8_t* data;
  int num_bytes;
  int num_rows;  // without the padding. Only unpacked weights need it
};

// A step of a packed panel is contiguous. The last one may be short.
template <class Format, int Chunks = kStepChunks>
struct PackedStep {
  static constexpr int kChunks = Chunks;
  static constexpr int kStageBytes =
      kChunks * kChunk / Format::kValues * PanelBlock<Format>::kBytes;

  GGUF_INLINE static void start_copy(const PanelView& panel, int step, CopyBarrier* barrier,
                                     uint8_t* stage) {
    const int offset = step * kStageBytes;
    const bool is_whole = Format::kValues == kChunks * kChunk;
    start_bulk_copy(barrier, stage, panel.data + offset,
                    is_whole ? kStageBytes : min(kStageBytes, panel.num_bytes - offset));
  }

  GGUF_INLINE static void prefetch_steps(const PanelView& panel, int begin, int end) {
    prefetch(panel.data + begin * kStageBytes,
             min(end * kStageBytes, panel.num_bytes) - begin * kStageBytes);
  }
};

template <class Format>
struct QuantizedStep;
template <class Format, int Chunks>
struct PackedFloatStep;

// A step of floats is 4 KB in every format.
template <class Format>
using StepOf =
    std::conditional_t<gguf::kIsQuantized<Format>, QuantizedStep<Format>,
                       PackedFloatStep<Format, kStepChunks * kChunk / gguf::kBlockBytes<Format>>>;

}  // namespace gpu
