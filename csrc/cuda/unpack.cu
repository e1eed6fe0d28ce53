// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

#include "cuda/launch.h"
#include "cuda/unpack.h"

namespace gpu {

// A warp takes four chunks of a panel: one in each thread of a quad.
extern "C" __global__ void __launch_bounds__(32 * kUnpackWarps)
    unpack(const __grid_constant__ Unpack p) {
  // They pass through here, so that the stores fill whole lines.
  __shared__ uint4 tiles[kUnpackWarps][2][32][5];
  const int chunks = count_chunks(p.weight), each_panel = cdiv(chunks, 4);
  const int job = blockIdx.x * kUnpackWarps + make_uniform(warp());
  const int panel = job / each_panel, first = job % each_panel * 4;
  wait_for_earlier_kernels();
  if (panel * kPanelRows >= p.out.outer) return;

  auto& tile = tiles[warp()];
  const uint8_t* blocks = p.weight.data + (p.first_panel + panel) * p.weight.panel_bytes;
  const float factor = get_weight_scale(p.weight, (p.first_panel + panel) / count_panels(p.weight));
  Floats values[kChunk];
  gguf::AllFormats::visit(make_uniform(p.weight.format), [&](auto format) {
    if constexpr (kUnpacks<decltype(format)>) {
      unpack_chunk<PanelBlock<decltype(format)>>(blocks, p.weight.grid,
                                                 min(first + thread_in_group(), chunks - 1),
                                                 mma_group(), [&](int w, const Floats(&four)[4]) {
#pragma unroll
                                                   for (int i = 0; i < 4; ++i)
                                                     values[4 * w + i] = four[i];
                                                 });
    }
  });
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    const auto pair = [&](int n) {
      const Floats* two = values + 8 * (i / 2) + 2 * n;
      const float low = two[0].at[i % 2] * factor, high = two[1].at[i % 2] * factor;
      return p.out.dtype == kFloat16 ? pack_halves<true>(low, high) : pack_halves<false>(low, high);
    };
    tile[i % 2][lane()][i / 2] = {pair(0), pair(1), pair(2), pair(3)};
  }
  __syncwarp();
  const int r = lane() / 16, t = lane() / 4 % 4;
  if (first + t >= chunks) return;
#pragma unroll
  for (int g = 0; g < kPanelRows / 2; ++g) {
    uint16_t* row = get_16bit_row(p.out, panel * kPanelRows + 2 * g + r);
    reinterpret_cast<uint4*>(row)[4 * first + lane() % 16] = tile[r][4 * g + t][lane() % 4];
  }
}

REGISTER_KERNEL(unpack, 0);

}  // namespace gpu
