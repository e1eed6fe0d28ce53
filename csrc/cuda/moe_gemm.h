// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The routed experts' grouped GEMM, for gate and up and again for down. Each group of tokens reads
// and decodes its expert's weights once.
//
// The grid is persistent. A warp owns one slice of one panel, and streams it from the experts of
// groups first, first + group_stride, and so on. A route's sums do not depend on its group.
//
//     gate and up   A block's warps take neighbouring panels of the same groups, so they share
//                   activations in L1. gated_activation.h adds up the slices.
//     down          A block owns a few panels in all groups. So it can add up each token's routes
//                   itself, in a fixed order, and write the output.
#pragma once

#include "cuda/gemm_step_float.h"
#include "cuda/gemm_step_quantized.h"
#include "cuda/moe_groups.h"
#include "cuda/weight_stream.h"

namespace gpu {

struct MoeGemmParams {
  Activations x;  // a row for each token, or for down for each route
  MoeGroups groups;
  int num_weights, num_slices, ring_bytes;
  // A work item is a slice of a panel. `blocks_per_group` blocks cover all items once, and each has
  // blockDim.x / 32 / items_per_block warps for an item, which take different groups.
  int items_per_block, blocks_per_group, group_stride;
  // For each weight, float32 [num_routes, num_slices, whole panels of rows]. If null, down keeps
  // them in shared memory after the rings, followed by a copy of the routes' scales.
  float* partials[2];
  Packed weights[2];  // gate and up, or one of them, or down

  // For down only.
  Array output;         // [num_tokens, rows]
  const float* addend;  // [num_tokens, whole panels of rows]: the shared expert's result, or null
  int top_k;
  PrefetchRanges prefetch;
};

// Where a thread block's sums go: row r of route i is at data[i * route_stride + r].
struct RoutePartials {
  float* data;
  int route_stride;
};

// Every warp calls this once. It contains the PDL wait. The groups are two launches old for down,
// which therefore starts its copies before the wait, and calls `after_wait()`.
template <class Step, class AfterWait>
GGUF_INLINE void stream_groups(const MoeGemmParams& p, const Packed& weight, int panel_index,
                               int begin, int end, int first_group, RoutePartials partials,
                               AfterWait after_wait) {
  const bool is_down = p.output.data;
  const int t = thread_in_group(), group_stride = p.group_stride;
  const int max_groups = begin < end ? p.groups.max_groups : 0;
  const uint8_t* first_panel = weight.data + panel_index * weight.panel_bytes;
  const int64_t expert_bytes = count_panels(weight) * weight.panel_bytes;
  WeightStream<Step> stream(dynamic_shared<StreamBarriers>(), make_uniform(warp()), p.ring_bytes);
  if (!is_down) prefetch_params(p), wait_for_earlier_kernels();

  // Lane i holds the expert of the i-th of the warp's next 32 groups.
  const auto load_experts = [&](int first_index) {
    const int group = first_group + (first_index + lane()) * group_stride;
    return group < max_groups ? __ldcg(p.groups.experts + group) : -1;
  };
  const auto load_entry = [&](int group) {
    return group < max_groups ? __ldcg(p.groups.entries + group * kTileTokens + mma_group()) : -1;
  };
  int lane_expert = load_experts(0), next_entry = load_entry(first_group);
  int copy_index = 0, copy_step = begin;
  int copy_expert = __shfl_sync(kFullWarpMask, lane_expert, 0);
  const auto start_next_copy = [&](int stage) {
    if (copy_expert < 0) return;
    const PanelView panel = {first_panel + copy_expert * expert_bytes, int(weight.panel_bytes)};
    stream.fill(stage, [&](CopyBarrier* barrier, uint8_t* destination) {
      Step::start_copy(panel, copy_step, barrier, destination);
    });
    if (++copy_step < end) return;
    copy_step = begin;
    if (++copy_index % 32 == 0) lane_expert = load_experts(copy_index);
    copy_expert = __shfl_sync(kFullWarpMask, lane_expert, copy_index % 32);
  };
#pragma unroll 1
  for (int stage = 0; stage < stream.get_stage_count(); ++stage) start_next_copy(stage);
  if (is_down) prefetch_params(p), wait_for_earlier_kernels(), after_wait();

#pragma unroll 1
  for (int group = first_group;; group += group_stride) {
    const int entry = next_entry, first_entry = __shfl_sync(kFullWarpMask, entry, 0);
    if (first_entry < 0) break;
    next_entry = load_entry(group + group_stride);
    const int result_entries[] = {__shfl_sync(kFullWarpMask, entry, 8 * t),
                                  __shfl_sync(kFullWarpMask, entry, 8 * t + 4)};
    // Unused columns repeat the first, so that they load nothing more.
    const auto get_row = [&](int column_entry) {
      return uint32_t(column_entry < 0 ? first_entry : column_entry) >> (is_down ? 0 : 16) & 0xffff;
    };
    const typename Step::template Inputs<1> inputs(
        p.x, {get_row(entry), {get_row(result_entries[0]), get_row(result_entries[1])}}, 0);
    Sums<1> sums;
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      Step::accumulate([&] { return stream.acquire(); }, weight.grid,
                       count_chunks(weight) - step * Step::kChunks, inputs, step, sums);
      start_next_copy(stream.release(copy_expert >= 0));
    }
    const float factor = weight.factors ? weight.factors[p.groups.experts[group]] : 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (result_entries[i] < 0) continue;
      float* rows = partials.data + (result_entries[i] & 0xffff) * partials.route_stride;
      reinterpret_cast<float2*>(rows)[mma_group()] = {sums.at[0][i] * factor,
                                                      sums.at[0][i + 2] * factor};
    }
  }
}

