# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adds split-KV attention to a plan: `attend`, then `merge`."""

import functools
import math
from typing import Any, NamedTuple

import torch

from vllm.kernels.fused import attention_structs as structs
from vllm.kernels.fused.attention_structs import STAGE_ROWS, SplitMode
from vllm.kernels.fused.exchange import Message, gather_messages
from vllm.kernels.fused.indexer import describe_rope
from vllm.kernels.fused.weights import Attention, Step
from vllm.kernels.gguf.cuda_plan import Plan, address, divide_up
from vllm.kernels.gguf.cuda_structs import CHUNK
from vllm.kernels.sparse_mla.cuda import LATENT, ROPE
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.shard import Shard

# As in csrc/cuda/attend.cu.
_TEAM_HEADS, _TEAM_THREADS, _MAX_TEAMS = 8, 128, 4
_MIN_STAGES, _MAX_STAGES = 2, 5
_ROW_ADDRESS_BYTES, _TEAM_SCORES_BYTES = 4096, 2048
_STAGE_BYTES = STAGE_ROWS * 2 * (LATENT + ROPE + 8)
# As in csrc/cuda/merge.cu.
_MERGE_WARPS, _MERGE_BLOCKS_PER_SM, _MERGE_SPLITS_PER_WARP = 8, 4, 16

# sm_120's shared memory per SM, and what the driver reserves for each thread block.
_MIN_SM_SHARED_BYTES, _RESERVED_SHARED_BYTES = 100 << 10, 1 << 10
_INT32_MAX = 2**31 - 1
# Estimated: attending to so many rows takes as long as sending one head's partials.
_ROWS_PER_SENT_HEAD = 3
# The context length that dense DCP's split count is chosen for.
_NOMINAL_DCP_SEQ_LEN = 65536


class _AttendConfig(NamedTuple):
    num_head_blocks: int
    """Thread blocks per split."""
    num_teams: int
    fixed_shared_bytes: int
    stage_bytes: int
    max_stages: int
    target_splits: int
    """The splits of all tokens that fill the GPU."""


@functools.cache
def _get_sm_shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _MIN_SM_SHARED_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


