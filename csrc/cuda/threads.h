// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// How threads work together: in a warp, in a thread block, and across thread blocks.
#pragma once

#include "cuda/ptx.h"

namespace gpu {

constexpr uint32_t kFullWarpMask = 0xffffffffu;

GGUF_INLINE int lane() { return threadIdx.x % 32; }
GGUF_INLINE int warp() { return threadIdx.x / 32; }
// The MMA's groupID and threadID_in_group: g and t in ptx.h.
GGUF_INLINE int mma_group() { return threadIdx.x % 32 / 4; }
GGUF_INLINE int thread_in_group() { return threadIdx.x % 4; }

// For a value that all lanes have alike. Told so, the compiler keeps no record of where lanes that
// branch on it must meet again. Those records would spill in the choice among the formats.
GGUF_INLINE int make_uniform(int value) { return __shfl_sync(kFullWarpMask, value, 0); }

// For a warp's lanes together. What follows from it is not computed ahead of a loop, where it would
// take registers from the loop's sums.
GGUF_INLINE uint32_t lane_anew() { return __shfl_sync(kFullWarpMask, lane(), lane()) & 31; }

GGUF_INLINE int cdiv(int count, int size) { return (count + size - 1) / size; }

// The sum over each run of `Lanes` neighbouring lanes, in all of them.
template <int Lanes = 32>
GGUF_INLINE float warp_reduce_sum(float value) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) value += __shfl_xor_sync(kFullWarpMask, value, step);
  return value;
}

GGUF_INLINE float warp_reduce_max(float value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullWarpMask, value, step));
  }
  return value;
}

struct Prefix {
  int before, total;
};

// The sum of `count` over the block's earlier threads, and over all. Every thread calls this.
template <int Warps>
GGUF_INLINE Prefix prefix_in_block(int count) {
  __shared__ int totals[Warps];
  int through = count;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kFullWarpMask, through, step);
    if (lane() >= step) through += below;
  }
  __syncthreads();  // the last call's totals have been read
  if (lane() == 31) totals[warp()] = through;
  __syncthreads();
  const int total = lane() < Warps ? totals[lane()] : 0;
  return {through - count + __reduce_add_sync(kFullWarpMask, lane() < warp() ? total : 0),
          __reduce_add_sync(kFullWarpMask, total)};
}

// Whether this is the last of `blocks` thread blocks to get here. That one may then read what the
// others wrote before, with __ldcg. None waits for another, so they need not be resident
// together. An earlier kernel has set the counter to zero. Every thread calls this, once.
GGUF_INLINE bool is_last_block(int* counter, int blocks) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) is_last = count_arrival(counter) == blocks - 1;
  __syncthreads();
  return is_last;
}

// Loads a kernel's parameters into the constant cache, so that none misses after the PDL wait.
template <class Params>
GGUF_INLINE void prefetch_params(const Params& params) {
  constexpr int kLineBytes = 64;
  __shared__ volatile uint8_t sink;
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&params);
  uint8_t checksum = bytes[sizeof(Params) - 1];
#pragma unroll
  for (int offset = 0; offset < int(sizeof(Params)); offset += kLineBytes)
    checksum ^= bytes[offset];
  if (threadIdx.x == 0) sink = checksum;
}

// In units of 16 bytes. The hardware takes 16 bits of such a size.
constexpr int kMaxPrefetchUnits = 0xffff;

// Prefetches part `part` of `parts` equal ones of a range, which starts on a 16-byte boundary.
GGUF_INLINE void prefetch_part(const uint8_t* data, int bytes, int part, int parts) {
  const int whole = bytes / 16, each = cdiv(whole, parts), first = min(part * each, whole);
  prefetch(data + 16 * first, 16 * min(min(each, whole - first), kMaxPrefetchUnits));
}

// Weights that later kernels read. A kernel prefetches them into L2 as it ends, so that memory
// stays busy during the all-reduce.
struct PrefetchRanges {
  static constexpr int kRanges = 8;
  const uint8_t* data[kRanges];
  int bytes[kRanges];  // the first zero ends them

  // Whole warps call this. The first of each thread block prefetches that block's part.
  GGUF_INLINE void issue() const {
#pragma unroll 1
    for (int i = 0; i < kRanges && bytes[i] && threadIdx.x < 32; ++i) {
      prefetch_part(data[i], bytes[i], blockIdx.x, gridDim.x);
    }
  }
};

}  // namespace gpu
