// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#pragma once

#include <cuda_runtime.h>

#include "cpu/array.h"

inline uint16_t __ushort_as_half(uint16_t word) { return word; }
inline uint16_t __half_as_ushort(uint16_t half) { return half; }
inline float __half2float(uint16_t half) { return cpu::from_float16(cpu::Halves{half})[0]; }
inline uint16_t __float2half_rn(float value) {
  return cpu::from_float32(cpu::splat(value), kFloat16)[0];
}
