// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Routed experts. experts.h explains the scheme.
#include "cpu/experts.h"

#include <omp.h>

namespace cpu {
namespace {

constexpr int kWaveRoutes = 8 * kTileTokens;

void add_batch(Wave& wave, int expert, const int64_t* routes, int num_tokens, int64_t top_k) {
  const int first = wave.routes.size();
  int& alone_at = wave.alone_at[routes[0] / top_k];
  if (num_tokens == 1 && alone_at < 0) alone_at = first;
  const Batch batch{expert, first, num_tokens, num_tokens == 1 ? alone_at : first};
  for (int t = 0; t < num_tokens; ++t) wave.routes.push_back({routes[t], batch});
  const auto has_room = [](const Bundle& bundle) {
    return bundle.count < kStrands && bundle.batches[0].num_tokens == 1;
  };
  if (num_tokens > 1 || wave.bundles.empty() || !has_room(wave.bundles.back())) {
    wave.bundles.emplace_back();
  }
  Bundle& bundle = wave.bundles.back();
  bundle.batches[bundle.count++] = batch;
}

// `ids` is [tokens, top_k]: the expert of each route. Routes to no expert of the stack are left
// out.
std::deque<Wave> plan_waves(const int32_t* ids, int64_t tokens, int64_t top_k,
                            int64_t num_experts) {
  const int64_t num_routes = tokens * top_k;
  std::vector<int64_t> routes;
  routes.reserve(num_routes);
  for (int64_t route = 0; route < num_routes; ++route) {
    if (ids[route] >= 0 && ids[route] < num_experts) routes.push_back(route);
  }
  const auto by_expert = [ids](int64_t a, int64_t b) { return ids[a] < ids[b]; };
  std::stable_sort(routes.begin(), routes.end(), by_expert);
  std::deque<Wave> waves;
  const auto add_wave = [&] { waves.emplace_back().alone_at.assign(tokens, -1); };
  add_wave();
  for (auto next = routes.begin(); next != routes.end();) {
    // An expert's batches are of equal size, so that the last is not left with a few tokens.
    const int64_t left = std::upper_bound(next, routes.end(), *next, by_expert) - next;
    const int num_tokens = divide_up(left, divide_up(left, kTileTokens));
    if (waves.back().routes.size() + num_tokens > kWaveRoutes) add_wave();
    add_batch(waves.back(), ids[*next], &*next, num_tokens, top_k);
    next += num_tokens;
  }
  return waves;
}

}  // namespace

void Projection::fill(const Wave& wave, int route, const void* row, Dtype dtype) const {
  const Batch batch = wave.routes[route].batch;
  if (batch.*place != batch.first) return;  // an earlier batch fills it
  weight.fill(tile(batch), route - batch.first, static_cast<const char*>(row), dtype);
}

Step Projection::step(const Bundle& bundle, int64_t panel) const {
  Step step;
  for (int i = 0; i < bundle.count; ++i) {
    step.add(bundle.batches[i].expert, panel, tile(bundle.batches[i]));
  }
  return step;
}

Experts::Experts(const Array& x, const Packed* weights, const int32_t* ids, const float* scales,
                 int64_t top_k, const Array& out)
    : x_(x),
      out_(out),
      scales_(scales),
      top_k_(top_k),
      waves_(plan_waves(ids, x.outer, top_k, weights[0].count)),
      most_routes_(std::min<int64_t>(x.outer * top_k, kWaveRoutes)),
      gate_(weights[0], &Batch::inputs, most_routes_),
      up_(weights[1], &Batch::inputs, most_routes_),
      down_(weights[2], &Batch::first, most_routes_),
      up_input_(gate_.weight.shares_tiles_with(up_.weight) ? gate_ : up_),
      hidden_width_(gate_.weight.panels() * kPanelRows),
      out_width_(down_.weight.panels() * kPanelRows),
      hidden_(most_routes_ * hidden_width_),
      sums_(x.outer * out_width_) {}

void Experts::work(int threads) {
  for (Wave& wave : waves_) {
    const int64_t routes = wave.routes.size(), tasks = wave.bundles.size() * gate_.weight.panels();
    wave.fill_inputs.share(routes, threads, [&](Run run) { fill_inputs(wave, run); });
    wave.activate.share(tasks, threads, [&](Run run) { activate(wave, run); });
    wave.fill_hidden.share(routes, threads, [&](Run run) { fill_hidden(wave, run); });
    wave.accumulate.share(down_.weight.panels(), threads, [&](Run run) { accumulate(wave, run); });
  }
}

void Experts::fill_inputs(const Wave& wave, Run routes) const {
  for (int64_t route = routes.first; route < routes.end; ++route) {
    const char* row = address(x_, wave.routes[route].number / top_k_);
    gate_.fill(wave, route, row, x_.dtype);
    if (&up_input_ == &up_) up_.fill(wave, route, row, x_.dtype);
  }
}

void Experts::activate(const Wave& wave, Run tasks) const {
  PanelSums gates[kStrands], ups[kStrands];
  for (int64_t task = tasks.first; task < tasks.end; ++task) {
    const Bundle& bundle = wave.bundles[task / gate_.weight.panels()];
    const int64_t panel = task % gate_.weight.panels();
    gate_.weight.multiply(gate_.step(bundle, panel), gates);
    up_.weight.multiply(up_input_.step(bundle, panel), ups);
    for (int i = 0; i < bundle.count; ++i) {
      const Batch batch = bundle.batches[i];
      for (int t = 0; t < batch.num_tokens; ++t) {
        float* to = hidden_.at((batch.first + t) * hidden_width_ + panel * kPanelRows);
        for (int row = 0; row < kPanelRows; row += kLanes) {
          store(to + row,
                silu(load<Floats>(&gates[i].at[t][row])) * load<Floats>(&ups[i].at[t][row]));
        }
      }
    }
  }
}

void Experts::fill_hidden(const Wave& wave, Run routes) const {
  for (int64_t route = routes.first; route < routes.end; ++route) {
    down_.fill(wave, route, hidden_.at(route * hidden_width_), kFloat32);
  }
}

void Experts::accumulate(const Wave& wave, Run panels) const {
  const int64_t first = panels.first * kPanelRows, end = panels.end * kPanelRows;
  for (int64_t t = 0; t < x_.outer && &wave == &waves_.front(); ++t) {
    std::fill_n(sums_.at(t * out_width_ + first), end - first, 0.0f);
  }
  PanelSums sums[kStrands];
  for (const Bundle& bundle : wave.bundles) {
    for (int64_t panel = panels.first; panel < panels.end; ++panel) {
      down_.weight.multiply(down_.step(bundle, panel), sums);
      for (int i = 0; i < bundle.count; ++i) {
        const Batch batch = bundle.batches[i];
        for (int t = 0; t < batch.num_tokens; ++t) {
          const int64_t route = wave.routes[batch.first + t].number;
          float* to = sums_.at(route / top_k_ * out_width_ + panel * kPanelRows);
          for (int row = 0; row < kPanelRows; row += kLanes) {
            store(to + row,
                  load<Floats>(to + row) + load<Floats>(&sums[i].at[t][row]) * scales_[route]);
          }
        }
      }
    }
  }
  for (int64_t t = 0; t < x_.outer && &wave == &waves_.back(); ++t) {
    write_floats(sums_.at(t * out_width_ + first), std::min(end, out_.width) - first,
                 address(out_, t, 0, first), out_.dtype);
  }
}

}  // namespace cpu

Status packed_moe(const Array* x, const Packed* weights, const int32_t* ids, const float* scales,
                  int64_t top_k, const Array* out, int64_t num_threads) try {
  cpu::Experts experts(*x, weights, ids, scales, top_k, *out);
  if (!experts.known()) return kUnknownFormat;
#pragma omp parallel num_threads(num_threads)
  experts.work(omp_get_num_threads());
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}
