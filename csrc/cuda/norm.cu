// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The first kernel of each fused block: residual add, RMSNorm and quantization.

#include "cuda/activations.h"
#include "cuda/launch.h"

namespace gpu {

constexpr int kNormWarps = 8, kNormThreads = 32 * kNormWarps;

// Matrices are fp16 or bf16, [num_tokens, hidden_size], with 16-byte aligned rows.
struct NormParams {
  Array x;
  Array residual;          // or null
  Array residual_output;   // or null. It gets (x + residual) * residual_scale, and aliases neither
  const uint16_t* weight;  // [hidden_size]. If null, `output` gets x itself
  Activations output;
  float eps, residual_scale;
  int blocks_per_token;
  // The counters of the kernels that follow. Zeroing them here keeps all kernels stateless.
  int num_counters;
  int* counters;
  PrefetchRanges prefetch;
};

GGUF_INLINE float compute_sum_of_squares(const NormParams& p, int token) {
  __shared__ float warp_sums[kNormWarps];
  const uint4* x = reinterpret_cast<const uint4*>(get_16bit_row(p.x, token));
  const uint4* residual = reinterpret_cast<const uint4*>(get_16bit_row(p.residual, token));
  constexpr int kUnroll = 4;
  const int num_vectors = p.output.num_chunks * 4;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < num_vectors; first += kUnroll * kNormThreads) {
    uint4 a[kUnroll] = {}, b[kUnroll] = {};
#pragma unroll
    for (int j = 0; j < kUnroll; ++j) {
      const int i = first + j * kNormThreads;
      if (i < num_vectors) a[j] = x[i];
      if (i < num_vectors && p.residual.data) b[j] = residual[i];
    }
    const auto add_all = [&](bool is_float16) {
      const auto add = [&](uint32_t one, uint32_t other) {
        const float low = from_half(one, is_float16) + from_half(other, is_float16);
        const float high = from_half(one >> 16, is_float16) + from_half(other >> 16, is_float16);
        sum += low * low + high * high;
      };
#pragma unroll
      for (int j = 0; j < kUnroll; ++j) {
        add(a[j].x, b[j].x), add(a[j].y, b[j].y), add(a[j].z, b[j].z), add(a[j].w, b[j].w);
      }
    };
    p.x.dtype == kFloat16 ? add_all(true) : add_all(false);
  }
  sum = warp_reduce_sum(sum);
  if (lane() == 0) warp_sums[warp()] = sum;
  __syncthreads();
  return warp_reduce_sum<kNormWarps>(warp_sums[lane() % kNormWarps]);
}

// Each of a token's thread blocks sums all of its squares, and then takes a part of its chunks.
// The kernel starts a PDL chain, so it only prefetches before its wait.
extern "C" __global__ void __launch_bounds__(kNormThreads, 4)
    add_norm(const __grid_constant__ NormParams p) {
  const int token = blockIdx.x / p.blocks_per_token, num_chunks = p.output.num_chunks;
  const int first_chunk =
      4 * (blockIdx.x % p.blocks_per_token * kNormWarps + warp());  // 8 lanes take a chunk
  const int chunk_stride = 4 * p.blocks_per_token * kNormWarps;
  if (p.weight && token == 0 && warp() == 0) {
    prefetch_part(reinterpret_cast<const uint8_t*>(p.weight), 2 * kChunk * num_chunks, blockIdx.x,
                  p.blocks_per_token);
  }
  prefetch_params(p);
  wait_for_earlier_kernels();

  // The values stay 16-bit, so that nothing waits for a load until its chunk is used.
  struct Columns {
    uint2 x, residual, weight;
  };
  const auto load_columns = [&](int first) {
    const int index = min(first + lane() / 8, num_chunks - 1) * 8 + lane() % 8;
    const auto load = [&](const uint16_t* row) {
      return reinterpret_cast<const uint2*>(row)[index];
    };
    return Columns{load(get_16bit_row(p.x, token)),
                   p.residual.data ? load(get_16bit_row(p.residual, token)) : uint2{},
                   p.weight ? load(p.weight) : uint2{}};
  };
  Columns next = load_columns(first_chunk);
  const float inverse_rms =
      p.weight ? rsqrtf(__fdividef(compute_sum_of_squares(p, token), num_chunks * kChunk) + p.eps)
               : 1;
  const auto widen = [is_float16 = p.x.dtype == kFloat16](uint2 bits) {
    return float4{from_half(bits.x, is_float16), from_half(bits.x >> 16, is_float16),
                  from_half(bits.y, is_float16), from_half(bits.y >> 16, is_float16)};
  };
#pragma unroll 1
  for (int first = first_chunk; first < num_chunks; first += chunk_stride) {
    const Columns columns = next;
    if (first + chunk_stride < num_chunks) next = load_columns(first + chunk_stride);
    const int chunk = first + lane() / 8;
    float4 values = add(widen(columns.x), widen(columns.residual));
    if (p.residual_output.data && chunk < num_chunks) {
      write_four(p.residual_output, token, first * kChunk + 4 * lane(),
                 multiply(values, p.residual_scale));
    }
    if (p.weight) values = multiply(multiply(values, inverse_rms), widen(columns.weight));
    p.output.store(token, chunk, values, chunk < num_chunks);
  }
#pragma unroll 1
  for (int i = blockIdx.x * kNormThreads + threadIdx.x; i < p.num_counters;
       i += gridDim.x * kNormThreads) {
    p.counters[i] = 0;
  }
  p.prefetch.issue();
}

REGISTER_DECODE_KERNEL(add_norm, 0);

}  // namespace gpu
