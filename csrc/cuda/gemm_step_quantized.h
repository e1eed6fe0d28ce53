// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The GEMM step of quantized weights. gemm_step.h describes the interface.
#pragma once

#include <type_traits>

#include "cuda/gemm_step.h"

namespace gpu {

// Their whole step is unrolled. In other formats, that would spill registers.
template <class Format>
constexpr bool kIsCommonFormat =
    std::is_same_v<Format, gguf::Q8_0> || std::is_same_v<Format, gguf::Q4_K> ||
    std::is_same_v<Format, gguf::Q5_K>;

// Quantized weights times int8 activations. For each group of weights,
//
//     sum((scale * q - offset) * x_scale * x) = scale * x_scale * (q . x) - offset * x_scale *
//     sum(x)
//
// The first term takes an int8 MMA for each group. The second is a [16, groups] by [groups, 8]
// product for the whole step, in tf32.
template <class Format>
struct QuantizedStep : PackedStep<Format> {
  using Block = PanelBlock<Format, true>;
  static constexpr int kBlockChunks = Format::kValues / kChunk;
  static constexpr int kGroups = kChunk / Format::kGroup;  // in a chunk
  // Quants of eight bits do not fit a signed byte, so they and their offset are lowered by 128.
  static constexpr uint32_t kShift = Format::kBits == 8 ? 128 : 0;
  static constexpr bool kHasOffset = !std::is_same_v<Format, gguf::Q8_0>;
  // An MMA starts from the bits of this float, whose lowest bit is worth 1, so its integer result
  // is also the float kMagic + dot. Dots stay under 2^20.
  static constexpr float kMagic = 0x1.8p23f;

  template <int Tiles>
  struct Inputs {
    const Q8Tile* tiles;
    int tiles_per_step;
    uint32_t quants_offset, sums_offset, scales_offsets[2];  // bytes from a step's first tile

    GGUF_INLINE Inputs(const Activations& x, TokenRows rows, int head)
        : tiles(x.quantized + head * cdiv(x.chunks_per_head, kStepChunks) * x.num_tiles),
          tiles_per_step(x.num_tiles) {
      const auto get_offset = [](uint32_t row, uint32_t field_offset, uint32_t row_bytes) {
        return row / kTileTokens * uint32_t{sizeof(Q8Tile)} + field_offset +
               row % kTileTokens * row_bytes;
      };
      quants_offset = get_offset(rows.operand, 16 * thread_in_group(), 64);
      sums_offset = quants_offset + offsetof(Q8Tile, sums);
      for (int i = 0; i < 2; ++i) {
        scales_offsets[i] = get_offset(rows.result[i], offsetof(Q8Tile, scales), 32);
      }
    }

    template <class T>
    GGUF_INLINE const T* get_pointer(int step, int tile, uint32_t offset) const {
      const uint8_t* first = reinterpret_cast<const uint8_t*>(tiles + step * tiles_per_step);
      return reinterpret_cast<const T*>(first + offset + tile * sizeof(Q8Tile));
    }
  };

  // A thread's activations of one tile, for a segment of a step.
  template <int Chunks>
  struct Segment {
    struct alignas(4 * Chunks) Scales {
      float at[Chunks];
    };
    uint4 quants[Chunks / 2];
    Scales scales[2];  // of columns 2t and 2t + 1

