// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(Q8_0);
DEFINE_GEMM_KERNELS(Q4_K);
DEFINE_GEMM_KERNELS(Q5_K);

}  // namespace gpu
