// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The matrix product that attention and the indexer share.
//
// All heads of a token read the same keys. So queries are transposed to put one head in each
// lane of a vector, and each element of a key is broadcast to all lanes. Keys can then stay in
// the order that the cache has, and a dot product needs no sum across lanes.
#pragma once

#include "cpu/array.h"

namespace cpu {

// A band is as many heads as fill two vectors. This holds one number for each of them.
struct Band {
  Floats part[2];
};
constexpr int kBandHeads = 2 * kLanes;
constexpr int kKeysPerStep = 48;  // keys that are converted to float32 and multiplied together

// add_product for a fixed number of rows, whose sums stay in registers.
template <int Rows>
INLINE void add_rows(const float* a, int64_t row_stride, int64_t depth_stride, const Band* b,
                     int64_t depth, Band* c) {
  Floats first[Rows], second[Rows];
#pragma GCC unroll 6
  for (int m = 0; m < Rows; ++m) first[m] = c[m].part[0], second[m] = c[m].part[1];
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
    for (int m = 0; m < Rows; ++m) {
      const float factor = a[m * row_stride + k * depth_stride];
      first[m] += b[k].part[0] * factor;
      second[m] += b[k].part[1] * factor;
    }
  }
#pragma GCC unroll 6
  for (int m = 0; m < Rows; ++m) c[m].part[0] = first[m], c[m].part[1] = second[m];
}

// c[m] += the sum over k of a[m, k] * b[k], for a [rows, depth], b [depth] and c [rows].
// Six rows at a time make twelve vectors of sums, which fit in AVX2's sixteen registers.
INLINE void add_product(const float* a, int64_t row_stride, int64_t depth_stride, const Band* b,
                        int64_t rows, int64_t depth, Band* c) {
  int64_t m = 0;
  for (; m + 6 <= rows; m += 6) {
    add_rows<6>(a + m * row_stride, row_stride, depth_stride, b, depth, c + m);
  }
  for (; m < rows; ++m) {
    add_rows<1>(a + m * row_stride, row_stride, depth_stride, b, depth, c + m);
  }
}

INLINE float& lane_of(Band& band, int head) { return reinterpret_cast<float*>(&band)[head]; }

// Transposes one band of q [num_tokens, num_heads, width] into to[width], times `scale`.
// Lanes past the last head become zero. `row` is scratch memory for `width` floats.
inline void read_band(const Array& q, int64_t token, int64_t band, float scale, float* row,
                      Band* to) {
  const int heads = std::min<int64_t>(kBandHeads, q.inner - band * kBandHeads);
  if (heads < kBandHeads) std::fill_n(to, q.width, Band{});
  for (int head = 0; head < heads; ++head) {
    read_floats(address(q, token, band * kBandHeads + head), q.dtype, q.width, row);
    for (int64_t i = 0; i < q.width; ++i) lane_of(to[i], head) = row[i] * scale;
  }
}

// The row of a paged cache, [blocks, block size, width], at a position of a token's context.
INLINE const char* cached_row(const Array& cache, const Context& context, int64_t token,
                              int32_t position) {
  const int32_t* blocks =
      context.block_table + context.requests[token] * context.block_table_stride;
  const int32_t block_size = cache.inner;
  return address(cache, blocks[position / block_size], position % block_size);
}

}  // namespace cpu
