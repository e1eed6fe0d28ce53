// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Multi-query attention over a paged latent cache, with a running softmax.
//
// A task is one token, or with few tokens a part of its heads. It gathers 48 cached rows at a
// time as float32, and each band of heads (see heads.h) then takes them from the processor's
// cache. With many heads to a row, the ceiling is the rate of float32 multiply-adds.
#include <omp.h>

#include <cmath>
#include <limits>

#include "cpu/fp8_row.h"
#include "cpu/heads.h"

namespace cpu {
namespace {

// The running state of one band of heads. `width` is that of a key: the latent and the RoPE key.
struct Softmax {
  Band* query;  // [width], already scaled
  Band* sum;    // [latent]: the latents so far, each times e^(score - peak)
  Band* peak;   // the highest score so far
  Band* total;  // the sum of e^(score - peak) so far

  static int64_t size(int64_t width, int64_t latent) { return width + latent + 2; }
  Softmax(Band* memory, int64_t width, int64_t latent)
      : query(memory), sum(query + width), peak(sum + latent), total(peak + 1) {}

  // Takes in keys [count, width].
  void add(const float* keys, int count, int64_t width, int64_t latent) const {
    Band scores[kKeysPerStep];
    std::fill_n(scores, count, Band{});
    add_product(keys, width, 1, query, count, width, scores);
    for (int part = 0; part < 2; ++part) {
      Floats highest = peak->part[part];
      for (int i = 0; i < count; ++i) highest = maximum(highest, scores[i].part[part]);
      const Floats decay = weight(peak->part[part] - highest);
      Floats added{};
      for (int i = 0; i < count; ++i) {
        added += scores[i].part[part] = weight(scores[i].part[part] - highest);
      }
      peak->part[part] = highest;
      total->part[part] = total->part[part] * decay + added;
      for (int64_t i = 0; i < latent; ++i) sum[i].part[part] *= decay;
    }
    add_product(keys, 1, width, scores, latent, count, sum);
  }

  // e^x, but zero where it is negligible: products with it could be subnormal, which is slow.
  INLINE static Floats weight(Floats x) { return x < -40.0f ? Floats{} : exponential(x); }
};

// The arguments of latent_attention, whose shapes api.h gives.
struct Attention {
  const Array &q_latent, &q_rope, &cache;
  const Context& context;
  const int32_t* selected;
  int64_t selected_stride, top_k;
  float scale;
  const Array& out;
  float* log_sums;

  // Computes `num_bands` bands of one token's heads. The scratch memory is a Softmax for each band
  // in `memory`, and [kKeysPerStep, width] in `keys`.
  void run(int64_t token, int64_t first_band, int64_t num_bands, Band* memory, float* keys) const {
    const int64_t latent = out.width, width = latent + q_rope.width;
    const auto state = [&](int64_t band) {
      return Softmax(memory + band * Softmax::size(width, latent), width, latent);
    };
    for (int64_t band = 0; band < num_bands; ++band) {
      const Softmax s = state(band);
      read_band(q_latent, token, first_band + band, scale, keys, s.query);
      read_band(q_rope, token, first_band + band, scale, keys, s.query + latent);
      std::fill_n(s.sum, latent, Band{});
      *s.total = {};
      s.peak->part[0] = s.peak->part[1] = splat(std::numeric_limits<float>::lowest());
    }

    const int32_t length = context.lengths[token];
    const int64_t candidates = selected ? top_k : length;
    for (int64_t next = 0; next < candidates;) {
      int count = 0;
      for (; next < candidates && count < kKeysPerStep; ++next) {
        const int32_t position = selected ? selected[token * selected_stride + next] : next;
        if (position < 0 || position >= length) continue;
        const char* row = cached_row(cache, context, token, position);
        float* to = keys + count++ * width;
        if (cache.dtype == kBytes) {
          Fp8Row{latent, q_rope.width}.read(row, to);
        } else {
          read_floats(row, cache.dtype, width, to);
        }
      }
      for (int64_t band = 0; band < num_bands && count; ++band)
        state(band).add(keys, count, width, latent);
    }

    const int64_t first_head = first_band * kBandHeads;
    for (int64_t head = 0; head < std::min(num_bands * kBandHeads, out.inner - first_head);
         ++head) {
      const Softmax s = state(head / kBandHeads);
      const float total = lane_of(*s.total, head % kBandHeads);
      const float inverse = total == 0 ? 0 : 1 / total;
      for (int64_t i = 0; i < latent; ++i) keys[i] = lane_of(s.sum[i], head % kBandHeads) * inverse;
      write_floats(keys, latent, address(out, token, first_head + head), out.dtype);
      if (!log_sums) continue;
      const float log_sum = lane_of(*s.peak, head % kBandHeads) + std::log(total);
      log_sums[token * out.inner + first_head + head] =
          total == 0 ? kEmptyLogSum : log_sum * float(M_LOG2E);
    }
  }
};

}  // namespace
}  // namespace cpu

using namespace cpu;

Status latent_attention(const Array* q_latent, const Array* q_rope, const Array* cache,
                        const Context* context, const int32_t* selected, int64_t selected_stride,
                        int64_t top_k, double scale, const Array* out, float* log_sums,
                        int64_t num_threads) try {
  const int64_t num_tokens = out->outer, num_bands = divide_up(out->inner, kBandHeads);
  if (num_tokens == 0) return kOk;
  // The bands in a task: all of a token's, unless that would leave threads without a task.
  const int64_t step = divide_up(num_bands, divide_up(num_threads, num_tokens));
  const int64_t width = out->width + q_rope->width;
  const int64_t state_size = step * Softmax::size(width, out->width);
  const int64_t keys_size = round_up(kKeysPerStep * width, 16);
  const Scratch<Band> states(num_threads * state_size);
  const Scratch<float> keys(num_threads * keys_size);
  const Attention attention{*q_latent,       *q_rope, *cache,       *context, selected,
                            selected_stride, top_k,   float(scale), *out,     log_sums};

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(num_threads)
  for (int64_t token = 0; token < num_tokens; ++token) {
    for (int64_t band = 0; band < num_bands; band += step) {
      const int thread = omp_get_thread_num();
      attention.run(token, band, std::min(step, num_bands - band), states.at(thread * state_size),
                    keys.at(thread * keys_size));
    }
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}
