// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Between an MLP's two GEMMs: adds up the splits of gate and up, applies the activation, and
// quantizes the result. It is small, so it runs in spare thread blocks of other launches.
#pragma once

#include "cuda/activations.h"

namespace gpu {

enum class ActivationType : int { kSilu, kGelu, kGeluTanh };

// output = activation(min(gate, limit)) * clamp(up, -limit, limit)
struct GatedActivation {
  const float4* gate;  // [num_rows, num_splits, 8 * output.num_chunks]
  const float4* up;    // the same
  Activations output;
  int num_rows, num_splits;
  ActivationType type;
  float limit;
  int num_blocks;

  GGUF_INLINE float activate(float x) const {
    if (type == ActivationType::kGelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
    // (1 + tanh(y)) / 2 is sigmoid(2y).
    const float logit =
        type == ActivationType::kSilu ? x : 1.5957691f * x * (1 + 0.044715f * x * x);
    return __fdividef(x, 1 + __expf(-logit));
  }

  // Unlike fminf, these comparisons keep NaN.
  GGUF_INLINE float compute_output(float gate_value, float up_value) const {
    if (gate_value > limit) gate_value = limit;
    if (fabsf(up_value) > limit) up_value = copysignf(limit, up_value);
    return activate(gate_value) * up_value;
  }

  // Every thread of `num_blocks` thread blocks calls this. A job is one chunk, and takes 8 lanes.
  GGUF_INLINE void run(int block) const {
    constexpr int kUnroll = 4;
    const uint32_t num_warps = blockDim.x / 32, num_chunks = output.num_chunks;
    const uint32_t num_jobs = num_rows * num_chunks;
#pragma unroll 1
    for (uint32_t first_job = 4 * (block * num_warps + warp()); first_job < num_jobs;
         first_job += 4 * num_blocks * num_warps) {
      const uint32_t job = min(first_job + lane() / 8, num_jobs - 1);
      const uint32_t row = job / num_chunks, chunk = job % num_chunks;
      float4 gate_sum = {}, up_sum = {};
#pragma unroll 1
      for (int first = 0; first < num_splits; first += kUnroll) {
        float4 gates[kUnroll] = {}, ups[kUnroll] = {};
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
          if (first + i >= num_splits) continue;
          const uint32_t index =
              ((row * num_splits + first + i) * num_chunks + chunk) * 8 + lane() % 8;
          gates[i] = gate[index], ups[i] = up[index];
        }
#pragma unroll
        for (int i = 0; i < kUnroll; ++i)
          gate_sum = add(gate_sum, gates[i]), up_sum = add(up_sum, ups[i]);
      }
      const float4 values = {
          compute_output(gate_sum.x, up_sum.x), compute_output(gate_sum.y, up_sum.y),
          compute_output(gate_sum.z, up_sum.z), compute_output(gate_sum.w, up_sum.w)};
      output.store(row, chunk, values, first_job + lane() / 8 < num_jobs);
    }
  }
};

}  // namespace gpu
