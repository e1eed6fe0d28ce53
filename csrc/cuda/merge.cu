// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Merges the splits of `attend`, and quantizes the result for the `attn_v_b` GEMM.
//
// 8 lanes read one chunk of one split with one load each, so a warp merges four splits at a time.
// If there are many splits, up to all warps of a thread block share a chunk.

#include "cuda/activations.h"
#include "cuda/attend_partials.h"
#include "cuda/launch.h"

namespace gpu {

constexpr int kMergeWarps = 8, kLatentChunks = kLatent / kChunk;

struct MergeParams {
  AttentionPartials partials;
  const int* seq_lens;  // [num_seq_lens]. A token without a context gets zeros
  int num_seq_lens;
  int log2_warps_per_chunk;  // from 0 to 3
  Activations output;        // [num_tokens, num_heads * kLatent]
};

// One column of a chunk, over some of its splits.
struct MergedColumn {
  float sum, denominator, max_logit;
};

// The whole warp calls this.
GGUF_INLINE float reduce_max(float value) {
  return from_sorting_key(__reduce_max_sync(kFullWarpMask, sorting_key(value)));
}

GGUF_INLINE SplitRange get_token_splits(const MergeParams& p, int token) {
  const AttentionPartials& partials = p.partials;
  if (partials.mode == kDcpSplits) return {token, partials.num_splits};
  if (partials.mode == kProportionalSplits) {
    return SequenceSplitter<kStageRows>(p.seq_lens, p.num_seq_lens, 0, partials.num_splits)
        .get_range(token);
  }
  const int seq_len = token < p.num_seq_lens ? __ldcg(p.seq_lens + token) : 0;
  return {token * partials.num_splits, partials.count_uniform_splits(seq_len)};
}

// A lane's records, as offsets in floats. Each 8 lanes have their own.
struct RecordSlice {
  uint32_t accumulator_offset, statistics_offset, stride;
  int count;
};

// Returns column `lane`. `max_count` is the largest `slice.count` of the warp.
GGUF_INLINE MergedColumn merge_records(const float* records, RecordSlice slice, int max_count) {
  constexpr int kUnroll = 4;
  float4 sum = {0, 0, 0, 0};
  float max_logit = kEmptyLogSum, denominator = 0;
#pragma unroll 1
  for (; max_count > 0; max_count -= kUnroll, slice.count -= kUnroll) {
    float4 values[kUnroll];
    float2 statistics[kUnroll];
    float lane_max = max_logit;
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      values[i] = {0, 0, 0, 0}, statistics[i] = {kEmptyLogSum, 0};
      if (i < slice.count) {
        statistics[i] = __ldcg(reinterpret_cast<const float2*>(records + slice.statistics_offset));
        values[i] = __ldcg(reinterpret_cast<const float4*>(records + slice.accumulator_offset));
      }
      slice.statistics_offset += slice.stride, slice.accumulator_offset += slice.stride;
    }
#pragma unroll
    for (const float2& entry : statistics) lane_max = fmaxf(lane_max, entry.x);
    const float previous_max = max_logit;
    max_logit = reduce_max(lane_max);
    const float rescale = exp2f(previous_max - max_logit);
    sum = {sum.x * rescale, sum.y * rescale, sum.z * rescale, sum.w * rescale};
    denominator *= rescale;
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const float weight = exp2f(statistics[i].x - max_logit);
      sum = {sum.x + values[i].x * weight, sum.y + values[i].y * weight,
             sum.z + values[i].z * weight, sum.w + values[i].w * weight};
      denominator += statistics[i].y * weight;
    }
  }
  // A reduce-scatter: lanes 8i to 8i + 7 get element i of the float4.
  const auto exchange = [](float low, float high, int lane_mask) {
    const bool is_high = lane() & lane_mask;
    return (is_high ? high : low) + __shfl_xor_sync(kFullWarpMask, is_high ? low : high, lane_mask);
  };
  const float even = exchange(sum.x, sum.z, 16), odd = exchange(sum.y, sum.w, 16);
  denominator += __shfl_xor_sync(kFullWarpMask, denominator, 16);
  denominator += __shfl_xor_sync(kFullWarpMask, denominator, 8);
  return {exchange(even, odd, 8), denominator, max_logit};
}

extern "C" __global__ void __launch_bounds__(32 * kMergeWarps, 4)
    merge(const __grid_constant__ MergeParams p) {
  __shared__ float warp_sums[kMergeWarps][32];
  __shared__ float2 warp_statistics[kMergeWarps];
  const AttentionPartials& partials = p.partials;
  const int shift = p.log2_warps_per_chunk, warps_per_chunk = 1 << shift;
  const uint32_t global_chunk = (blockIdx.x * kMergeWarps + warp()) >> shift;
  const uint32_t token = global_chunk / p.output.num_chunks;
  const uint32_t chunk = global_chunk % p.output.num_chunks;
  const int warp_in_chunk = warp() & (warps_per_chunk - 1);

  const SplitRange splits = get_token_splits(p, token);
  const auto count_records = [&](int first_split) {
    return (splits.count - first_split + 4 * warps_per_chunk - 1) >> (shift + 2);
  };
  const int first_split = 4 * warp_in_chunk + lane() / 8,
            max_count = count_records(4 * warp_in_chunk);
  const uint32_t split_stride =
      (partials.mode == kDcpSplits ? partials.num_tokens : 1) * partials.record_size;
  const uint32_t record_offset = splits.first * partials.record_size + first_split * split_stride;
  const RecordSlice slice = {
      record_offset + partials.get_accumulator_offset(0, chunk) + lane() % 8 * 4,
      record_offset + partials.get_statistics_offset(chunk / kLatentChunks),
      split_stride << (shift + 2), count_records(first_split)};
  wait_for_earlier_kernels();

  MergedColumn column = merge_records(partials.records, slice, max_count);
  if (warps_per_chunk > 1) {
    warp_sums[warp()][lane()] = column.sum;
    if (lane() == 0) warp_statistics[warp()] = {column.max_logit, column.denominator};
    __syncthreads();
    if (warp_in_chunk) return;
    const float2 statistics =
        lane() < warps_per_chunk ? warp_statistics[warp() + lane()] : float2{kEmptyLogSum, 0};
    const float weight = exp2f(statistics.x - reduce_max(statistics.x));
    column.sum = 0;
#pragma unroll
    for (int i = 0; i < kMergeWarps; ++i) {
      const float warp_weight = __shfl_sync(kFullWarpMask, weight, i);
      if (i < warps_per_chunk) column.sum += warp_sums[warp() + i][lane()] * warp_weight;
    }
    column.denominator =
        __shfl_sync(kFullWarpMask, warp_reduce_sum<kMergeWarps>(statistics.y * weight), 0);
  }
  const float value = column.denominator == 0 ? 0 : __fdividef(column.sum, column.denominator);
  const auto gather = [&](int i) { return __shfl_sync(kFullWarpMask, value, lane() % 8 * 4 + i); };
  p.output.store(token, chunk, {gather(0), gather(1), gather(2), gather(3)}, lane() < 8);
}

REGISTER_DECODE_KERNEL(merge, 0);

}  // namespace gpu
