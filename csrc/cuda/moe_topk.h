// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A warp turns one token's router logits into its top-k experts and their weights.
#pragma once

#include <type_traits>

#include "cuda/numbers.h"
#include "cuda/threads.h"

namespace gpu {

constexpr int kMaxExperts = 512;

enum class ScoringFunction : int { kSoftmax, kSigmoid, kSqrtSoftplus };

struct MoeTopkSharedMemory;

struct MoeTopk {
  Array logits;               // [num_tokens, num_splits * num_experts]: the splits are added up
  const float* bias;          // [num_experts], or null. It affects the choice, but not the weights
  const int* expert_map;      // [num_experts]: each one's local index, or -1. Or null
  const uint8_t* is_padding;  // [num_tokens], or null. Such a token gets no experts
  int num_experts, num_splits;
  int top_k, num_groups, topk_groups;  // at most 32 each
  ScoringFunction scoring_function;
  int renormalize;
  float scale;

  struct Choice {
    int expert;
    float weight;
  };

  // Lane i < top_k gets the i-th choice. `scores` is the warp's scratch, [kMaxExperts].
  GGUF_INLINE Choice select(int token, const MoeTopkSharedMemory& shared, float* scores) const {
    return num_experts <= kMaxExperts / 2 ? select<kMaxExperts / 64>(token, shared, scores)
                                          : select<kMaxExperts / 32>(token, shared, scores);
  }

 private:
  // Lane l holds experts l + 32i, for i < PerLane.
  template <int PerLane>
  GGUF_INLINE Choice select(int token, const MoeTopkSharedMemory& shared, float* scores) const;

  template <int PerLane>
  GGUF_INLINE void load_logits(int token, float (&values)[PerLane]) const {
    const auto add_splits = [&](const auto* data, int first_split, auto convert, auto unroll) {
      std::decay_t<decltype(*data)> loaded[unroll.value][PerLane] = {};
#pragma unroll
      for (int j = 0; j < unroll.value; ++j) {
        const auto* row = data + token * logits.outer_stride + (first_split + j) * num_experts;
#pragma unroll
        for (int i = 0; i < PerLane; ++i) {
          const int expert = 32 * i + lane();
          if (first_split + j < num_splits && expert < num_experts) loaded[j][i] = row[expert];
        }
      }
#pragma unroll
      for (int j = 0; j < unroll.value; ++j) {
#pragma unroll
        for (int i = 0; i < PerLane; ++i) values[i] += convert(loaded[j][i]);
      }
    };
    if (logits.dtype != kFloat32) {  // never split
      const auto widen = [&](uint16_t bits) { return from_half(bits, logits.dtype == kFloat16); };
      return add_splits(static_cast<const uint16_t*>(logits.data), 0, widen,
                        std::integral_constant<int, 1>{});
    }
    constexpr int kUnroll = 4;
#pragma unroll 1
    for (int split = 0; split < num_splits; split += kUnroll) {
      add_splits(
          static_cast<const float*>(logits.data), split, [](float x) { return x; },
          std::integral_constant<int, kUnroll>{});
    }
  }

  // Replaces logits by scores.
  template <int PerLane>
  GGUF_INLINE void compute_scores(float (&values)[PerLane]) const {
    if (scoring_function == ScoringFunction::kSigmoid) {
#pragma unroll
      for (float& value : values) value = __fdividef(1, 1 + __expf(-value));
    } else if (scoring_function == ScoringFunction::kSqrtSoftplus) {
#pragma unroll
      for (float& value : values) {
        const float softplus = value > 20 ? value : log1pf(__expf(value));
        value = softplus * rsqrtf(fmaxf(softplus, 1e-37f));
      }
    } else {
      float max_logit = -INFINITY, sum = 0;
#pragma unroll
      for (int i = 0; i < PerLane; ++i) {
        if (32 * i + lane() >= num_experts) values[i] = -INFINITY;
        max_logit = fmaxf(max_logit, values[i]);
      }
      max_logit = warp_reduce_max(max_logit);
#pragma unroll
      for (float& value : values) sum += value = __expf(value - max_logit);
      sum = warp_reduce_sum(sum);
#pragma unroll
      for (float& value : values) value = __fdividef(value, sum);
    }
  }

