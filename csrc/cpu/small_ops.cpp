// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Norms, RoPE and routing, each in one call. Written in torch, each would take ten or more calls,
// whose code the matmul before them has just pushed out of the processor's caches.
#include <omp.h>

#include <cmath>
#include <numeric>

#include "cpu/array.h"
#include "cpu/rope.h"

namespace cpu {
namespace {

constexpr int kFewTokens = 8;  // up to here, waking the other threads costs more than it saves

// Fills order[size] with the indices of scores[size], so that those of the `count` highest come
// first, in descending order of score. The earliest wins a tie.
void rank(const float* scores, int32_t* order, int64_t size, int64_t count) {
  std::iota(order, order + size, 0);
  const auto key = [&](int32_t i) {
    return std::pair(std::isnan(scores[i]) ? -INFINITY : -scores[i], i);
  };
  std::partial_sort(order, order + count, order + size,
                    [&](int32_t a, int32_t b) { return key(a) < key(b); });
}

// A sigmoid or a softmax of logits[count], in place.
void to_scores(float* logits, int64_t count, bool sigmoid) {
  const float peak = *std::max_element(logits, logits + count);
  float total = 0;
  for (float* x = logits; x < logits + count; ++x) {
    total += * x = sigmoid ? 1 / (1 + std::exp(-*x)) : std::exp(*x - peak);
  }
  for (int64_t i = 0; i < count && !sigmoid; ++i) logits[i] /= total;
}

}  // namespace
}  // namespace cpu

using namespace cpu;

Status rms_norm(const Array* x, const Array* residual, const Array* weight, double eps,
                const Array* out, const Array* sum, int64_t num_threads) try {
  const int64_t width = x->width, size = round_up(width, 16);
  const Scratch<float> scratch((2 * num_threads + 1) * size);
  float* factors = scratch.at(2 * num_threads * size);
  read_floats(address(*weight, 0), weight->dtype, width, factors);
#pragma omp parallel for num_threads(num_threads) if (x->outer > kFewTokens)
  for (int64_t t = 0; t < x->outer; ++t) {
    float *values = scratch.at(2 * omp_get_thread_num() * size), *other = values + size;
    std::fill(values + width, values + size, 0.0f);
    for (int64_t head = 0; head < x->inner; ++head) {
      read_floats(address(*x, t, head), x->dtype, width, values);
      if (residual) {
        read_floats(address(*residual, t, head), residual->dtype, width, other);
        for (int64_t i = 0; i < width; ++i) values[i] += other[i];
        write_floats(values, width, address(*sum, t, head), sum->dtype);
      }
      Floats squares{};
      for (int64_t i = 0; i < size; i += kLanes) {
        squares += load<Floats>(values + i) * load<Floats>(values + i);
      }
      const float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(eps));
      for (int64_t i = 0; i < width; ++i) values[i] *= scale * factors[i];
      write_floats(values, width, address(*out, t, head), out->dtype);
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status rope(const Array* x, const int64_t* positions, const Array* cos_sin, int64_t interleaved,
            const Array* out, int64_t num_threads) try {
  const int64_t size = round_up(x->width + cos_sin->width, 16);
  const Scratch<float> scratch(num_threads * size);
#pragma omp parallel for num_threads(num_threads) if (x->outer > kFewTokens)
  for (int64_t t = 0; t < x->outer; ++t) {
    float *values = scratch.at(omp_get_thread_num() * size), *angles = values + x->width;
    read_floats(address(*cos_sin, positions[t]), cos_sin->dtype, cos_sin->width, angles);
    for (int64_t head = 0; head < x->inner; ++head) {
      read_floats(address(*x, t, head), x->dtype, x->width, values);
      rotate(values, angles, cos_sin->width / 2, interleaved);
      write_floats(values, x->width, address(*out, t, head), out->dtype);
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status route(const Array* logits, const float* bias, const Routing* how, int32_t* ids,
             float* weights) try {
  const int64_t num_experts = logits->width, members = num_experts / how->groups;
  const Scratch<float> scratch(3 * num_experts);
  const Scratch<int32_t> indices(num_experts);
  float *scores = scratch.at(0), *biased = scratch.at(num_experts),
        *merits = scratch.at(2 * num_experts);
  int32_t* order = indices.at(0);
  for (int64_t t = 0; t < logits->outer; ++t, ids += how->top_k, weights += how->top_k) {
    read_floats(address(*logits, t), logits->dtype, num_experts, scores);
    to_scores(scores, num_experts, how->sigmoid);
    for (int64_t e = 0; e < num_experts; ++e) biased[e] = scores[e] + (bias ? bias[e] : 0);
    if (how->groups_used < how->groups) {
      // A group's merit is the score of its best expert, or with a bias the sum of its best two.
      // Experts outside the best groups are then ruled out.
      const int64_t counted = std::min<int64_t>(bias ? 2 : 1, members);
      for (int64_t group = 0; group < how->groups; ++group) {
        const float* own = biased + group * members;
        rank(own, order, members, counted);
        merits[group] = own[order[0]] + (counted == 2 ? own[order[1]] : 0);
      }
      rank(merits, order, how->groups, how->groups_used);
      for (int64_t i = how->groups_used; i < how->groups; ++i) {
        std::fill_n(biased + order[i] * members, members, -INFINITY);
      }
    }
    rank(biased, order, num_experts, how->top_k);
    float total = 0;
    for (int64_t j = 0; j < how->top_k; ++j) total += weights[j] = scores[ids[j] = order[j]];
    for (int64_t j = 0; j < how->top_k; ++j) {
      weights[j] = weights[j] / (how->renormalize ? total : 1) * float(how->scale);
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}
