// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Instantiates the decode GEMMs for one format. The gemm_*.cu files divide the formats among them,
// so that they compile in parallel.
#pragma once

#include "cuda/gemm.h"
#include "cuda/launch.h"
#include "cuda/moe_gemm.h"

namespace gpu {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasPdl = true;
#else
constexpr bool kHasPdl = false;
#endif

// A kernel starts early only if its registers fit beside its predecessor's. These limits allow that
// in the most used formats. A batch of 32 tokens needs more, and so has at most 12 warps.
template <class Format>
constexpr int kGemm8Registers = kHasPdl && std::is_same_v<Format, gguf::Q8_0> ? 80 : 128;
constexpr int kGemm32Registers = 168;
template <class Format>
constexpr int kMoeGemmRegisters = kHasPdl && kIsCommonFormat<Format> ? 88 : 128;

}  // namespace gpu

#define DEFINE_GEMM_KERNEL(name, max_registers, Params, call)                                    \
  extern "C" __global__ void __maxnreg__(max_registers) name(const __grid_constant__ Params p) { \
    call;                                                                                        \
  }                                                                                              \
  REGISTER_DECODE_KERNEL(name, 0)

// The number in a name is the tokens of a thread block's batch.
#define DEFINE_GEMM_KERNELS(Format)                                                     \
  DEFINE_GEMM_KERNEL(gemm_8_##Format, kGemm8Registers<gguf::Format>, GemmParams,        \
                     (run_gemm<gguf::Format, 1>(p)));                                   \
  DEFINE_GEMM_KERNEL(gemm_32_##Format, kGemm32Registers, GemmParams,                    \
                     (run_gemm<gguf::Format, 4>(p)));                                   \
  DEFINE_GEMM_KERNEL(moe_gemm_##Format, kMoeGemmRegisters<gguf::Format>, MoeGemmParams, \
                     run_moe_gemm<gguf::Format>(p))
