// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Split-KV MLA for decode, sparse or dense. A thread block takes one split of one token's rows,
// with a team of four warps for each 8 heads. The rows pass through a cp.async pipeline that all
// teams share.

#include "cuda/attend_partials.h"
#include "cuda/attend_rows.h"
#include "cuda/launch.h"

namespace gpu {

constexpr int kTeamThreads = 32 * kAttendWarps, kMaxAttendTeams = 4, kMaxAttendStages = 5;
// Row addresses are looked up for this many rows at a time.
constexpr int kLookupRows = 2 * kTeamThreads;
// While a block waits for its indices, its unused stages hold this much of the block table.
constexpr int kMaxStagedBlockIds = 2048;
static_assert(kMaxStagedBlockIds * sizeof(int) <= kStageRows * kFp8RowBytes);

struct AttendParams {
  PagedKvCache cache;
  AttentionPartials partials;
  // fp16 or bf16, [dcp_size * num_tokens, query_stride]. A head has kLatent columns of q_nope, and
  // the last kRope of its q_head_dim columns of q_pe, before RoPE.
  const uint16_t* q_nope;
  const uint16_t* q_pe;
  const int* topk_indices;  // [num_tokens, indices_stride]: positions, or -1. Null if dense
  const int* topk_counts;   // [cache.num_tokens]: the length of each list, for sparse DCP. Or null
  Rope rope;                // interleaved
  int query_stride, q_head_dim, indices_stride;
  int splits_per_rank;  // for DCP
  int num_head_blocks;  // thread blocks per split
  int num_stages;       // from 2 to kMaxAttendStages
  // Whether the preceding kernel writes topk_indices. Without DCP, that kernel selects all of a
  // context of at most top_k positions, in order.
  int has_pending_indices;
  int is_float16, is_fp8;
  float sm_scale;
};

// Dynamic shared memory holds this, then a TeamScores for each team, then num_stages stages. For
// an fp8 cache, one more `Stage` comes before those, for the dequantized rows.
struct AttendSharedMemory {
  // A ring buffer, by the row's index in the split. Null for a masked row.
  alignas(16) const uint8_t* row_addresses[2 * kLookupRows];
};

struct AttendWork {
  Split split;
  int record, query_row;
  const int* block_table;
  const int* indices;  // null if row i is position i
};

GGUF_INLINE AttendWork get_attend_work(const AttendParams& p, uint32_t split_index) {
  const AttentionPartials& partials = p.partials;
  AttendWork work = {};
  Split& split = work.split;
  if (partials.mode == kProportionalSplits) {
    split =
        SequenceSplitter<kStageRows>(p.cache.seq_lens, p.cache.num_tokens, 0, partials.num_splits)
            .find_split(split_index);
  } else {
    split.token = split_index / partials.num_splits;
    split.index = split_index % partials.num_splits;
    split.seq_len = p.cache.load_seq_len(split.token);
  }
  work.block_table = p.cache.load_block_table(split.token);
  work.record = split_index, work.query_row = split.token;
  if (partials.mode == kUniformSplits) split.count = partials.count_uniform_splits(split.seq_len);
  if (partials.mode == kDcpSplits) {
    work.record = split.index * partials.num_tokens + split.token;
    work.query_row += split.index / p.splits_per_rank * partials.num_tokens;
    split.index %= p.splits_per_rank, split.count = p.splits_per_rank;
  }
  const bool is_identity =
      p.has_pending_indices && !p.topk_counts && split.seq_len <= partials.max_rows;
  if (p.topk_indices && !is_identity) {
    work.indices = p.topk_indices + int64_t{split.token} * p.indices_stride;
  }
  return work;
}

template <bool IsFp8>
struct KvPipeline {
  static constexpr int kRowBytes = IsFp8 ? kFp8RowBytes : sizeof(Stage) / kStageRows;

  const AttendParams& p;
  const AttendWork& work;
  AttendSharedMemory& shared;
  uint8_t* stages;
  int first_row = 0, num_rows = 0;

  GGUF_INLINE uint8_t* get_stage_row(int stage, int row) const {
    return stages + (stage * kStageRows + row) * kRowBytes;
  }

  GGUF_INLINE void set_row_range(int total_rows) {
    const int num_tiles = cdiv(total_rows, kStageRows);
    first_row = kStageRows * work.split.get_boundary(0, num_tiles);
    num_rows = min(kStageRows * work.split.get_boundary(1, num_tiles), total_rows) - first_row;
  }