    template <class Source>
    GGUF_INLINE void load(const Source& inputs, int step, int tile, uint32_t first_chunk) {
      const uint4* pairs = inputs.template get_pointer<uint4>(step, tile, inputs.quants_offset);
#pragma unroll
      for (int i = 0; i < Chunks / 2; ++i) quants[i] = pairs[32 * (first_chunk / 2 + i)];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t offset = inputs.scales_offsets[i];
        scales[i] = inputs.template get_pointer<Scales>(step, tile, offset)[first_chunk / Chunks];
      }
    }
    GGUF_INLINE uint2 get_quants(int chunk) const {
      const uint4 pair = quants[chunk / 2];
      return chunk % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y};
    }
  };

  GGUF_INLINE static Block get_block(const uint8_t* stage, const uint32_t* grid, uint32_t chunk) {
    return {stage + chunk / kBlockChunks * Block::kBytes, grid, mma_group()};
  }

  // The four threads of a group share two rows, so thread t decodes only chunks t and t + 4.
  GGUF_INLINE static gguf::Affine<Floats> decode_affine(const uint8_t* stage, const uint32_t* grid,
                                                        int half, int group, int num_chunks) {
    const uint32_t chunk = 4 * half + thread_in_group();
    auto affine =
        Format::affine(get_block(stage, grid, chunk), chunk % kBlockChunks * kGroups + group);
    if (kShift) affine.offset = affine.offset - affine.scale * kShift;
    // Beyond a short step, the stage holds stale bytes.
    if (kBlockChunks < kStepChunks && int(chunk) >= num_chunks) affine = {0.0f, 0.0f};
    return affine;
  }

  // accumulators -= offsets times sums. Each operand is split into two tf32 numbers, and the
  // product of the two small parts is dropped, which leaves a relative error under 2^-20.
  GGUF_INLINE static void subtract_offsets(Floats first, Floats second, float2 sums,
                                           float (&accumulators)[4]) {
    const auto high = [](float x) { return __float_as_uint(x) & 0xffffe000u; };
    const auto low = [&](float x) { return __float_as_uint(x - __uint_as_float(high(x))); };
    const uint32_t a_high[] = {high(first.at[0]), high(first.at[1]), high(second.at[0]),
                               high(second.at[1])};
    const uint32_t a_low[] = {low(first.at[0]), low(first.at[1]), low(second.at[0]),
                              low(second.at[1])};
    const uint2 b_high = {high(-sums.x), high(-sums.y)};
    float product[4] = {};  // separate, since tensor cores truncate their accumulators
    mma_tf32(product, a_low, b_high);
    mma_tf32(product, a_high, {low(-sums.x), low(-sums.y)});
    mma_tf32(product, a_high, b_high);
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulators[i] += product[i];
  }

  // `affines` are the thread's own, of the half step that holds the segment.
  template <int Chunks, int Tiles>
  GGUF_INLINE static void accumulate_segment(const uint8_t* stage, const uint32_t* grid,
                                             uint32_t segment,
                                             const gguf::Affine<Floats> (&affines)[kGroups],
                                             const Segment<Chunks> (&operands)[Tiles],
                                             Sums<Tiles>& sums) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      const uint32_t chunk = Chunks * segment + i;
      const int t = thread_in_group(), first_group = chunk % kBlockChunks * kGroups;
      const Block block = get_block(stage, grid, chunk);
      const Words low = Format::quants(block, first_group, t) ^ kShift * gguf::kEachByte;
      const Words high = (kGroups == 1 ? Format::quants(block, first_group, t | 4)
                                       : Format::quants(block, first_group + 1, t)) ^
                         kShift * gguf::kEachByte;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Floats own_scale = affines[group].scale;
        const Floats scale = {__shfl_sync(kFullWarpMask, own_scale.at[0], chunk % 4, 4),
                              __shfl_sync(kFullWarpMask, own_scale.at[1], chunk % 4, 4)};
        // Exact, since no format's scale has more than 22 significant bits.
        const Floats bias = scale * -kMagic;
        const Words left = group == 0 ? low : 0, right = group == kGroups - 1 ? high : 0;
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          const int start = __float_as_uint(kMagic);
          int dots[] = {start, start, start, start};
          mma_int8(dots, {left.at[0], left.at[1], right.at[0], right.at[1]},
                   operands[tile].get_quants(i));
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const float scaled = fmaf(__uint_as_float(dots[j]), scale.at[j / 2], bias.at[j / 2]);
            sums.at[tile][j] = fmaf(scaled, operands[tile].scales[j % 2].at[i], sums.at[tile][j]);
          }
        }
      }
    }
  }

  // `num_chunks` counts from the step's start to the panel's end.
  template <int Tiles, class Acquire>
  GGUF_INLINE static void accumulate(Acquire acquire, const uint32_t* grid, int num_chunks,
                                     const Inputs<Tiles>& inputs, int step, Sums<Tiles>& sums) {
    // The registers hold a whole step of one tile, but only a segment of several. The formats with
    // 7-bit quants need theirs for grid lookups.
    constexpr int kSegmentChunks = Format::kBits == 7 || (Tiles > 1 && kGroups == 2) ? 2 : 4;
    constexpr bool kHoldsStep = Tiles == 1 && kSegmentChunks == 4;
    Segment<kSegmentChunks> operands[Tiles], next_operands;
    float4 input_sums[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      operands[tile].load(inputs, step, tile, 0);
      if (kHasOffset) {
        input_sums[tile] = *inputs.template get_pointer<float4>(step, tile, inputs.sums_offset);
      }
    }
    if (kHoldsStep) next_operands.load(inputs, step, 0, kSegmentChunks);
    const uint8_t* stage = acquire();
    gguf::Affine<Floats> affines[2][kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      affines[i / kGroups][i % kGroups] =
          decode_affine(stage, grid, i / kGroups, i % kGroups, num_chunks);
    }
    if constexpr (kHasOffset) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const auto [x, y, z, w] = input_sums[tile];
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const float2 group_sums = kGroups == 1 ? float2{x + y, z + w}
                                    : group == 0 ? float2{x, z}
                                                 : float2{y, w};
          subtract_offsets(affines[0][group].offset, affines[1][group].offset, group_sums,
                           sums.at[tile]);
        }
      }
    }
    constexpr int kUnroll = Tiles == 1 && kIsCommonFormat<Format> ? 2 : 1;
#pragma unroll kUnroll
    for (uint32_t segment = 0; segment < kStepChunks / kSegmentChunks; ++segment) {
      if (segment * kSegmentChunks == 4) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) affines[0][group] = affines[1][group];
        if (kHoldsStep) operands[0] = next_operands;
      }
      if (!kHoldsStep && segment > 0) {
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          operands[tile].load(inputs, step, tile, segment * kSegmentChunks);
        }
      }
      accumulate_segment(stage, grid, segment, affines[0], operands, sums);
    }
  }
};

}  // namespace gpu
