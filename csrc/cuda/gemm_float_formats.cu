// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(F8_E4M3);
DEFINE_GEMM_KERNELS(F16);
DEFINE_GEMM_KERNELS(BF16);

}  // namespace gpu
