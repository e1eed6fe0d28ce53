// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// MoE routing: each token's top-k experts, and then the tokens grouped by expert. Spare thread
// blocks run the shared expert's activation.

#include "cuda/gated_activation.h"
#include "cuda/launch.h"
#include "cuda/moe_groups.h"
#include "cuda/moe_topk.h"

namespace gpu {

constexpr int kRouteWarps = 8, kRouteThreads = 32 * kRouteWarps;

struct MoeRouteParams {
  MoeTopk topk;         // without logits, `topk_ids` and `topk_weights` are inputs
  MoeGroups groups;     // without `experts`, nothing is grouped
  int* topk_ids;        // [num_tokens, top_k]: local experts. Any other value adds nothing
  float* topk_weights;  // [num_tokens, top_k]
  int* num_arrivals;    // zero at the start. Only needed with several `num_topk_blocks`
  int num_tokens, num_local_experts;
  int num_topk_blocks;  // a warp takes one token. Without logits, this is 1
  GatedActivation activation;
};

struct MoeRouteSharedMemory {
  MoeTopkSharedMemory topk;
  float scores[kRouteWarps][kMaxExperts];
  int num_routes[kMaxExperts], first_groups[kMaxExperts];  // of each expert
  int num_groups;
};

// `slots` has each route's expert, or -1.
GGUF_INLINE void group_routes(const MoeRouteParams& p, int* slots, MoeRouteSharedMemory& shared) {
  const int num_routes = p.num_tokens * p.topk.top_k;
  // A slot gains the route's index among its expert's routes.
#pragma unroll 1
  for (int route = threadIdx.x; route < num_routes; route += kRouteThreads) {
    if (slots[route] >= 0) slots[route] |= atomicAdd(shared.num_routes + slots[route], 1) << 16;
  }
  __syncthreads();
#pragma unroll 1
  for (int route = threadIdx.x; route < num_routes; route += kRouteThreads) {
    const int expert = slots[route];
    if (expert >> 16) continue;  // not an expert's first route
    const int count = shared.num_routes[expert], num_groups = cdiv(count, kTileTokens);
    const int first_group = shared.first_groups[expert] = atomicAdd(&shared.num_groups, num_groups);
#pragma unroll 1
    for (int i = 0; i < num_groups; ++i) p.groups.experts[first_group + i] = expert;
#pragma unroll 1
    for (int i = count; i < num_groups * kTileTokens; ++i) {
      p.groups.entries[first_group * kTileTokens + i] = -1;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (uint32_t route = threadIdx.x; route < uint32_t(num_routes); route += kRouteThreads) {
    if (const int slot = slots[route]; slot >= 0) {
      p.groups.entries[shared.first_groups[slot & 0xffff] * kTileTokens + (slot >> 16)] =
          route / p.topk.top_k << 16 | route;
    }
  }
#pragma unroll 1
  for (int i = shared.num_groups * kTileTokens + threadIdx.x; i < p.groups.max_groups * kTileTokens;
       i += kRouteThreads) {
    p.groups.entries[i] = p.groups.experts[i / kTileTokens] = -1;
  }
}

extern "C" __global__ void __launch_bounds__(kRouteThreads, 2)
    moe_route(const __grid_constant__ MoeRouteParams p) {
  __shared__ MoeRouteSharedMemory shared;
  prefetch_params(p);
  if (int(blockIdx.x) >= p.num_topk_blocks) {
    wait_for_earlier_kernels();
    return p.activation.run(blockIdx.x - p.num_topk_blocks);
  }
  int* slots = &dynamic_shared<int>();  // [num_tokens * top_k]
  const auto stage_route = [&](int route, int expert, float weight) {
    const bool is_local = uint32_t(expert) < uint32_t(p.num_local_experts);
    slots[route] = is_local ? expert : -1;
    p.groups.route_scales[route] = is_local ? weight : 0;
  };
#pragma unroll 1
  for (int expert = threadIdx.x; expert < kMaxExperts; expert += kRouteThreads) {
    shared.num_routes[expert] = 0;
  }
  if (threadIdx.x == 0) shared.num_groups = 0;
  if (p.topk.logits.data) shared.topk.load(p.topk);
  const int token = blockIdx.x * kRouteWarps + warp();
  const bool has_logits = p.topk.logits.data && token < p.num_tokens;
  const bool is_padding = has_logits && p.topk.is_padding && __ldcg(p.topk.is_padding + token);
  __syncthreads();
  wait_for_earlier_kernels();

  // With one block, the routes go straight to its shared memory.
  const bool is_staged = p.topk.logits.data && p.num_topk_blocks == 1;
  if (has_logits) {
    auto [expert, weight] = p.topk.select(token, shared.topk, shared.scores[warp()]);
    if (is_padding) expert = -1;
    if (const int route = token * p.topk.top_k + lane(); lane() < p.topk.top_k) {
      p.topk_ids[route] = expert, p.topk_weights[route] = weight;
      if (is_staged && p.groups.experts) stage_route(route, expert, weight);
    }
  }
  if (!p.groups.experts) return;
  if (p.num_topk_blocks > 1 && !is_last_block(p.num_arrivals, p.num_topk_blocks)) return;
  if (!is_staged) {
    constexpr int kUnroll = 4;
    const int num_routes = p.num_tokens * p.topk.top_k;
#pragma unroll 1
    for (int first = threadIdx.x; first < num_routes; first += kUnroll * kRouteThreads) {
      int experts[kUnroll];
      float weights[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int route = min(first + i * kRouteThreads, num_routes - 1);
        experts[i] = __ldcg(p.topk_ids + route), weights[i] = __ldcg(p.topk_weights + route);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int route = first + i * kRouteThreads;
        if (route < num_routes) stage_route(route, experts[i], weights[i]);
      }
    }
  }
  __syncthreads();
  group_routes(p, slots, shared);
}

REGISTER_DECODE_KERNEL(moe_route, 0);

}  // namespace gpu
