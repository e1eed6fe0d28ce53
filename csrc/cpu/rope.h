// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Rotary position embedding of one head.
#pragma once

#include <cstdint>

namespace cpu {

// Rotates the first 2 * `pairs` values in place. Pair i is values 2i and 2i + 1 if `interleaved`,
// and otherwise values i and pairs + i. `cos_sin` holds `pairs` cosines, then as many sines.
inline void rotate(float* values, const float* cos_sin, int64_t pairs, bool interleaved) {
  for (int64_t i = 0; i < pairs; ++i) {
    float &a = values[interleaved ? 2 * i : i], &b = values[interleaved ? 2 * i + 1 : pairs + i];
    const float cos = cos_sin[i], sin = cos_sin[pairs + i], first = a * cos - b * sin;
    b = b * cos + a * sin;
    a = first;
  }
}

}  // namespace cpu