def _choose_config(plan: Plan, num_heads: int, step: Step) -> _AttendConfig:
    total_teams = divide_up(num_heads, _TEAM_HEADS)
    num_head_blocks = divide_up(total_teams, _MAX_TEAMS)
    num_teams = divide_up(total_teams, num_head_blocks)
    fixed_bytes = _ROW_ADDRESS_BYTES + num_teams * _TEAM_SCORES_BYTES
    stage_bytes = _STAGE_BYTES
    if is_fp8 := step.latents.rows.dtype == torch.uint8:
        fixed_bytes += _STAGE_BYTES
        stage_bytes = STAGE_ROWS * Fp8Row(LATENT, ROPE).nbytes

    def count_stages(blocks_per_sm: float) -> int:
        num_bytes = _get_sm_shared_bytes(plan.device) // math.ceil(blocks_per_sm)
        num_bytes = min(num_bytes, _MIN_SM_SHARED_BYTES) - _RESERVED_SHARED_BYTES
        return min((num_bytes - fixed_bytes) // stage_bytes, _MAX_STAGES)

    # An SM has registers for _MAX_TEAMS teams.
    options = [
        blocks_per_sm
        for blocks_per_sm in ((0.5, 1, 2) if plan.tokens <= 4 else (1, 2, 3))
        if blocks_per_sm * num_teams <= _MAX_TEAMS
        and count_stages(blocks_per_sm) >= _MIN_STAGES
    ]
    default = 2 if plan.tokens > 4 and 2 in options else 1
    shape = f"{num_heads} heads, top-k {step.top_k}{', fp8' * is_fp8}"
    blocks_per_sm = plan.choose("attend_blocks_per_sm", options, default, shape)
    return _AttendConfig(
        num_head_blocks,
        num_teams,
        fixed_bytes,
        stage_bytes,
        count_stages(blocks_per_sm),
        max(1, int(blocks_per_sm * plan.multiprocessors) // num_head_blocks),
    )


def _allocate_partials(
    plan: Plan, num_heads: int, step: Step, mode: SplitMode, num_splits: int
) -> tuple[torch.Tensor, Any]:
    """Returns float32 [num_records, record_size], and its AttentionPartials."""
    num_records = num_splits * plan.tokens
    if mode == SplitMode.PROPORTIONAL:
        num_records = num_splits + plan.tokens - 1
    record_size = num_heads * LATENT + divide_up(2 * num_heads, CHUNK) * CHUNK
    records = plan.empty(num_records, record_size, dtype=torch.float32)
    return records, structs.AttentionPartials(
        records=records.data_ptr(),
        record_size=record_size,
        num_tokens=plan.tokens,
        num_heads=num_heads,
        num_splits=num_splits,
        max_rows=step.top_k or _INT32_MAX,
        mode=mode,
    )


def _add_attend(
    plan: Plan,
    config: _AttendConfig,
    w: Attention,
    step: Step,
    message: Message,
    topk_indices: torch.Tensor | None,
    num_records: int,
    **fields: Any,
) -> None:
    num_stages = config.max_stages
    if step.top_k:  # unused stages would take shared memory from adjacent kernels
        num_splits = fields.get("splits_per_rank") or fields["partials"].num_splits
        tiles_per_split = divide_up(step.top_k, STAGE_ROWS * num_splits)
        num_stages = max(_MIN_STAGES, min(num_stages, tiles_per_split))
    params = structs.AttendParams(
        cache=structs.describe_cache(step.latents.rows, step.latents.context),
        q_nope=message.absorbed.data_ptr(),
        q_pe=message.queries.data_ptr(),
        topk_indices=address(topk_indices, torch.int32),
        rope=describe_rope(step.positions, w.cos_sin, is_interleaved=True),
        query_stride=message.rows.stride(0),
        q_head_dim=w.q_b.rows // w.heads,
        indices_stride=0 if topk_indices is None else topk_indices.stride(0),
        num_head_blocks=config.num_head_blocks,
        num_stages=num_stages,
        is_float16=plan.dtype == torch.float16,
        is_fp8=step.latents.rows.dtype == torch.uint8,
        sm_scale=w.scale,
        **fields,
    )
    num_blocks = num_records * config.num_head_blocks
    shared_bytes = config.fixed_shared_bytes + num_stages * config.stage_bytes
    num_threads = config.num_teams * _TEAM_THREADS
    plan.add("attend", params, num_blocks, num_threads, shared_bytes)


def _add_local_attend(
    plan: Plan, config: _AttendConfig, message: Message, w: Attention, step: Step
) -> Any:
    if step.top_k:
        num_tiles = divide_up(step.top_k, STAGE_ROWS)
        max_splits = max(1, config.target_splits // plan.tokens)
        # The fewest splits that do not make the longest one longer.
        num_splits = divide_up(num_tiles, divide_up(num_tiles, max_splits))
        mode = SplitMode.UNIFORM
    else:
        num_tiles = divide_up(max(1, step.latents.context.max_length), STAGE_ROWS)
        num_splits = min(config.target_splits, num_tiles * plan.tokens)
        mode = SplitMode.PROPORTIONAL
    records, partials = _allocate_partials(plan, w.heads, step, mode, num_splits)
    _add_attend(
        plan,
        config,
        w,
        step,
        message,
        step.selected,
        len(records),
        partials=partials,
        has_pending_indices=w.indexer is not None and step.keys is not None,
    )
    return partials


def _add_dcp_attend(
    plan: Plan,
    config: _AttendConfig,
    message: Message,
    w: Attention,
    step: Step,
    shard: Shard,
) -> Any:
    gathered, local_indices, counts = gather_messages(plan, message, w, step, shard)
    # More splits shorten each thread block's loop, but all their partials are sent.
    # All ranks must get the same count, so it depends on no property of the GPU.
    num_rows = step.top_k or _NOMINAL_DCP_SEQ_LEN
    num_splits = math.isqrt(num_rows // (_ROWS_PER_SENT_HEAD * plan.tokens * w.heads))
    splits_per_rank = max(1, num_splits // shard.ranks)
    layout = w.heads, step, SplitMode.DCP, splits_per_rank * shard.ranks
    sent, sent_partials = _allocate_partials(plan, *layout)
    received, received_partials = _allocate_partials(plan, *layout)
    _add_attend(
        plan,
        config,
        w,
        step,
        gathered,
        local_indices,
        len(sent),
        partials=sent_partials,
        topk_counts=address(counts, torch.int32),
        splits_per_rank=splits_per_rank,
        has_pending_indices=True,
    )
    by_rank = received.view(shard.ranks, -1), sent.view(shard.ranks, -1)
    plan.then(lambda: shard.all_to_all(*by_rank))
    return received_partials


def _add_merge(plan: Plan, partials: Any, output: Any, seq_lens: torch.Tensor) -> None:
    num_blocks, warps_per_chunk = plan.tokens * output.num_chunks // _MERGE_WARPS, 1
    # One round trip should load all of a token's splits, within two waves of blocks.
    while (
        warps_per_chunk < _MERGE_WARPS
        and warps_per_chunk * _MERGE_SPLITS_PER_WARP < partials.num_splits
        and num_blocks <= _MERGE_BLOCKS_PER_SM * plan.multiprocessors
    ):
        num_blocks, warps_per_chunk = 2 * num_blocks, 2 * warps_per_chunk
    params = structs.MergeParams(
        partials=partials,
        seq_lens=address(seq_lens, torch.int32),
        num_seq_lens=len(seq_lens),
        log2_warps_per_chunk=warps_per_chunk.bit_length() - 1,
        output=output,
    )
    # A head is whole steps, so the layout is the same without the division by head.
    params.output.chunks_per_head = output.num_chunks
    plan.add("merge", params, num_blocks, 32 * _MERGE_WARPS)


def add_split_kv_attention(
    plan: Plan, message: Message, w: Attention, step: Step
) -> Any:
    """Attends with the queries in `message`. Returns the input of `w.v_b`."""
    config = _choose_config(plan, w.heads, step)
    if step.shard:
        partials = _add_dcp_attend(plan, config, message, w, step, step.shard)
    else:
        partials = _add_local_attend(plan, config, message, w, step)
    output = plan.activations(w.heads * LATENT, [w.v_b], head_dim=LATENT)
    _add_merge(plan, partials, output, step.latents.context.lengths)
    return output
