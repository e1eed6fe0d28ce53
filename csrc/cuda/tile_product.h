// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// One expert's weights times a tile of its routes. Each of eight warps takes a panel.
//
// In a step, a warp unpacks 256 columns of its panel into registers, where they are the rows of
// 16 MMAs. The routes, which are the MMAs' columns, then pass by in slabs. Both are copied into
// shared memory during the MMAs before them. Thread t of a quad takes columns 64t to 64t + 63 of
// the step, of weights and routes alike, so it decodes only two chunks' scales.
#pragma once

#include "cuda/unpack.h"

namespace gpu {

constexpr int kTileWarps = 8;
// A tile's routes are padded only to whole pairs of MMAs.
constexpr int kPairRoutes = 2 * kTileTokens, kSlabPairs = 3, kSlabs = 4;
constexpr int kSlabRoutes = kSlabPairs * kPairRoutes, kTileRoutes = kSlabs * kSlabRoutes;
constexpr int kStepMmas = kStepChunks * kChunk / 16;

// A route's step in shared memory, in units of 16 bytes. Each quarter is padded, so that eight
// neighbouring lanes reach all banks.
constexpr int kQuarterSize = 9, kRouteSize = 4 * kQuarterSize;

// Of a panel's step, in whole copies by a warp. Q8_0 is the widest.
constexpr int kWeightBytes = 9 * 16 * 32;
static_assert(kWeightBytes >= kStepChunks * PanelBlock<gguf::Q8_0>::kBytes);

// Neighbours in an array, read by one load.
template <class T>
struct alignas(2 * sizeof(T)) Two {
  T at[2];

  GGUF_INLINE static Two from(const T* first) { return *reinterpret_cast<const Two*>(first); }
};

struct TileMemory {
  using Slab = uint4[kSlabRoutes * kRouteSize];
  Slab slabs[2];
  uint4 weights[kTileWarps][kWeightBytes / 16];
  // Each route's row of halves. Padding repeats the last.
  alignas(16) const uint4* inputs[kTileRoutes];
  // Of each warp's weights. Registers would be too few.
  struct alignas(16) Source {
    const uint8_t* matrix;
    uint32_t panel_bytes, step_bytes, last_panel;
  } sources[kTileWarps];
};

using TileSums = Sums<kTileRoutes / kTileTokens>;
using StepWeights = uint32_t[kStepMmas][4];

// In these formats, a thread's two chunks share their words. The others keep the code short.
template <class Format>
constexpr int kChunksTogether =
    std::is_same_v<Format, gguf::Q4_K> || std::is_same_v<Format, gguf::Q5_K> ? 2 : 1;

template <bool IsFloat16>
class TileProduct {
 public:
  // `shared.inputs` has been written for `count` routes, and a barrier has followed.
  GGUF_INLINE TileProduct(const Packed& weight, int expert, int count, TileMemory& shared)
      : weight_(weight), count_(count), shared_(shared) {
    if (lane() == 0) {
      const uint32_t panels = count_panels(weight), bytes = weight.panel_bytes;
      shared.sources[warp()] = {weight.data + uint64_t{bytes} * panels * expert, bytes,
                                bytes * kStepChunks / count_chunks(weight), panels - 1};
    }
    __syncwarp();
  }

