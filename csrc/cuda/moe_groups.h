// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Tokens grouped by expert. A route is one token's use of one expert, and has the index
// token * top_k + choice. A group is up to 8 routes of one expert: the columns of one MMA.
//
// The order of groups, and of routes in a group, varies between runs. No result depends on it.
#pragma once

#include "cuda/panel.h"

namespace gpu {

struct MoeGroups {
  int* experts;         // [max_groups]. The unused groups come last, and have -1
  int* entries;         // [max_groups, 8]: token << 16 | route, or -1 in an unused column
  float* route_scales;  // [num_routes]: the routing weight, or 0 for a route without an expert
  int max_groups;
};

}  // namespace gpu