  // Copies the block table to `stages` if it fits. Returns whether it did.
  GGUF_INLINE bool stage_block_table() const {
    const int count = work.split.seq_len ? p.cache.get_block_index(work.split.seq_len - 1) + 1 : 0;
    if (count > kMaxStagedBlockIds) return false;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      reinterpret_cast<int*>(stages)[i] = __ldcg(work.block_table + i);
    }
    __syncthreads();
    return true;
  }

  // Rows [first, first + kLookupRows) of the split. A barrier must follow.
  GGUF_INLINE void look_up_rows(uint32_t first, bool is_table_staged) const {
    if (team() != 0) return;
    constexpr int kUnroll = kLookupRows / kTeamThreads;
    uint32_t positions[kUnroll], block_ids[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int row = first + i * kTeamThreads + threadIdx.x;
      positions[i] = row < num_rows ? first_row + row : -1;
      if (row < num_rows && work.indices) positions[i] = __ldcg(work.indices + positions[i]);
    }
    const uint32_t seq_len = work.split.seq_len;
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const uint32_t index = p.cache.get_block_index(positions[i]);
      if (positions[i] < seq_len && is_table_staged)
        block_ids[i] = reinterpret_cast<int*>(stages)[index];
      if (positions[i] < seq_len && !is_table_staged)
        block_ids[i] = __ldcg(work.block_table + index);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const uint8_t* row = p.cache.get_row(block_ids[i], p.cache.get_row_in_block(positions[i]));
      shared.row_addresses[first % (2 * kLookupRows) + i * kTeamThreads + threadIdx.x] =
          positions[i] < seq_len ? row : nullptr;
    }
  }

  // Commits one cp.async group, with the tile that starts at row `first` if there is one.
  GGUF_INLINE void start_tile(uint32_t first, int stage) const {
    if (int(first) < num_rows && team() == 0) {
      const int row = threadIdx.x / 8;
      start_row_copy<IsFp8>(get_stage_row(stage, row),
                            shared.row_addresses[first % (2 * kLookupRows) + row], p.cache.data);
    }
    close_copy_group();
  }

  GGUF_INLINE void start_prologue(bool is_table_staged) const {
    look_up_rows(0, is_table_staged);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < p.num_stages; ++stage) start_tile(stage * kStageRows, stage);
  }

  // Waits until at most num_stages - 2 groups are pending.
  GGUF_INLINE void wait_for_tile() const {
    static_assert(kMaxAttendStages == 5);
    wait_for_copies<3>();
    if (p.num_stages < 5) wait_for_copies<2>();
    if (p.num_stages < 4) wait_for_copies<1>();
    if (p.num_stages < 3) wait_for_copies<0>();
  }
};

GGUF_INLINE void store_partials(const AttentionPartials& partials, int record_index, int first_head,
                                const Attended& result) {
  float* record = partials.get_record(record_index);
  const float denominator = warp_reduce_sum<4>(result.softmax.total);
  if (const int head = first_head + mma_group();
      quarter() == 0 && thread_in_group() == 0 && head < partials.num_heads) {
    *reinterpret_cast<float2*>(record + partials.get_statistics_offset(head)) = {
        fmaxf(result.softmax.largest, kEmptyLogSum), denominator};
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int head = first_head + 2 * thread_in_group() + i;
    if (head >= partials.num_heads) continue;
    float4* destination = reinterpret_cast<float4*>(
        record + partials.get_accumulator_offset(head, quarter() * kWarpLatent / kChunk));
#pragma unroll
    for (int step = 0; step < kWarpSteps; step += 2) {
      destination[4 * step + mma_group()] = {result.sums[step][i], result.sums[step][i + 2],
                                             result.sums[step + 1][i],
                                             result.sums[step + 1][i + 2]};
    }
  }
}

