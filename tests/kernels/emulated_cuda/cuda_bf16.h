// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#pragma once

#include "cpu/array.h"

inline uint16_t __bfloat16_as_ushort(uint16_t half) { return half; }
inline uint16_t __float2bfloat16_rn(float value) {
  return cpu::from_float32(cpu::splat(value), kBFloat16)[0];
}
