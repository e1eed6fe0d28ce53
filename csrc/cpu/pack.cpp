// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Reorders a file's rows into panels. vllm/kernels/gguf/panels.py draws the layout, and does the
// same with torch on a GPU.
#include "cpu/tile.h"

using namespace cpu;

Status pack_panels(const uint8_t* rows, int64_t row_stride, int64_t block_bytes, int64_t tail_at,
                   uint8_t* panels, int64_t num_panels, int64_t panel_bytes) {
  const int64_t num_blocks = panel_bytes / (block_bytes * kPanelRows);
  const int64_t tail_bytes = block_bytes % 4, words_at = tail_at == 0 ? tail_bytes : 0;
  for (int64_t panel = 0; panel < num_panels; ++panel) {
    for (int64_t block = 0; block < num_blocks; ++block) {
      const uint8_t* from = rows + panel * kPanelRows * row_stride + block * block_bytes;
      for (int64_t word = 0; word < block_bytes / 4; ++word) {
#pragma GCC unroll 16
        for (int row = 0; row < kPanelRows; ++row, panels += 4) {
          std::memcpy(panels, from + row * row_stride + words_at + 4 * word, 4);
        }
      }
      for (int row = 0; row < kPanelRows && tail_bytes; ++row) {
        const uint8_t* tail = from + row * row_stride + tail_at;
        *panels++ = tail[0];
        if (tail_bytes == 2) *panels++ = tail[1];
      }
    }
  }
  return kOk;
}
