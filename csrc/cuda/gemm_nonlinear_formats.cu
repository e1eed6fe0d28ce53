// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/gemm_kernels.h"

namespace gpu {

DEFINE_GEMM_KERNELS(IQ4_NL);
DEFINE_GEMM_KERNELS(IQ4_XS);
DEFINE_GEMM_KERNELS(MXFP4);
DEFINE_GEMM_KERNELS(NVFP4);

}  // namespace gpu
