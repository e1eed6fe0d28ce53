// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The tensors that kernels take. vllm/kernels/common/native.py mirrors these structs.
#pragma once

#include <cstdint>

// kBytes is for a cache of fp8 rows; see cpu/fp8_row.h.
enum Dtype : int64_t { kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2, kBytes = 3 };

// A strided array, [outer, inner, width]. Strides count elements, and the last axis is dense.
// A matrix [outer, width] has an inner size of 1.
struct Array {
  void* data;
  Dtype dtype;
  int64_t outer, inner, width;
  int64_t outer_stride, inner_stride;
};

// A stack of matrices, [count, rows, columns], in the panels that
// vllm/kernels/gguf/panels.py draws. A single matrix has a count of 1.
struct Packed {
  const uint8_t* data;  // [count, panels, panel_bytes], with a panel for each 16 rows
  int64_t format;       // the kId of a format in gguf/formats.h
  int64_t count, rows, columns;
  int64_t panel_bytes;
  const uint32_t* grid;  // the format's table of values, or null if it has none
  const float* factors;  // [count]: products with each matrix are multiplied by these. Or null
};

constexpr int kPanelRows = 16;
// A chunk is this many consecutive activations of a token, rounded to int8 with one scale.
constexpr int kChunk = 32;
// Attention's log-sum over no rows. Unlike minus infinity, it makes no NaN in a merge.
constexpr float kEmptyLogSum = -1e30f;
