// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The GEMM steps of float weights, packed or row-major. gemm_step.h describes the interface.
#pragma once

#include <type_traits>

#include "cuda/gemm_step.h"

namespace gpu {

// Float weights take 16-bit MMAs, with activations that are not quantized. Thread t of a group
// takes columns 8t to 8t + 7 of each chunk, of the weights and the activations alike.
// `Loader::load<IsFloat16>(stage, chunk)` returns those of the thread's two rows.
template <class Loader, int Chunks>
struct FloatStep {
  template <int Tiles>
  struct Inputs {
    const uint4* rows[Tiles];
    bool is_float16;

    GGUF_INLINE Inputs(const Activations& x, TokenRows tokens, int head)
        : is_float16(x.unquantized.dtype == kFloat16) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const int row = min(int(tokens.operand) + tile * kTileTokens, int(x.unquantized.outer) - 1);
        rows[tile] = reinterpret_cast<const uint4*>(get_16bit_row(x.unquantized, row)) +
                     head * x.chunks_per_head * 4 + thread_in_group();
      }
    }
  };

  template <int Tiles, class Acquire>
  GGUF_INLINE static void accumulate(Acquire acquire, const uint32_t*, int num_chunks,
                                     const Inputs<Tiles>& inputs, int step, Sums<Tiles>& sums) {
    constexpr int kUnroll = 4;
#pragma unroll 1
    for (int first = 0; first < min(Chunks, num_chunks); first += kUnroll) {
      // Beyond a short step, the last chunk is multiplied by zeros.
      uint4 operands[kUnroll][Tiles] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          if (first + i < num_chunks) {
            operands[i][tile] = inputs.rows[tile][(step * Chunks + first + i) * 4];
          }
        }
      }
      const uint8_t* stage = acquire();
      const auto multiply = [&](auto is_float16) {
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
          const Rows<uint4> rows =
              Loader::template load<is_float16.value>(stage, min(first + i, num_chunks - 1));
          const uint4 a = rows.at[0], b = rows.at[1];
#pragma unroll
          for (int tile = 0; tile < Tiles; ++tile) {
            const uint4 x = operands[i][tile];
            mma_16bit<is_float16.value>(sums.at[tile], {a.x, b.x, a.y, b.y}, {x.x, x.y});
            mma_16bit<is_float16.value>(sums.at[tile], {a.z, b.z, a.w, b.w}, {x.z, x.w});
          }
        }
      };
      inputs.is_float16 ? multiply(std::true_type{}) : multiply(std::false_type{});
    }
  }
};

// Weights are rounded to the activations' type. That is exact for F8_E4M3.
template <class Format, int Chunks>
struct PackedFloatStep : PackedStep<Format, Chunks>,
                         FloatStep<PackedFloatStep<Format, Chunks>, Chunks> {
  template <bool IsFloat16>
  GGUF_INLINE static Rows<uint4> load(const uint8_t* stage, int chunk) {
    using Block = PanelBlock<Format, true>;
    // Advanced by a quarter for each t, the block starts with the thread's own columns.
    const Block block{stage + (4 * chunk + thread_in_group()) * (Block::kBytes / 4), nullptr,
                      mma_group()};
    const auto pair = [&](int i, int row) {
      if constexpr (std::is_same_v<Format, std::conditional_t<IsFloat16, gguf::F16, gguf::BF16>>) {
        return block.word(i / 2).at[row];
      } else {
        return pack_halves<IsFloat16>(Format::value(block, i).at[row],
                                      Format::value(block, i + 1).at[row]);
      }
    };
    const auto eight = [&](int row) {
      return uint4{pair(0, row), pair(2, row), pair(4, row), pair(6, row)};
    };
    return {eight(0), eight(1)};
  }
};

// A row-major fp16 or bf16 matrix. Stale rows beyond its end reach only their own results.
struct UnpackedStep : FloatStep<UnpackedStep, 4> {
  static constexpr int kChunks = 4, kRowBytes = 2 * kChunks * kChunk;
  // The padding puts the rows of two neighbouring groups in different banks.
  static constexpr int kRowStride = kRowBytes + 32, kStageBytes = kPanelRows * kRowStride;

  GGUF_INLINE static void start_copy(const PanelView& panel, int step, CopyBarrier* barrier,
                                     uint8_t* stage) {
    // The rows are too short for a bulk copy each. Half a warp copies one.
    const int source_stride = panel.num_bytes / kPanelRows, column = lane() % 16 * 16;
    const int offset = step * kRowBytes + column;
#pragma unroll 1
    for (int row = lane() / 16; row < panel.num_rows && offset < source_stride; row += 2) {
      const uint8_t* source = panel.data + row * source_stride + offset;
      gpu::start_copy(stage + row * kRowStride + column, source, true);
    }
    track_copies(barrier);
  }

  GGUF_INLINE static void prefetch_steps(const PanelView& panel, int begin, int end) {
    const int row_bytes = panel.num_bytes / kPanelRows, offset = begin * kRowBytes;
#pragma unroll 1
    for (int row = 0; row < panel.num_rows; ++row) {
      prefetch(panel.data + row * row_bytes + offset, min(end * kRowBytes, row_bytes) - offset);
    }
  }

  template <bool IsFloat16>
  GGUF_INLINE static Rows<uint4> load(const uint8_t* stage, int chunk) {
    const uint8_t* first =
        stage + 2 * mma_group() * kRowStride + 64 * chunk + 16 * thread_in_group();
    return {*reinterpret_cast<const uint4*>(first),
            *reinterpret_cast<const uint4*>(first + kRowStride)};
  }
};

}  // namespace gpu