// Adds up the routes of the thread block's rows. A thread takes four rows of one token.
class RouteReduction {
 public:
  GGUF_INLINE RouteReduction(const MoeGemmParams& p, int first_row)
      : p_(p),
        first_row_(first_row),
        padded_rows_(count_panels(p.weights[0]) * kPanelRows),
        num_quads_(min(p.items_per_block * kPanelRows, padded_rows_ - first_row) / 4) {}

  GGUF_INLINE float4 load_addend(uint32_t job) const {
    if (!p_.addend || job >= p_.output.outer * num_quads_) return {};
    const float* row = p_.addend + job / num_quads_ * padded_rows_ + first_row_;
    return reinterpret_cast<const float4*>(row)[job % num_quads_];
  }

  GGUF_INLINE void run(RoutePartials partials, const float* route_scales,
                       float4 first_addend) const {
    constexpr int kUnroll = 8;
#pragma unroll 1
    for (uint32_t job = threadIdx.x; job < p_.output.outer * num_quads_; job += blockDim.x) {
      const int token = job / num_quads_, row = job % num_quads_ * 4;
      float4 sum = job == threadIdx.x ? first_addend : load_addend(job);
#pragma unroll 1
      for (int first = 0; first < p_.top_k; first += kUnroll) {
        float4 values[kUnroll];
        float scales[kUnroll];
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
          const int route = token * p_.top_k + min(first + i, p_.top_k - 1);
          scales[i] = first + i < p_.top_k ? route_scales[route] : 0;
          values[i] =
              *reinterpret_cast<float4*>(partials.data + route * partials.route_stride + row);
        }
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
          if (scales[i] == 0) continue;  // its values may be uninitialized
          sum = {sum.x + scales[i] * values[i].x, sum.y + scales[i] * values[i].y,
                 sum.z + scales[i] * values[i].z, sum.w + scales[i] * values[i].w};
        }
      }
      write_up_to_four(p_.output, token, first_row_ + row, sum,
                       int(p_.output.width) - first_row_ - row);
    }
  }

 private:
  const MoeGemmParams& p_;
  int first_row_, padded_rows_;
  uint32_t num_quads_;
};

template <class Format>
GGUF_INLINE void run_moe_gemm(const MoeGemmParams& p) {
  using Step = StepOf<Format>;
  const uint32_t warp_index = make_uniform(warp()), num_warps = blockDim.x / 32;
  const uint32_t items_per_block = p.items_per_block, blocks_per_group = p.blocks_per_group;
  const uint32_t num_panels = count_panels(p.weights[0]), padded_rows = num_panels * kPanelRows;
  const uint32_t first_item = blockIdx.x % blocks_per_group * items_per_block;
  const uint32_t item = first_item + warp_index % items_per_block;
  const int first_group =
      blockIdx.x / blocks_per_group * (num_warps / items_per_block) + warp_index / items_per_block;
  // Items are ordered [slice, weight, panel].
  const uint32_t panel = item % num_panels, weight_index = item / num_panels % p.num_weights;
  const uint32_t slice = item / num_panels / p.num_weights, num_slices = p.num_slices;
  const uint32_t num_steps = cdiv(count_chunks(p.weights[0]), Step::kChunks);
  const int begin = slice * num_steps / num_slices;
  const int end = slice < num_slices ? (slice + 1) * num_steps / num_slices : begin;

  // That of the block's first item if in shared memory, or else of panel 0 and slice 0.
  RoutePartials partials = {p.partials[weight_index], int(num_slices * padded_rows)};
  const float* route_scales = p.groups.route_scales;
  int warp_offset = slice * padded_rows + panel * kPanelRows,
      block_offset = first_item * kPanelRows;
  if (!partials.data) {
    uint8_t* rings_end = dynamic_shared<StreamBarriers>().get_ring(num_warps, p.ring_bytes);
    partials = {reinterpret_cast<float*>(rings_end), int(items_per_block * kPanelRows)};
    warp_offset -= block_offset, block_offset = 0;
    const int num_routes = int(p.output.outer) * p.top_k;
    float* scales_copy = partials.data + num_routes * partials.route_stride;
#pragma unroll 1
    for (int route = threadIdx.x; route < num_routes; route += blockDim.x) {
      scales_copy[route] = __ldcg(route_scales + route);
    }
    route_scales = scales_copy;
  }
  const RouteReduction reduction(p, first_item * kPanelRows);
  float4 first_addend;
  stream_groups<Step>(p, p.weights[weight_index], panel, begin, end, first_group,
                      {partials.data + warp_offset, partials.route_stride},
                      [&] { first_addend = reduction.load_addend(threadIdx.x); });
  if (!p.output.data) return;
  __syncthreads();
  reduction.run({partials.data + block_offset, partials.route_stride}, route_scales, first_addend);
  p.prefetch.issue();
}

}  // namespace gpu