  // Multiplies `rounds` panels, which are kTileWarps apart. Calls `finish(panel, sums)` after each.
  // A panel beyond the matrix repeats the last.
  template <class Finish>
  GGUF_INLINE void run(int panel, int rounds, Finish finish) {
    const int steps = cdiv(count_chunks(weight_), kStepChunks);
    start_weights(panel, 0);
    close_copy_group();
    start_slab(0, 0);
    close_copy_group();
#pragma unroll 1
    for (; rounds; --rounds, panel += kTileWarps) {
      TileSums sums;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int next = step + 1 < steps ? step + 1 : 0;
        const bool has_next = next || rounds > 1;
        StepWeights weights;
        wait_for_copies<1>();
        __syncwarp();
        unpack_step(weights);
        __syncwarp();
        if (has_next) start_weights(next ? panel : panel + kTileWarps, next);
        close_copy_group();
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          slab ? wait_for_copies<0>() : wait_for_copies<1>();
          __syncthreads();  // the slab has arrived, and the other one has been used
          const TileMemory::Slab& routes = shared_.slabs[loading_];
          loading_ ^= 1;
          const bool is_last = slab + 1 == kSlabs || (slab + 1) * kSlabRoutes >= count_;
          if (!is_last || has_next) start_slab(is_last ? next : step, is_last ? 0 : slab + 1);
          close_copy_group();
          multiply(weights, routes, slab, sums);
          if (is_last) break;
        }
      }
      finish(panel, sums);
    }
  }

 private:
  // Past a row's end, weights and inputs are zeros.
  GGUF_INLINE void start_weights(int panel, int step) {
    const auto [matrix, panel_bytes, step_bytes, last_panel] = shared_.sources[warp()];
    const uint32_t first = step * step_bytes + 16 * lane();
    const uint8_t* from = matrix + uint64_t{panel_bytes} * min(uint32_t(panel), last_panel) + first;
    const int left = min(panel_bytes - step * step_bytes, step_bytes) - 16 * lane();
    uint4* to = shared_.weights[warp()] + lane();
#pragma unroll
    for (int at = 0; at < kWeightBytes; at += 16 * 32) {
      if (at == kWeightBytes * 2 / 3 && step_bytes <= at) break;
      start_copy(to + at / 16, from + at, at < left);
    }
  }

  // A warp copies two routes of each pair.
  GGUF_INLINE void start_slab(int step, int slab) {
    const uint32_t column = 32 * step + lane();
    uint4* to = shared_.slabs[loading_] + copies_to_;
#pragma unroll
    for (int pair = 0; pair < kSlabPairs; ++pair) {
      const int first = slab * kSlabRoutes + pair * kPairRoutes;
      const auto inputs = Two<const uint4*>::from(shared_.inputs + first + 2 * warp());
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        start_copy(to + (pair * kPairRoutes + i) * kRouteSize, inputs.at[i] + column,
                   column < columns_ && first < count_);
      }
    }
  }

  GGUF_INLINE void unpack_step(StepWeights& weights) const {
    const uint8_t* blocks = reinterpret_cast<const uint8_t*>(shared_.weights[warp()]);
    const uint32_t me = lane_anew();
    gguf::AllFormats::visit(format_, [&](auto format) {
      using Format = decltype(format);
      if constexpr (kUnpacks<Format>) {
#pragma unroll kChunksTogether < Format>
        for (int chunk = 0; chunk < 2; ++chunk) {
          unpack_chunk<PanelBlock<Format, true>>(
              blocks, weight_.grid, me % 4 * 2 + chunk, me / 4, [&](int w, const Floats(&four)[4]) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                  // A loop cannot index registers, so the first chunk moves down for the second.
                  uint32_t& upper = weights[kStepMmas / 2 + w][i];
                  weights[w][i] = chunk ? upper : 0;
                  upper = pack_halves<IsFloat16>(four[i / 2 * 2].at[i % 2],
                                                 four[i / 2 * 2 + 1].at[i % 2]);
                }
              });
        }
      }
    });
  }

  GGUF_INLINE void multiply(const StepWeights& weights, const TileMemory::Slab& routes, int slab,
                            TileSums& sums) const {
#pragma unroll
    for (int pair = 0; pair < kSlabPairs; ++pair) {
      if (pair && slab * kSlabRoutes + pair * kPairRoutes >= count_) break;
#pragma unroll
      for (int i = 0; i < kStepMmas / 2; ++i) {
#pragma unroll
        for (int n = 2 * pair; n < 2 * pair + 2; ++n) {
          const uint4 eight = routes[reads_from_ + n * kTileTokens * kRouteSize + i];
          auto& sum = sums.at[slab * 2 * kSlabPairs + n];
          mma_16bit<IsFloat16>(sum, weights[2 * i], {eight.x, eight.y});
          mma_16bit<IsFloat16>(sum, weights[2 * i + 1], {eight.z, eight.w});
        }
      }
    }
  }

  const Packed& weight_;
  const int count_;
  TileMemory& shared_;
  // Through `uniform`, these stay in registers, and are not computed again in each step.
  const int format_ = make_uniform(weight_.format);
  const uint32_t columns_ = make_uniform(weight_.columns / 8);  // in units of 16 bytes
  const int copies_to_ = 2 * warp() * kRouteSize + lane_anew() / 8 * kQuarterSize + lane() % 8;
  const int reads_from_ = lane_anew() * kQuarterSize;
  int loading_ = 0;  // the slab that was started last
};

}  // namespace gpu
