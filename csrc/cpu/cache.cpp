// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Writing rows into a paged cache.
#include <omp.h>

#include <cmath>
#include <numeric>

#include "cpu/fp8_row.h"
#include "cpu/rope.h"

namespace cpu {
namespace {

char* slot_at(const Array& cache, int64_t slot, int64_t column = 0) {
  return address(cache, slot / cache.inner, slot % cache.inner, column);
}

// A layer norm, in place. `values`, `weight` and `bias` are [width].
void normalize(float* values, int64_t width, const float* weight, const float* bias, float eps) {
  const float mean = std::accumulate(values, values + width, 0.0f) / width;
  for (int64_t i = 0; i < width; ++i) values[i] -= mean;
  const float squares = std::inner_product(values, values + width, values, 0.0f);
  const float factor = 1 / std::sqrt(squares / width + eps);
  for (int64_t i = 0; i < width; ++i) values[i] = values[i] * factor * weight[i] + bias[i];
}

}  // namespace
}  // namespace cpu

using namespace cpu;

Status cache_store(const Array* rows, const int64_t* slots, const Array* cache, int64_t column) {
  for (int64_t t = 0; t < rows->outer; ++t) {
    if (slots[t] < 0) continue;
    std::memcpy(slot_at(*cache, slots[t], column), address(*rows, t),
                rows->width * element_bytes(rows->dtype));
  }
  return kOk;
}

Status cache_store_fp8(const Array* latent, const Array* rope, const int64_t* slots,
                       const Array* cache) try {
  const Scratch<float> values(latent->width + rope->width);
  for (int64_t t = 0; t < latent->outer; ++t) {
    if (slots[t] < 0) continue;
    read_floats(address(*latent, t), latent->dtype, latent->width, values.at(0));
    read_floats(address(*rope, t), rope->dtype, rope->width, values.at(latent->width));
    Fp8Row{latent->width, rope->width}.write(values.at(0), slot_at(*cache, slots[t]));
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status index_store(const Array* q, const Array* k, const int64_t* positions, const Array* cos_sin,
                   const float* weight, const float* bias, double eps, int64_t interleaved,
                   const int64_t* slots, const Array* cache, const Array* out,
                   int64_t num_threads) try {
  const int64_t width = k->width, size = round_up(width + cos_sin->width, 16);
  const Scratch<float> scratch(num_threads * size);
#pragma omp parallel for num_threads(num_threads) if (k->outer > 8)
  for (int64_t t = 0; t < k->outer; ++t) {
    float *values = scratch.at(omp_get_thread_num() * size), *angles = values + width;
    read_floats(address(*cos_sin, positions[t]), cos_sin->dtype, cos_sin->width, angles);
    for (int64_t head = 0; head < q->inner; ++head) {
      read_floats(address(*q, t, head), q->dtype, width, values);
      rotate(values, angles, cos_sin->width / 2, interleaved);
      write_floats(values, width, address(*out, t, head), out->dtype);
    }
    if (slots[t] < 0) continue;
    read_floats(address(*k, t), k->dtype, width, values);
    normalize(values, width, weight, bias, eps);
    rotate(values, angles, cos_sin->width / 2, interleaved);
    write_floats(values, width, slot_at(*cache, slots[t]), cache->dtype);
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}
