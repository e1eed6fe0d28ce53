// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The indexer: a score for every key that a token sees, and the positions of the best.
//
// A task scores one token against 1,536 of its keys, so that a single token with a long context
// still occupies all threads. The ceiling is the rate of float32 multiply-adds.
#include <omp.h>

#include <functional>
#include <numeric>

#include "cpu/heads.h"

namespace cpu {
namespace {

constexpr int kKeysPerTask = 32 * kKeysPerStep;

// An integer that sorts as the score does. Sorting needs a total order, which floats lack if one
// is NaN.
int32_t rank_of(float score) {
  const float unsigned_zero = score + 0.0f;  // turns -0 into +0
  const int32_t bits = load<int32_t>(&unsigned_zero);
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Fills selected[top_k] with the ascending positions of the best of scores[length].
// `ranks` is scratch memory, [length].
void select_best(const float* scores, int32_t length, int64_t top_k, int32_t* ranks,
                 int32_t* selected) {
  std::transform(scores, scores + length, ranks, rank_of);
  std::nth_element(ranks, ranks + top_k - 1, ranks + length, std::greater<>());
  const int32_t threshold = ranks[top_k - 1];
  // How many scores that equal the threshold are taken. The earliest ones win.
  int64_t ties = std::count(ranks, ranks + top_k, threshold);
  for (int32_t position = 0; position < length; ++position) {
    const int32_t rank = rank_of(scores[position]);
    if (rank > threshold || (rank == threshold && ties-- > 0)) *selected++ = position;
  }
}

}  // namespace
}  // namespace cpu

using namespace cpu;

Status index_scores(const Array* q, const Array* weights, const Array* cache,
                    const Context* context, int64_t top_k, const Array* scores,
                    int64_t num_threads) try {
  const int64_t width = q->width, num_bands = divide_up(q->inner, kBandHeads);
  const int64_t query_size = num_bands * (width + 1),
                keys_size = round_up(kKeysPerStep * width, 16);
  const Scratch<Band> queries(num_threads * query_size);
  const Scratch<float> key_rows(num_threads * keys_size);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(num_threads)
  for (int64_t token = 0; token < q->outer; ++token) {
    for (int64_t first = 0; first < scores->width; first += kKeysPerTask) {
      const int64_t length = context->lengths[token];
      if (length <= top_k || first >= length) continue;
      Band* query = queries.at(omp_get_thread_num() * query_size);
      Band* head_weights = query + num_bands * width;
      float* keys = key_rows.at(omp_get_thread_num() * keys_size);
      for (int64_t band = 0; band < num_bands; ++band) {
        read_band(*q, token, band, 1, keys, query + band * width);
      }
      std::fill_n(head_weights, num_bands, Band{});
      read_floats(address(*weights, token), weights->dtype, q->inner, &lane_of(*head_weights, 0));

      const int64_t end = std::min(length, first + kKeysPerTask);
      for (int64_t start = first; start < end; start += kKeysPerStep) {
        const int count = std::min<int64_t>(kKeysPerStep, end - start);
        for (int i = 0; i < count; ++i) {
          const char* row = cached_row(*cache, *context, token, start + i);
          read_floats(row, cache->dtype, width, keys + i * width);
        }
        Floats sums[kKeysPerStep] = {};
        for (int64_t band = 0; band < num_bands; ++band) {
          Band products[kKeysPerStep] = {};
          add_product(keys, width, 1, query + band * width, count, width, products);
          for (int i = 0; i < count; ++i) {
            for (int part = 0; part < 2; ++part) {
              sums[i] += maximum(products[i].part[part], Floats{}) * head_weights[band].part[part];
            }
          }
        }
        float* to = reinterpret_cast<float*>(address(*scores, token, 0, start));
        for (int i = 0; i < count; ++i) to[i] = sum_lanes(sums[i]);
      }
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status index_top_k(const Array* scores, const int32_t* lengths, int64_t top_k, int32_t* selected,
                   int64_t selected_stride, int64_t num_threads) try {
  const Scratch<int32_t> ranks(num_threads * scores->width);
#pragma omp parallel for schedule(dynamic) num_threads(num_threads) if (scores->outer > 1)
  for (int64_t token = 0; token < scores->outer; ++token) {
    int32_t* row = selected + token * selected_stride;
    const int32_t length = lengths[token];
    if (length <= top_k) {
      std::iota(row, row + length, 0);
      std::fill(row + length, row + top_k, -1);
    } else {
      select_best(reinterpret_cast<const float*>(address(*scores, token)), length, top_k,
                  ranks.at(omp_get_thread_num() * scores->width), row);
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}
