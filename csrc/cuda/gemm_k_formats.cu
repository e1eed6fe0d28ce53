// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(Q2_K);
DEFINE_GEMM_KERNELS(Q3_K);
DEFINE_GEMM_KERNELS(Q6_K);
DEFINE_GEMM_KERNELS(TQ1_0);
DEFINE_GEMM_KERNELS(TQ2_0);

}  // namespace gpu
