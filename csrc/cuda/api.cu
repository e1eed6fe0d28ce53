// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Launches the registered kernels. docs/gpu.md shows how a layer is made of them, and vllm/kernels
// chooses their grids.
#include "cuda/api.h"
#include "cuda/launch.h"

int32_t cuda_version() { return CUDART_VERSION; }

const char* cuda_error_text(int64_t error) {
  return cudaGetErrorString(static_cast<cudaError_t>(error));
}

int32_t cuda_launch(const char* name, const void* params, int64_t params_bytes, int64_t blocks,
                    int64_t threads, int64_t shared_bytes, int64_t use_pdl, void* stream) {
  const auto entry = gpu::get_launchers().find(name);
  if (entry == gpu::get_launchers().end()) return cudaErrorInvalidValue;
  return entry->second({params, params_bytes, blocks, threads, shared_bytes, use_pdl != 0,
                        static_cast<cudaStream_t>(stream)});
}