template <bool IsFloat16, bool IsFp8>
GGUF_INLINE void attend_split(const AttendParams& p, const AttendWork& work, int first_head) {
  AttendSharedMemory& shared = dynamic_shared<AttendSharedMemory>();
  TeamScores* scores = reinterpret_cast<TeamScores*>(&shared + 1);
  Stage* stages = reinterpret_cast<Stage*>(scores + blockDim.x / kTeamThreads);
  KvPipeline<IsFp8> pipeline = {p, work, shared, reinterpret_cast<uint8_t*>(stages + IsFp8)};

  // The newest KV rows were stored at least two kernels earlier.
  const bool needs_pending_indices = work.indices && p.has_pending_indices;
  const int64_t rope_position = __ldcg(p.rope.positions + work.split.token);
  pipeline.set_row_range(min(work.split.seq_len, p.partials.max_rows));
  bool is_table_staged = false;
  if (needs_pending_indices) {
    is_table_staged = pipeline.stage_block_table();
  } else {
    pipeline.start_prologue(false);
  }
  const int rope_pair = 8 * quarter() + thread_in_group();
  const Rope::Turn rotations[] = {p.rope.load_rotation(rope_position, rope_pair),
                                  p.rope.load_rotation(rope_position, rope_pair + 4)};
  const int head = min(first_head + mma_group(), p.partials.num_heads - 1);
  const int64_t query_offset = int64_t{work.query_row} * p.query_stride;
  const uint16_t* q_nope = p.q_nope + query_offset + head * kLatent;
  const uint16_t* q_pe = p.q_pe + query_offset + (head + 1) * p.q_head_dim - kRope;
  wait_for_earlier_kernels();

  Query query;
#pragma unroll
  for (int step = 0; step < kWarpSteps; ++step)
    query[step] = query_part(q_nope + column_of_step(step));
  const uint2 unrotated = query_part(q_pe + 16 * quarter());
  if (needs_pending_indices) {
    if (p.topk_counts && work.split.seq_len) {
      pipeline.set_row_range(__ldcg(p.topk_counts + work.split.token));
    }
    pipeline.start_prologue(is_table_staged);
  }
  const auto apply_rope = [](const Rope::Turn& rotation, uint32_t pair) {
    const float2 rotated = rotation(from_half(pair, IsFloat16), from_half(pair >> 16, IsFloat16));
    return pack_halves<IsFloat16>(rotated.x, rotated.y);
  };
  query[kWarpSteps] = {apply_rope(rotations[0], unrotated.x),
                       apply_rope(rotations[1], unrotated.y)};

  Attended result;
#pragma unroll 1
  for (int first = 0, stage = 0, previous_stage = 0; first < pipeline.num_rows;
       first += kStageRows) {
    // The tile that replaces the previous one, once all warps have passed the barrier.
    const uint32_t refill = first + (p.num_stages - 1) * kStageRows;
    if (refill % kLookupRows == 0 && int(refill) < pipeline.num_rows)
      pipeline.look_up_rows(refill, false);
    pipeline.wait_for_tile();
    __syncthreads();
    if (first) pipeline.start_tile(refill, previous_stage);
    if constexpr (IsFp8) {
      const int row = threadIdx.x / 8 % kStageRows;
      dequantize_row<IsFloat16>(stages[0][row], pipeline.get_stage_row(stage, row),
                                8 * team() + threadIdx.x % 8, blockDim.x / kStageRows);
      __syncthreads();
    }
    const uint8_t* const* addresses = shared.row_addresses + uint32_t(first) % (2 * kLookupRows);
    attend_tile<IsFloat16, 3>(stages[IsFp8 ? 0 : stage], query, p.sm_scale, scores[team()], result,
                              [&](int row) { return addresses[row] != nullptr; });
    previous_stage = stage;
    stage = stage + 1 == p.num_stages ? 0 : stage + 1;
  }
  store_partials(p.partials, work.record, first_head, result);
}

extern "C" __global__ void __launch_bounds__(kTeamThreads* kMaxAttendTeams, 1)
    attend(const __grid_constant__ AttendParams p) {
  const AttendWork work = get_attend_work(p, blockIdx.x / p.num_head_blocks);
  if (work.split.index >= work.split.count) {
    if (blockIdx.x == 0) wait_for_earlier_kernels();
    return;
  }
  const int first_team = blockIdx.x % p.num_head_blocks * (blockDim.x / kTeamThreads);
  const int first_head = (first_team + team()) * kGroupHeads;
  if (p.is_fp8) {
    p.is_float16 ? attend_split<true, true>(p, work, first_head)
                 : attend_split<false, true>(p, work, first_head);
  } else {
    p.is_float16 ? attend_split<true, false>(p, work, first_head)
                 : attend_split<false, false>(p, work, first_head);
  }
}

REGISTER_DECODE_KERNEL(attend, 0);

}  // namespace gpu
