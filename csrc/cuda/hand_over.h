// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The GPU's side of the hand-over to the host's threads, which mailbox.h explains.
#pragma once

#include <cassert>

#include "cuda/numbers.h"
#include "cuda/ptx.h"
#include "mailbox.h"

namespace gpu {

constexpr int kHandOverThreads = 512;

struct HandOver {
  Mailbox mailbox;
  uint64_t weights[kMaxTeams];  // each team's request. 0 if it has no share of this layer
  Array x;                      // [tokens, hidden]
  const int* ids;               // [tokens, top_k]
  const float* scales;          // [tokens, top_k]
  Array out;                    // [tokens, hidden]
  int64_t patience;             // in nanoseconds
  int teams;
  int adds;  // whether the sums are added to what `out` holds
};

// One thread block.
extern "C" __global__ void __launch_bounds__(kHandOverThreads, 1)
    ask(const __grid_constant__ HandOver p) {
  wait_for_earlier_kernels();
  const int tokens = p.x.outer, hidden = p.x.width;
  for (int token = 0; token < tokens; ++token) {
    // All of a round's loads are under way before its first store waits for one.
    constexpr int kRound = 16;
    for (int first = threadIdx.x; first < hidden; first += kRound * blockDim.x) {
      float values[kRound];
#pragma unroll
      for (int i = 0, column = first; i < kRound; ++i, column += blockDim.x) {
        values[i] = column < hidden ? read(p.x, token, column) : 0;
      }
#pragma unroll
      for (int i = 0, column = first; i < kRound; ++i, column += blockDim.x) {
        if (column < hidden) write(p.mailbox.x, token, column, values[i]);
      }
    }
  }
  for (int route = threadIdx.x; route < tokens * p.mailbox.top_k; route += blockDim.x) {
    p.mailbox.ids[route] = p.ids[route];
    p.mailbox.scales[route] = p.scales[route];
  }
  __syncthreads();
  for (int team = threadIdx.x; team < p.teams; team += blockDim.x) {
    if (!p.weights[team]) continue;
    p.mailbox.requests[team].tokens = tokens;
    release_to_host(&p.mailbox.requests[team].state, p.weights[team]);
  }
}

// A failed assertion ends this and all later work on the GPU, so no token comes of a missing sum.
GGUF_INLINE void wait_for_team(const HandOver& p, int team) {
  const int64_t end = nanoseconds() + p.patience;
  uint64_t state;
  while ((state = acquire_from_host(&p.mailbox.requests[team].state)) > kFailed) {
    if (nanoseconds() > end) break;
    __nanosleep(200);
  }
  assert(state == kAnswered && "the host's threads for --cpu-moe failed, or did not answer");
}

// Any number of thread blocks. Each waits for the host by itself.
extern "C" __global__ void __launch_bounds__(kHandOverThreads)
    collect(const __grid_constant__ HandOver p) {
  wait_for_earlier_kernels();
  for (int team = threadIdx.x; team < p.teams; team += blockDim.x) {
    if (p.weights[team]) wait_for_team(p, team);
  }
  __syncthreads();
  const int hidden = p.out.width, values = p.out.outer * hidden;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < values; i += gridDim.x * blockDim.x) {
    float total = p.adds ? read(p.out, i / hidden, i % hidden) : 0;
    for (int team = 0; team < p.teams; ++team) {
      // No cache may answer: the last layer's sums had the same addresses.
      if (p.weights[team]) total += __ldcv(p.mailbox.sums + team * p.mailbox.x.outer * hidden + i);
    }
    write(p.out, i / hidden, i % hidden, total);
  }
}

}  // namespace gpu
