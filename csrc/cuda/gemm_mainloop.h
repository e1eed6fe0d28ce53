// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The work of one thread block in a dense decode GEMM: a few panels of one weight, times a batch of
// 8 or 32 tokens. Each panel's columns are divided among `warps_per_panel` warps, so a warp streams
// one contiguous range of bytes. Its first copies start before the PDL wait.
//
// The warps' sums meet in shared memory, in a fixed order. No thread block waits for another.
#pragma once

#include "cuda/gemm_step_float.h"
#include "cuda/gemm_step_quantized.h"
#include "cuda/weight_stream.h"

namespace gpu {

// One weight, the division of its work, and the destinations of its results.
struct GemmPart {
  // A stack of matrices is batched by head: matrix h multiplies head h of the input.
  Packed weight;
  Array output;                 // [num_tokens, num_splits * rows], or null
  Activations next_input;       // the same results for a later GEMM, if it has either form
  const uint16_t* norm_weight;  // [rows], of an RMSNorm between the two GEMMs. Or null
  float scale;
  int num_blocks;
  int panels_per_block;  // even, if there is a `next_input`
  int warps_per_panel;
  // Thread blocks that divide a panel's columns. The consumer adds their float32 results.
  int num_splits;
  // If not negative, the part is skipped while no token's sequence length exceeds it.
  int min_seq_len;
};

struct GemmInput {
  Activations x;
  int num_tokens;
  int ring_bytes;  // of each warp
  // The steps beyond its ring that a warp prefetches into L2 before the PDL wait.
  int num_prefetch_steps;
  // If not negative, x lacks its RMSNorm's division. The block's last warp computes that, and has
  // no panel.
  float eps;
  int is_float16;  // the type of norm weights
};

// Beside the rings.
struct GemmSharedMemory {
  alignas(16) float norm_weights[kMaxGemmWarps * kPanelRows];
  float inverse_rms[32];
};

template <int Tiles>
class GemmBlock {
 public:
  static constexpr int kBatchTokens = Tiles * kTileTokens;
  // A warp's sums replace its ring: [tokens, kSumsStride], padded to spread over the banks.
  static constexpr int kSumsStride = kPanelRows + 4;

  // The batches of one tile of rows are consecutive, so they run together and share it in L2.
  GGUF_INLINE GemmBlock(const GemmInput& input, const GemmPart& part, uint32_t block)
      : input_(input), part_(part) {
    const uint32_t num_batches = cdiv(input.num_tokens, kBatchTokens);
    first_token = block % num_batches * kBatchTokens;
    num_tokens = min(kBatchTokens, input.num_tokens - first_token);
    split_ = block / num_batches % part.num_splits;
    first_panel_ = block / num_batches / part.num_splits * part.panels_per_block;
    num_panels_ = min(part.panels_per_block,
                      count_panels(part.weight) * int(part.weight.count) - first_panel_);
  }

  // Every thread calls this once. It contains the PDL wait.
  template <class Step>
  GGUF_INLINE Sums<Tiles> run_mainloop(StreamBarriers& barriers) const {
    const Packed& weight = part_.weight;
    const uint32_t warp_index = make_uniform(warp()), warps_per_panel = part_.warps_per_panel;
    const int panel_in_block = warp_index / warps_per_panel;
    const uint32_t num_steps = cdiv(count_chunks(weight), Step::kChunks);
    const uint32_t num_slices = part_.num_splits * warps_per_panel;
    const uint32_t slice = split_ * warps_per_panel + warp_index % warps_per_panel;
    const int begin = slice * num_steps / num_slices;
    const int end = panel_in_block < num_panels_ ? (slice + 1) * num_steps / num_slices : begin;
    const uint32_t panel_index = first_panel_ + panel_in_block;
    const PanelView panel = {weight.data + panel_index * weight.panel_bytes,
                             int(weight.panel_bytes),
                             min(kPanelRows, int(weight.rows) - int(panel_index) * kPanelRows)};

    WeightStream<Step> stream(barriers, warp_index, input_.ring_bytes);
    const auto start_copy = [&](int stage, int step) {
      stream.fill(stage, [&](CopyBarrier* barrier, uint8_t* destination) {
        Step::start_copy(panel, step, barrier, destination);
      });
    };
    const int preloaded_end = min(end, begin + stream.get_stage_count());
#pragma unroll 1
    for (int step = begin; step < preloaded_end; ++step) start_copy(step - begin, step);
    if (preloaded_end < end && input_.num_prefetch_steps) {
      Step::prefetch_steps(panel, preloaded_end,
                           min(end, preloaded_end + input_.num_prefetch_steps));
    }

    // With one tile, unused columns repeat the last token, so that they load nothing more.
    const auto get_row = [&](int column) {
      return uint32_t(first_token + (Tiles == 1 ? min(column, num_tokens - 1) : column));
    };
    const int t = thread_in_group();
    const int head = weight.count > 1 ? panel_index / count_panels(weight) : 0;
    const typename Step::template Inputs<Tiles> inputs(
        input_.x, {get_row(mma_group()), {get_row(2 * t), get_row(2 * t + 1)}}, head);
    Sums<Tiles> sums;
    prefetch_params(input_), prefetch_params(part_);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      Step::accumulate([&] { return stream.acquire(); }, weight.grid,
                       count_chunks(weight) - step * Step::kChunks, inputs, step, sums);
      const int next_step = step + stream.get_stage_count();
      const int stage = stream.release(next_step < end);
      if (next_step < end) start_copy(stage, next_step);
    }
    return sums;
  }

