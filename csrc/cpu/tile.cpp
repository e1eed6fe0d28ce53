// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Rounds activations into tiles, and picks the loops for a format. tile.h explains the scheme.
#include "cpu/tile.h"

#include "cpu/sweep.h"

namespace cpu {
namespace {

void quantize(const FloatChunk& from, ByteChunk& to) {
  constexpr int kVectors = kChunk / kLanes;
  Floats values[kVectors], sizes{}, poison{};
  for (int i = 0; i < kVectors; ++i) {
    values[i] = load<Floats>(from.values + i * kLanes);
    sizes = maximum(sizes, (Floats)((Words)values[i] & 0x7fffffffu));
    // Zero if all values are finite, and otherwise NaN. It is added to the scale, since rounding
    // to bytes would hide a NaN or an infinity.
    poison += values[i] * 0.0f;
  }
  float largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, sizes[lane]);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  to.scale = largest / 127 + sum_lanes(poison);

  Floats sums[2] = {};
  alignas(64) int32_t rounded[kChunk];
  for (int i = 0; i < kVectors; ++i) {
    const Floats shifted = values[i] * inverse + kRounder;
    sums[2 * i / kVectors] += shifted - kRounder;
    store(rounded + i * kLanes, shifted);
  }
  int8_t bytes[kChunk];
  for (int i = 0; i < kChunk; ++i) bytes[i] = static_cast<int8_t>(rounded[i]);
  std::memcpy(to.words, bytes, kChunk);
  const float halves[] = {sum_lanes(sums[0]), sum_lanes(sums[1])};
  for (int i = 0; i < 2; ++i) {
    to.half_sums[i] = halves[i] * to.scale;
    const float shifted = halves[i] + kRounder;  // unlike a cast, this may meet a NaN
    to.byte_sums[i] = static_cast<int16_t>(4 * load<uint32_t>(&shifted));
  }
  to.sum = to.half_sums[0] + to.half_sums[1];
}

}  // namespace

Multiplier::Multiplier(const Packed& weight) : weight_(weight) {
  gguf::AllFormats::visit(weight.format, [this](auto format) {
    quantized_ = gguf::kIsQuantized<decltype(format)>;
    multiply_ = Sweep<decltype(format)>::multiply;
  });
}

int64_t Multiplier::token_bytes() const {
  const int64_t chunks = divide_up(weight_.columns, kChunk);
  return chunks * (quantized_ ? sizeof(ByteChunk) : sizeof(FloatChunk));
}

void Multiplier::fill(Tile tile, int token, const char* row, Dtype dtype) const {
  for (int64_t column = 0; column < weight_.columns; column += kChunk) {
    FloatChunk chunk;
    const char* from = row + column * element_bytes(dtype);
    if (column + kChunk <= weight_.columns) {
      read_floats(from, dtype, kChunk, chunk.values);
    } else {
      chunk = {};
      read_floats(from, dtype, weight_.columns - column, chunk.values);
    }
    const int64_t index = column / kChunk * tile.num_tokens + token;
    if (quantized_) {
      quantize(chunk, reinterpret_cast<ByteChunk*>(tile.data)[index]);
    } else {
      reinterpret_cast<FloatChunk*>(tile.data)[index] = chunk;
    }
  }
}

}  // namespace cpu
