// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Routed experts for many tokens, in two launches of one kernel. The routes come sorted by expert,
// and each expert's are cut into tiles of equal size.

#include "cuda/launch.h"
#include "cuda/tile_product.h"

namespace gpu {

constexpr int kGateWarps = kTileWarps / 2;

// Between the launches lie the hidden values: halves, [routes, width], in the sorted order.
struct Grouped {
  Packed weights[2];     // gate and up, or down alone
  Array x;               // halves, on 16-byte boundaries: the tokens, or the hidden values
  Array out;             // the hidden values, or float32 zeros [tokens, whole panels of down]
  const int64_t* order;  // [routes]: token * top_k + choice, sorted by expert
  const int* starts;     // [experts + 1]: of each expert's routes in that order
  const float* scales;   // [tokens, top_k]. Null for gate and up
  int top_k;
  int tiles;   // at least as many as there are
  int rounds;  // the panels that a warp takes: one for gate and up

  GGUF_INLINE bool is_down() const { return scales; }
};

struct GroupedMemory {
  union {
    TileMemory tile;
    float4 ups[kGateWarps][kTileRoutes / kTileTokens][32];
  };
  // For down: each route's sums and its scale.
  alignas(16) float2* targets[kTileRoutes];
  float scales[kTileRoutes];
};

// Places in the sorted order. Without a count, there is no such tile.
struct Tile {
  int expert, first, count;
};

GGUF_INLINE Tile find_tile(const Grouped& p, int number) {
  __shared__ Tile found;
  const int last = p.weights[0].count;
  for (int base = 0; base < last && number >= 0; base += 32 * kTileWarps) {
    const int expert = base + threadIdx.x;
    const int first = p.starts[min(expert, last)], count = p.starts[min(expert + 1, last)] - first;
    const int tiles = cdiv(count, kTileRoutes);
    const Prefix prefix = prefix_in_block<kTileWarps>(tiles);
    if (const int index = number - prefix.before; 0 <= index && index < tiles) {
      const int each = cdiv(count, tiles * kPairRoutes) * kPairRoutes;
      found = {expert, first + index * each, min(each, count - index * each)};
    }
    number -= prefix.total;
  }
  __syncthreads();
  if (number >= 0) return {};
  return {make_uniform(found.expert), make_uniform(found.first), make_uniform(found.count)};
}

// Calls `f(n, column, routes)` for each of the tile's MMAs. The thread has that column and the
// next, of which the first `routes` are no padding. Only the last pair of MMAs has to check that.
template <class Function>
GGUF_INLINE void for_each_mma(const Tile& tile, Function f) {
  const int first = lane_anew() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kTileRoutes / kTileTokens; n += 2) {
    const int column = n * kTileTokens + first;
    if (n * kTileTokens >= tile.count) break;
    if ((n + 2) * kTileTokens <= tile.count) {
      f(n, column, 2), f(n + 1, column + kTileTokens, 2);
    } else {
      f(n, column, tile.count - column);
      f(n + 1, column + kTileTokens, tile.count - column - kTileTokens);
    }
  }
}

// The first four warps have panels of gate, and the others the same panels of up.
template <bool IsFloat16>
GGUF_INLINE void store_hidden(const Grouped& p, const Tile& tile, int panel, const TileSums& sums,
                              GroupedMemory& shared) {
  const bool is_up = make_uniform(warp()) >= kGateWarps;
  const float factor = get_weight_scale(p.weights[is_up], tile.expert);
  auto& ups = shared.ups[warp() % kGateWarps];
  __syncthreads();  // they take the slabs' place
  if (is_up) {
    for_each_mma(tile, [&](int n, int, int) {
      const float* up = sums.at[n];
      ups[n][lane()] = {up[0] * factor, up[2] * factor, up[1] * factor, up[3] * factor};
    });
  }
  __syncthreads();
  if (is_up || panel >= count_panels(p.weights[0])) return;
  for_each_mma(tile, [&](int n, int column, int routes) {
    const auto store = [&](int i, float first_up, float second_up) {
      const auto silu = [&](float sum) {
        return __fdividef(sum * factor, 1 + __expf(-sum * factor));
      };
      const uint32_t both = pack_halves<IsFloat16>(silu(sums.at[n][i]) * first_up,
                                                   silu(sums.at[n][i + 2]) * second_up);
      if (i >= routes) return;
      uint16_t* row = get_16bit_row(p.out, tile.first + column + i) + panel * kPanelRows;
      reinterpret_cast<uint32_t*>(row)[mma_group()] = both;
    };
    const float4 up = ups[n][lane()];
    store(0, up.x, up.y), store(1, up.z, up.w);
  });
}

