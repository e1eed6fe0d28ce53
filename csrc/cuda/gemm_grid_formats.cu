// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(IQ1_S);
DEFINE_GEMM_KERNELS(IQ1_M);
DEFINE_GEMM_KERNELS(IQ2_XXS);
DEFINE_GEMM_KERNELS(IQ2_XS);
DEFINE_GEMM_KERNELS(IQ2_S);
DEFINE_GEMM_KERNELS(IQ3_XXS);
DEFINE_GEMM_KERNELS(IQ3_S);

}  // namespace gpu