  // Call this before the mainloop, and pass its result to `run_epilogue`.
  GGUF_INLINE uint16_t load_norm_weight() const {
    const bool has_row = part_.norm_weight && int(threadIdx.x) < num_panels_ * kPanelRows;
    return has_row ? __ldcg(part_.norm_weight + first_panel_ * kPanelRows + threadIdx.x) : 0;
  }

  // Every thread calls this.
  GGUF_INLINE void run_epilogue(const Sums<Tiles>& sums, uint16_t norm_weight,
                                StreamBarriers& barriers, GemmSharedMemory& shared) const {
    const int num_warps = blockDim.x / 32;
    const auto get_sums = [&](int warp_index, int column) {
      uint8_t* ring = barriers.get_ring(warp_index, input_.ring_bytes);
      return reinterpret_cast<float*>(ring) + column * kSumsStride;
    };
    if (warp() < num_panels_ * part_.warps_per_panel) {
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        float* column = get_sums(warp(), i / 2 * kTileTokens + 2 * thread_in_group() + i % 2);
        const auto& tile = sums.at[i / 2];
        reinterpret_cast<float2*>(column)[mma_group()] = {tile[i % 2], tile[i % 2 + 2]};
      }
    } else if (input_.eps >= 0 && warp() == num_warps - 1 && lane() < num_tokens) {
      shared.inverse_rms[lane()] = input_.x.compute_inverse_rms(first_token + lane(), input_.eps);
    }
    if (part_.norm_weight && threadIdx.x < kMaxGemmWarps * kPanelRows) {
      shared.norm_weights[threadIdx.x] = from_half(norm_weight, input_.is_float16);
    }
    const float scale = part_.scale * get_weight_scale(part_.weight, 0);
    const int num_rows = int(part_.weight.rows) * int(part_.weight.count);
    __syncthreads();

    // A job is 32 rows of one token, and takes 8 lanes.
    const int num_jobs = num_tokens * cdiv(num_panels_, 2), warps_per_panel = part_.warps_per_panel;
    const float inverse_tokens = __fdividef(1, num_tokens);
#pragma unroll 1
    for (int first_job = 4 * warp(); first_job < num_jobs; first_job += 4 * num_warps) {
      const int job = first_job + lane() / 8, chunk = (job + 0.5f) * inverse_tokens;
      const int column = job - chunk * num_tokens, token = first_token + column;
      const int row_in_block = chunk * kChunk + lane() % 8 * 4, panel = row_in_block / kPanelRows;
      const int row = first_panel_ * kPanelRows + row_in_block;
      const bool is_valid = panel < num_panels_;
      float4 sum = {};
      float squares = 0;
      if (is_valid) {
#pragma unroll 4
        for (int i = 0; i < warps_per_panel; ++i) {
          const float4 more = reinterpret_cast<const float4*>(
              get_sums(panel * warps_per_panel + i, column))[lane() % 4];
          sum = add(sum, more);
        }
        const float factor = input_.eps >= 0 ? scale * shared.inverse_rms[column] : scale;
        sum = multiply(sum, factor);
        if (part_.output.data) {
          write_up_to_four(part_.output, token, split_ * num_rows + row, sum, num_rows - row);
        }
        if (part_.norm_weight) {
          squares = sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w;
          const float4 weights =
              *reinterpret_cast<const float4*>(shared.norm_weights + row_in_block);
          sum = multiply(sum, weights);
        }
      }
      part_.next_input.store(token, row / kChunk, sum, is_valid, squares);
    }
  }

  int first_token, num_tokens;

 private:
  const GemmInput& input_;
  const GemmPart& part_;
  int split_, first_panel_, num_panels_;
};

}  // namespace gpu
