// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(Q1_0);
DEFINE_GEMM_KERNELS(Q2_0);
DEFINE_GEMM_KERNELS(Q4_0);
DEFINE_GEMM_KERNELS(Q4_1);
DEFINE_GEMM_KERNELS(Q5_0);
DEFINE_GEMM_KERNELS(Q5_1);

}  // namespace gpu