  // A bit for each of the best `topk_groups` groups. A group's score is that of its best expert, or
  // with a bias the sum of its best two. A lane takes one group.
  GGUF_INLINE uint32_t select_groups(const float* scores, const float* biases) const {
    const int group_size = num_experts / num_groups;
    float best = -INFINITY, second = -INFINITY;
    int offset = lane() % group_size;  // lanes start in different banks
#pragma unroll 4
    for (int i = 0; i < group_size && lane() < num_groups; ++i) {
      const int expert = lane() * group_size + offset;
      if (++offset == group_size) offset = 0;
      const float score = scores[expert] + biases[expert];
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    const uint32_t key = sorting_key(bias && group_size > 1 ? best + second : best);
    int rank = 0;
#pragma unroll 1
    for (int group = 0; group < num_groups; ++group) {
      const uint32_t other = __shfl_sync(kFullWarpMask, key, group);
      rank += other > key || (other == key && group < lane());
    }
    return __ballot_sync(kFullWarpMask, rank < topk_groups);
  }
};

// The router's constants, which load before the PDL wait.
struct MoeTopkSharedMemory {
  float biases[kMaxExperts];
  int local_experts[kMaxExperts];

  // Every thread calls this, and a barrier follows.
  GGUF_INLINE void load(const MoeTopk& p) {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < p.num_experts; expert += blockDim.x) {
      biases[expert] = p.bias ? __ldcg(p.bias + expert) : 0;
      local_experts[expert] = p.expert_map ? __ldcg(p.expert_map + expert) : expert;
    }
  }
};

template <int PerLane>
GGUF_INLINE MoeTopk::Choice MoeTopk::select(int token, const MoeTopkSharedMemory& shared,
                                            float* scores) const {
  float values[PerLane] = {};
  load_logits(token, values);
  compute_scores(values);
  uint32_t keys[PerLane];  // 0 for an expert that cannot be chosen
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = 32 * i + lane();
    scores[expert] = values[i];
    keys[i] = expert < num_experts ? max(1u, sorting_key(values[i] + shared.biases[expert])) : 0;
  }
  __syncwarp();
  if (topk_groups < num_groups) {
    const uint32_t selected = select_groups(scores, shared.biases);
    // The half keeps the product away from an integer, so that rounding cannot change its floor.
    const float groups_per_expert = __fdividef(num_groups, num_experts);
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const int group = (32 * i + lane() + 0.5f) * groups_per_expert;
      if (keys[i] && !(selected >> group & 1)) keys[i] = 0;
    }
  }

  // Each round takes the largest key. The lowest expert wins a tie.
  int chosen = 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    uint32_t lane_key = 0;
#pragma unroll
    for (uint32_t key : keys) lane_key = max(lane_key, key);
    const uint32_t max_key = __reduce_max_sync(kFullWarpMask, lane_key);
    int lane_index = 0;  // independent of the reduction, so the two overlap
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) lane_index = keys[i] == lane_key ? i : lane_index;
    const int candidate = lane_key == max_key ? 32 * lane_index + lane() : num_experts - 1;
    const int best = __reduce_min_sync(kFullWarpMask, candidate);
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = 32 * i + lane() == best ? 0 : keys[i];
    if (choice == lane()) chosen = best;
  }
  const float score = lane() < top_k ? scores[chosen] : 0, sum = warp_reduce_sum(score);
  return {shared.local_experts[chosen],
          scale * (renormalize ? __fdividef(score, sum + 1e-20f) : score)};
}

}  // namespace gpu
