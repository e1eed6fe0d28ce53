// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The registry of kernels. Each .cu file is a translation unit that registers its own kernels, and
// api.cu launches them by name.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>

namespace gpu {

struct LaunchRequest {
  const void* params;  // the kernel's one argument
  int64_t params_bytes, blocks, threads;
  int64_t shared_bytes;  // dynamic shared memory, if more than the kernel registered
  bool use_pdl;
  cudaStream_t stream;
};

template <class Params>
cudaError_t launch_kernel(void (*kernel)(Params), int shared_bytes, bool is_decode,
                          const LaunchRequest& request) {
  if (request.params_bytes != sizeof(Params) || request.blocks > INT32_MAX) {
    return cudaErrorInvalidValue;
  }
  cudaFuncAttributes attributes;
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  shared_bytes = std::max<int>(shared_bytes, request.shared_bytes);
  if (shared_bytes > attributes.maxDynamicSharedSizeBytes) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, limit, shared_bytes)) return error;
  }
  // Decode kernels overlap under PDL. Two can share an SM only if they divide its L1 and shared
  // memory alike.
  if (is_decode && attributes.preferredShmemCarveout != cudaSharedmemCarveoutMaxShared) {
    const auto carveout = cudaFuncAttributePreferredSharedMemoryCarveout;
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, carveout, cudaSharedmemCarveoutMaxShared);
    if (error) return error;
  }
  cudaLaunchAttribute pdl = {};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(request.blocks);
  config.blockDim = dim3(request.threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = request.stream;
  config.attrs = &pdl;
  // PDL is safe only for code that contains the grid dependency wait, which needs compute_90.
  config.numAttrs = request.use_pdl && attributes.ptxVersion >= 90;
  return cudaLaunchKernelEx(&config, kernel, *static_cast<const Params*>(request.params));
}

using Launcher = cudaError_t (*)(const LaunchRequest&);

inline std::map<std::string_view, Launcher>& get_launchers() {
  static std::map<std::string_view, Launcher> launchers;
  return launchers;
}

#define REGISTER_LAUNCHER(kernel, shared_bytes, is_decode)                                   \
  const Launcher kernel##_launcher = get_launchers()[#kernel] = [](const LaunchRequest& r) { \
    return launch_kernel(kernel, shared_bytes, is_decode, r);                                \
  }

// `shared_bytes` is the kernel's minimum of dynamic shared memory.
#define REGISTER_KERNEL(kernel, shared_bytes) REGISTER_LAUNCHER(kernel, shared_bytes, false)
#define REGISTER_DECODE_KERNEL(kernel, shared_bytes) REGISTER_LAUNCHER(kernel, shared_bytes, true)

}  // namespace gpu
