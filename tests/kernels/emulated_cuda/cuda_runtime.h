// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// As much of CUDA as csrc/cuda uses, on the host.
#pragma once

#include <cmath>
#include <thread>

#include "fibers.h"

#define CUDART_VERSION 0
#define __global__
#define __host__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess = 0, cudaErrorInvalidValue = 1 };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

struct cudaFuncAttributes {
  int ptxVersion, maxDynamicSharedSizeBytes, preferredShmemCarveout;
};
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim{}, blockDim{};
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  *attributes = {90, 0, -1};
  return cudaSuccess;
}

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum { cudaSharedmemCarveoutMaxShared = 100 };

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int bytes) {
  constexpr int kMostOnSm120 = 99 << 10;
  return bytes <= kMostOnSm120 ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Problem>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Problem),
                               const Problem& problem) {
  const uint32_t threads = config->blockDim.x;
  if (!config->gridDim.x || !threads || threads % 32 || threads > emulated::kMaxThreads) {
    return cudaErrorInvalidValue;
  }
  emulated::dynamic_shared = std::vector<uint8_t>(config->dynamicSmemBytes);
  emulated::run_grid(config->gridDim, config->blockDim, [&] { kernel(problem); });
  return cudaSuccess;
}

namespace emulated {

EMULATOR void shuffle(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) warp[lane].out[0] = warp[warp[lane].in[1] % 32].in[0];
}

enum Reduction { kAdd, kLargest, kSmallest };

template <class T, Reduction How>
EMULATOR void reduce(Thread* warp) {
  T result = warp->in[0];
  for (int lane = 1; lane < 32; ++lane) {
    const T value = warp[lane].in[0];
    result = How == kAdd ? result + value : (value > result) == (How == kLargest) ? value : result;
  }
  for (int lane = 0; lane < 32; ++lane) warp[lane].out[0] = result;
}

inline void nothing(Thread*) {}

}  // namespace emulated

inline void __syncthreads() { emulated::wait(emulated::kAtBarrier); }
inline void __syncwarp() { emulated::together(emulated::nothing, ~0u, 0); }

template <class T>
T __shfl_sync(uint32_t mask, T value, int source, int width = 32) {
  using namespace emulated;
  source = threadIdx.x % 32 / width * width + uint32_t(source) % width;
  return bits<T>(together(emulated::shuffle, mask, bits<uint32_t>(value), source));
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int flips) {
  return __shfl_sync(mask, value, threadIdx.x ^ flips);
}

template <class T>
T __shfl_up_sync(uint32_t mask, T value, uint32_t by) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}

#define REDUCTION(name, how)                                                    \
  template <class T>                                                            \
  T name(uint32_t mask, T value) {                                              \
    return emulated::together(emulated::reduce<T, emulated::how>, mask, value); \
  }
REDUCTION(__reduce_add_sync, kAdd)
REDUCTION(__reduce_max_sync, kLargest)
REDUCTION(__reduce_min_sync, kSmallest)
#undef REDUCTION

inline uint32_t __ballot_sync(uint32_t mask, bool holds) {
  return __reduce_add_sync(mask, uint32_t{holds} << threadIdx.x % 32);
}

inline int __ffs(uint32_t word) { return __builtin_ffs(word); }

inline int atomicAdd(int* counter, int more) { return (*counter += more) - more; }

template <class T>
[[gnu::always_inline]] inline T __ldg(const T* from) {
  return *from;
}
#define __ldcg __ldg
#define __ldcv __ldg

inline void __nanosleep(unsigned) { std::this_thread::yield(); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return out;
}

template <class T>
[[gnu::always_inline]] inline T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
[[gnu::always_inline]] inline T max(T a, T b) {
  return a < b ? b : a;
}
inline float __uint_as_float(uint32_t word) { return emulated::bits<float>(word); }
inline uint32_t __float_as_uint(float value) { return emulated::bits<uint32_t>(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __expf std::exp