// Each route is added to its token's sums where they lie, in L2. So it is never written out.
GGUF_INLINE void add_to_sums(const Grouped& p, const Tile& tile, int panel, const TileSums& sums,
                             const GroupedMemory& shared) {
  if (panel >= count_panels(p.weights[0])) return;
  const int64_t own = panel * (kPanelRows / 2) + mma_group();
  for_each_mma(tile, [&](int n, int column, int routes) {
    const auto targets = Two<float2*>::from(shared.targets + column);
    const auto scales = Two<float>::from(shared.scales + column);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 scaled = {sums.at[n][i] * scales.at[i], sums.at[n][i + 2] * scales.at[i]};
      if (i < routes) add_pair(targets.at[i] + own, scaled);
    }
  });
}

template <bool IsFloat16>
GGUF_INLINE void multiply_tile(const Grouped& p, const Tile& tile, int part,
                               GroupedMemory& shared) {
  const int warp = make_uniform(gpu::warp()), warps = p.is_down() ? kTileWarps : kGateWarps;
  const Packed& weight = p.weights[warp / warps];
  const int first = part * p.rounds * warps;
  const int rounds = min(p.rounds, cdiv(count_panels(p.weights[0]) - first, warps));
  TileProduct<IsFloat16> product(weight, tile.expert, tile.count, shared.tile);
  product.run(first + warp % warps, rounds, [&](int panel, const TileSums& sums) {
    p.is_down() ? add_to_sums(p, tile, panel, sums, shared)
                : store_hidden<IsFloat16>(p, tile, panel, sums, shared);
  });
}

// A thread block takes one tile, and a part of the rows. For gate and up, consecutive ones share a
// tile, and so their inputs. For down they share a part, which keeps few sums in use at a time.
extern "C" __global__ void __launch_bounds__(32 * kTileWarps, 1)
    grouped(const __grid_constant__ Grouped p) {
  GroupedMemory& shared = dynamic_shared<GroupedMemory>();
  const uint32_t parts = gridDim.x / p.tiles;
  wait_for_earlier_kernels();
  const Tile tile = find_tile(p, p.is_down() ? blockIdx.x % p.tiles : blockIdx.x / parts);
  if (!tile.count) return;
  if (threadIdx.x < kTileRoutes) {
    const uint32_t place = tile.first + min(int(threadIdx.x), tile.count - 1);
    const uint32_t route = p.order[place], token = route / p.top_k;
    shared.tile.inputs[threadIdx.x] =
        reinterpret_cast<const uint4*>(get_16bit_row(p.x, p.is_down() ? place : token));
    if (p.is_down()) {
      shared.targets[threadIdx.x] =
          static_cast<float2*>(p.out.data) + token * (p.out.outer_stride / 2);
      shared.scales[threadIdx.x] = p.scales[route] * get_weight_scale(p.weights[0], tile.expert);
    }
  }
  __syncthreads();
  const int part = p.is_down() ? blockIdx.x / p.tiles : blockIdx.x % parts;
  p.x.dtype == kFloat16 ? multiply_tile<true>(p, tile, part, shared)
                        : multiply_tile<false>(p, tile, part, shared);
}

REGISTER_KERNEL(grouped, sizeof(GroupedMemory));

}  // namespace gpu
