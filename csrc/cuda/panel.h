// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The geometry of a packed weight, and of the accumulators of a warp that multiplies by one panel.
#pragma once

#include "cuda/numbers.h"
#include "cuda/threads.h"

namespace gpu {

// The columns of an MMA's result.
constexpr int kTileTokens = 8;
// A mainloop advances in steps of this many chunks, which are whole blocks in every format.
constexpr int kStepChunks = 8;
// As a Packed's format: a row-major fp16 or bf16 matrix. `panel_bytes` is the size of 16 rows.
constexpr int kUnpacked = -1;

GGUF_INLINE int count_panels(const Packed& weight) { return cdiv(weight.rows, kPanelRows); }
GGUF_INLINE int count_chunks(const Packed& weight) { return int(weight.columns) / kChunk; }

GGUF_INLINE float get_weight_scale(const Packed& weight, int matrix) {
  return weight.factors ? weight.factors[matrix] : 1;
}

// A thread's accumulators. at[n][i] belongs to the panel's row 2g + i / 2 and to the token in
// column 8n + 2t + i % 2. So rows 2g and 2g + 1 of a panel are rows g and g + 8 of an MMA.
template <int Tiles>
struct Sums {
  float at[Tiles][4] = {};
};

}  // namespace gpu
