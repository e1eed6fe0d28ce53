// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The C interface of the CUDA kernels. vllm/kernels/common/cuda_library.py calls it.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// The version of the runtime that is linked in, as CUDART_VERSION: 12080 for CUDA 12.8.
int32_t cuda_version();

const char* cuda_error_text(int64_t error);

// Queues the kernel `name` on `stream`, and returns a cudaError_t. `params` is its one argument: a
// struct of `params_bytes` bytes, which the kernel's source explains. It gets at least
// `shared_bytes` of dynamic shared memory. `use_pdl` allows programmatic dependent launch, on a GPU
// that has it.
int32_t cuda_launch(const char* name, const void* params, int64_t params_bytes, int64_t blocks,
                    int64_t threads, int64_t shared_bytes, int64_t use_pdl, void* stream);
}
#pragma GCC visibility pop
