// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// A whole layer of routed experts, for any team of threads.
//
// A route is one token's use of one expert. Routes are sorted by expert and cut into batches,
// each of which fills one tile; tile.h explains tiles and the ceiling. A bundle is one batch, or a
// few of one token each, whose experts are then the strands. A wave is as many batches as the
// scratch memory holds, and goes through two steps:
//
//     activate     hidden = silu(gate(x)) * up(x)    a task is one panel of one bundle
//     accumulate   out += scale * down(hidden)       a task is one panel of all bundles
//
// In the second step, one thread adds up all of a wave's contributions to an output. So the
// sums need no locks, and do not depend on the number of threads. One token of GLM-5 makes 384
// tasks in each step.
#pragma once

#include <deque>
#include <vector>

#include "cpu/phase.h"
#include "cpu/tile.h"

namespace cpu {

// Consecutive routes of a wave that lead to one expert.
struct Batch {
  int expert;
  int first, num_tokens;  // the range of Wave::routes
  // The route at which its tile of x lies. Batches of the same one token share the first's, so
  // that their strands leave more of the cache to each other.
  int inputs;
};

struct Bundle {
  Batch batches[kStrands];
  int count = 0;
};

struct Wave {
  struct Route {
    int64_t number;  // token * top_k + choice
    Batch batch;
  };
  std::vector<Route> routes;
  std::vector<Bundle> bundles;
  std::vector<int> alone_at;  // for each token, the route of its first batch alone, or -1
  Phase fill_inputs, activate, fill_hidden, accumulate;
};

// One of gate, up and down, with room for the tiles of its inputs in one wave.
struct Projection {
  Projection(const Packed& packed, int Batch::* place, int64_t num_routes)
      : weight(packed), place(place), tiles(num_routes * weight.token_bytes()) {}

  Tile tile(Batch batch) const {
    return {tiles.at(batch.*place * weight.token_bytes()), batch.num_tokens};
  }
  void fill(const Wave& wave, int route, const void* row, Dtype dtype) const;
  Step step(const Bundle& bundle, int64_t panel) const;

  Multiplier weight;
  int Batch::* place;  // of a batch's tile
  Scratch<char> tiles;
};

// One call of `packed_moe`, whose arguments api.h explains. The constructor may throw bad_alloc.
class Experts {
 public:
  Experts(const Array& x, const Packed* weights, const int32_t* ids, const float* scales,
          int64_t top_k, const Array& out);

  // False if gguf/formats.h lacks a weight's format.
  bool known() const { return gate_.weight.known() && up_.weight.known() && down_.weight.known(); }

  // Each of the team's threads calls this once. When it returns in any, `out` is whole.
  void work(int threads);

 private:
  void fill_inputs(const Wave& wave, Run routes) const;
  void activate(const Wave& wave, Run tasks) const;
  void fill_hidden(const Wave& wave, Run routes) const;
  void accumulate(const Wave& wave, Run panels) const;

  Array x_, out_;
  const float* scales_;
  int64_t top_k_;
  std::deque<Wave> waves_;  // at least one
  int64_t most_routes_;     // in a wave
  Projection gate_, up_, down_;
  const Projection& up_input_;  // whose tiles `up_` reads: those of `gate_`, if they are alike
  int64_t hidden_width_, out_width_;  // padded to whole panels
  Scratch<float> hidden_;             // [the routes of a wave, hidden_width_]
  Scratch<float> sums_;               // [num_tokens, out_width_]
};

}  // namespace cpu
