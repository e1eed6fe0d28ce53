// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A warp's ring of weight tiles in shared memory. The warp is both producer and consumer, so warps
// never wait for each other.
#pragma once

#include "cuda/threads.h"

namespace gpu {

constexpr int kMaxGemmWarps = 16, kMaxStages = 8;

// The start of a GEMM kernel's dynamic shared memory. The warps' rings follow it.
struct alignas(128) StreamBarriers {
  CopyBarrier at[kMaxGemmWarps][kMaxStages];

  GGUF_INLINE uint8_t* get_ring(int warp_index, int ring_bytes) {
    return reinterpret_cast<uint8_t*>(this + 1) + warp_index * ring_bytes;
  }
};

// `Step` is a type of gemm_step.h. Each stage holds one step of one panel.
template <class Step>
class WeightStream {
 public:
  // The whole warp constructs it.
  GGUF_INLINE WeightStream(StreamBarriers& shared, int warp_index, int ring_bytes)
      : barriers_(shared.at[warp_index]),
        ring_(shared.get_ring(warp_index, ring_bytes)),
        num_stages_(min(ring_bytes / Step::kStageBytes, kMaxStages)) {
    if (lane() < num_stages_) init_barrier(barriers_ + lane());
    __syncwarp();
  }

  GGUF_INLINE int get_stage_count() const { return num_stages_; }

  // Calls `start_copy(barrier, destination)` for a free stage.
  template <class StartCopy>
  GGUF_INLINE void fill(int stage, StartCopy start_copy) const {
    start_copy(barriers_ + stage, ring_ + stage * Step::kStageBytes);
  }

  // Returns the oldest stage, once its copy has completed.
  GGUF_INLINE const uint8_t* acquire() const {
    wait_for_bulk_copy(barriers_ + stage_, parity_);
    return ring_ + stage_ * Step::kStageBytes;
  }

  // Frees the oldest stage, and returns its index.
  GGUF_INLINE int release(bool will_refill) {
    if (will_refill) fence_async_proxy();
    __syncwarp();
    const int stage = stage_;
    if (++stage_ == num_stages_) stage_ = 0, parity_ ^= 1;
    return stage;
  }

 private:
  CopyBarrier* barriers_;
  uint8_t* ring_;
  int num_stages_, stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace gpu
