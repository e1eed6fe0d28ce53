// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A row of an fp8 cache, as vllm/kernels/sparse_mla/fp8_row.py lays it out.
#pragma once

#include "cpu/array.h"

namespace cpu {

struct Fp8Row {
  int64_t latent, rope;  // how many values each part has

  // Offsets in bytes. The latent starts the row.
  int64_t rope_at() const { return round_up(latent, 16); }
  int64_t scale_at() const { return rope_at() + 2 * round_up(rope, 2); }

  // `values` is [latent + rope], here and in `read`.
  void write(const float* values, char* row) const {
    // The largest magnitude, rounded down to a power of two, as a float32's bits. It is at least
    // 2^-100, so that dividing by the scale cannot overflow.
    uint32_t exponent = 27u << 23;
    for (int64_t i = 0; i < latent; ++i) {
      exponent = std::max(exponent, load<uint32_t>(values + i) & 0x7f800000u);
    }
    const float scale = load<float>(&exponent) / 128;
    for (int64_t i = 0; i < latent; ++i) {
      const float scaled = values[i] / scale;
      const uint32_t bits = load<uint32_t>(&scaled), size = bits & 0x7fffffffu;
      // Under 2^-6, an e4m3 number is subnormal: a multiple of 2^-9. The lowest bit of the float
      // 2^14 is worth 2^-9 too, so the sum rounds, and its low bits count those multiples.
      const float counted = load<float>(&size) + 0x1p14f;
      // Otherwise, lower the exponent's bias from 127 to 7, and round off 20 bits, ties to even.
      const uint32_t normal = (size - (120u << 23) + 0x7ffffu + (size >> 20 & 1)) >> 20;
      row[i] =
          (bits >> 24 & 128) | (size < 121u << 23 ? load<uint32_t>(&counted) & 15 : normal & 127);
    }
    write_floats(values + latent, rope, row + rope_at(), kBFloat16);
    store(row + scale_at(), scale);
  }

  INLINE void read(const char* row, float* values) const {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    // An e4m3 number's bits are moved into a float16. That has an exponent's bias of 15, not 7,
    // so the value comes out 256 times too small.
    const float scale = load<float>(row + scale_at()) * 256;
    const auto decode = [&](Bytes bytes) {
      const Halves h = __builtin_convertvector(bytes, Halves);
      return from_float16((h & 127) << 7 | (h & 128) << 8) * scale;
    };
    int64_t i = 0;
    for (; i + kLanes <= latent; i += kLanes) store(values + i, decode(load<Bytes>(row + i)));
    for (; i < latent; ++i) values[i] = decode(Bytes{load<uint8_t>(row + i)})[0];
    read_floats(row + rope_at(), kBFloat16, rope, values + latent);
  }
};

}  // namespace cpu
