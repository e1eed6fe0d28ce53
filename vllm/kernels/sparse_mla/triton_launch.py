# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses tiles and launches the Triton kernels of sparse latent attention.

Every choice follows from shapes alone, so a launch can be captured in a CUDA graph.
Defaults are sized for sm_120, which has the least shared memory: 101,376 bytes a block.

A tensor without a stated type is float32, float16 or bfloat16. Last axes are dense.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from triton import cdiv, next_power_of_2

from vllm.kernels.common import tuning
from vllm.kernels.common.variants import like_new
from vllm.kernels.sparse_mla import triton_attention, triton_cache, triton_indexer
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.key_transform import KeyTransform


class Tile(NamedTuple):
    """What a program of `attend` or `score_keys` takes in one step.

    Tuned settings are stored as this class prints, so its names must not change.
    """

    heads: int
    """Query heads, counted over all of the program's tokens."""
    keys: int
    warps: int
    stages: int
    """Triton's `num_stages`. A key is reached through a chain of dependent loads, and
    to have two tiles in flight takes one stage plus two for each load in the chain."""


# Two tiles of 32 rows of 1,152 bytes, and 16 queries, come to 94 KB of shared memory.
_ATTEND = Tile(heads=16, keys=32, warps=8, stages=7)
_ATTEND_FLOAT32 = Tile(heads=16, keys=16, warps=8, stages=1)
# What the tuner may choose from. The last two need more shared memory than sm_120 has.
ATTEND_TILES = (
    _ATTEND,
    _ATTEND_FLOAT32,
    Tile(heads=16, keys=16, warps=4, stages=4),
    Tile(heads=32, keys=16, warps=8, stages=7),
    Tile(heads=16, keys=64, warps=8, stages=7),
    Tile(heads=64, keys=32, warps=8, stages=7),
)
# Into how many parts `attend` may divide a token's keys. There are few choices, since
# each one compiles its own `merge_splits`.
SPLITS = (64, 32, 8, 2, 1)
_DECODE = Tile(heads=16, keys=128, warps=8, stages=5)
# Four tokens of 32 heads share each key: 128 operations for a byte from the L2 cache.
_PREFILL = Tile(heads=128, keys=64, warps=8, stages=5)
_SCORE_FLOAT32 = Tile(heads=16, keys=32, warps=8, stages=1)
SCORE_TILES = (
    _DECODE,
    _PREFILL,
    _SCORE_FLOAT32,
    Tile(heads=16, keys=128, warps=16, stages=5),
    Tile(heads=128, keys=128, warps=8, stages=3),
)
# Programs of `score_keys` for each multiprocessor. With more and smaller ones, requests
# of different lengths load the multiprocessors more evenly.
WAVES = (1, 2, 4)
_KEYS_PER_SPLIT = 64  # the fewest that are worth a program of `attend`
_MERGED_COLUMNS = 128  # for each program of `merge_splits`


def _label(q: torch.Tensor, cache: torch.Tensor, top_k: int) -> str:
    """Names a case for tuned settings, which are stored under this text."""
    num_tokens, num_heads, width = q.shape
    return (
        f"{num_heads}x{width}, top {top_k} of {cache.dtype}, "
        f"{next_power_of_2(num_tokens)} tokens of {q.dtype}"
    )


def _dot_side(size: int) -> int:
    """The smallest side of a `tl.dot` that holds `size`."""
    return max(16, next_power_of_2(size))


def _cache_arguments(cache: torch.Tensor) -> dict[str, Any]:
    """How every kernel takes a paged cache."""
    return dict(
        cache_ptr=cache,
        cache_block_stride=cache.stride(0),
        cache_row_stride=cache.stride(1),
        CACHE_BLOCK_SIZE=cache.shape[1],
    )


def _context_arguments(context: Context) -> dict[str, Any]:
    """How every kernel takes a context."""
    return dict(
        requests_ptr=context.requests,
        lengths_ptr=context.lengths,
        block_table_ptr=context.block_table,
        block_table_stride=context.block_table.stride(0),
    )


def store(
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    slots: torch.Tensor,  # int64 [num_tokens]
    parts: list[torch.Tensor],  # one or two of [num_tokens, part of the width]
) -> None:
    """Copies the parts, of the cache's dtype, side by side. Skips negative slots."""
    parts = [like_new(part) for part in parts]
    left, right = parts if len(parts) > 1 else (parts[0], parts[0][:, :0])
    triton_cache.store_rows[(len(left),)](
        **_cache_arguments(cache),
        slots_ptr=slots,
        left_ptr=left,
        right_ptr=right,
        left_stride=left.stride(0),
        right_stride=right.stride(0),
        LEFT=left.shape[1],
        RIGHT=right.shape[1],
    )


def store_fp8(
    cache: torch.Tensor,  # uint8 [num_blocks, block_size, Fp8Row.nbytes]
    slots: torch.Tensor,  # int64 [num_tokens]
    latent: torch.Tensor,  # [num_tokens, latent_width]
    rope: torch.Tensor,  # [num_tokens, rope_width]
) -> None:
    """Writes an `Fp8Row` into each slot's row. Skips negative slots."""
    latent, rope = like_new(latent), like_new(rope)
    row = Fp8Row(latent=latent.shape[1], rope=rope.shape[1])
    triton_cache.store_fp8_rows[(len(latent),)](
        **_cache_arguments(cache),
        slots_ptr=slots,
        latent_ptr=latent,
        rope_ptr=rope,
        latent_stride=latent.stride(0),
        rope_stride=rope.stride(0),
        LATENT=row.latent,
        ROPE=row.rope,
        ROPE_AT=row.rope_at,
        SCALE_AT=row.scale_at,
        BLOCK=_dot_side(max(row.latent, row.rope)),
    )


def store_keys(
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    slots: torch.Tensor,  # int64 [num_tokens]
    q: torch.Tensor,  # [num_tokens, num_heads, width]
    k: torch.Tensor,  # [num_tokens, width]
    transform: KeyTransform,
    out: torch.Tensor,  # as q, contiguous
) -> None:
    """Caches the indexer's transformed keys, and writes its transformed queries."""
    q, k = like_new(q), like_new(k)
    num_tokens, num_heads, width = q.shape
    triton_indexer.transform_keys[(num_tokens,)](
        **_cache_arguments(cache),
        q_ptr=q,
        k_ptr=k,
        positions_ptr=transform.positions,
        cos_sin_ptr=transform.cos_sin,
        weight_ptr=transform.weight,
        bias_ptr=transform.bias,
        eps=transform.eps,
        slots_ptr=slots,
        out_ptr=out,
        q_stride=q.stride(0),
        q_head_stride=q.stride(1),
        k_stride=k.stride(0),
        NUM_HEADS=num_heads,
        WIDTH=width,
        ROPE=transform.cos_sin.shape[1],
        INTERLEAVED=transform.interleaved,
        BLOCK_HEADS=next_power_of_2(num_heads),
        BLOCK_WIDTH=next_power_of_2(width),
        num_warps=8,
    )


def _maxima(scores: torch.Tensor) -> torch.Tensor:
    """Scratch memory for the levels of `triton_top_k`.

    They take a quarter of a row, a sixteenth, and so on, which is under a third in all.
    Another 64 allow for rounding each level up, and rows start on multiples of 16.
    """
    width = cdiv(scores.shape[1] // 3 + 64, 16) * 16
    return scores.new_empty((len(scores), width), dtype=torch.int32)


def score(
    q: torch.Tensor,  # [num_tokens, num_heads, width]
    weights: torch.Tensor,  # [num_tokens, num_heads]
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    context: Context,
    top_k: int,
    scores: torch.Tensor,  # float32 [num_tokens, at least the longest context]
    selected: torch.Tensor | None = None,  # int32 [num_tokens, top_k]
) -> None:
    """Scores the keys of each token that sees more than `top_k`.

    With `selected`, the same launch also does the work of the function `top_k`. The
    context must then have `arrivals`, and the width of `scores` be a multiple of 4.
    """
    q = like_new(q)
    num_tokens, num_heads, width = q.shape
    is_prefill = context.is_prefill(num_tokens)
    case = f"{_label(q, cache, top_k)}, {'prefill' if is_prefill else 'decode'}"
    default = _PREFILL if is_prefill else _DECODE
    if q.dtype == torch.float32:
        default = _SCORE_FLOAT32
    tile = tuning.choose(q.device, f"score_keys: {case}", SCORE_TILES, default)
    block_tokens = max(1, tile.heads // _dot_side(num_heads))
    num_tiles = cdiv(num_tokens, block_tokens)
    waves = tuning.choose(q.device, f"waves: {case}", WAVES, 1 if num_tiles == 1 else 4)
    num_programs = waves * tuning.multiprocessors(q.device)
    num_splits = min(
        max(1, num_programs // num_tiles), cdiv(scores.shape[1], tile.keys)
    )
    selection = {}
    if selected is not None:
        maxima = _maxima(scores)
        selection = dict(
            arrivals_ptr=context.arrivals,
            maxima_ptr=maxima,
            selected_ptr=selected,
            maxima_stride=maxima.stride(0),
            selected_stride=selected.stride(0),
            BLOCK_TOP_K=next_power_of_2(top_k),
        )
    triton_indexer.score_keys[num_tiles, num_splits](
        **_cache_arguments(cache),
        **_context_arguments(context),
        **selection,
        q_ptr=q,
        weights_ptr=weights,
        scores_ptr=scores,
        num_tokens=num_tokens,
        q_stride=q.stride(0),
        q_head_stride=q.stride(1),
        weights_stride=weights.stride(0),
        scores_stride=scores.stride(0),
        NUM_HEADS=num_heads,
        WIDTH=width,
        TOP_K=top_k,
        BLOCK_TOKENS=block_tokens,
        BLOCK_HEADS=_dot_side(num_heads),
        BLOCK_WIDTH=_dot_side(width),
        BLOCK_KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def top_k(
    scores: torch.Tensor,  # float32 [num_tokens, at least the longest context]
    lengths: torch.Tensor,  # int32 [num_tokens]: how many of a token's scores count
    selected: torch.Tensor,  # int32 [num_tokens, top_k]
) -> None:
    """Lists the ascending positions of each token's best scores, padded with -1."""
    if padding := -scores.shape[1] % 4:
        scores = F.pad(scores, (0, padding))
    maxima = _maxima(scores)
    triton_indexer.select_top_k[(len(selected),)](
        scores_ptr=scores,
        lengths_ptr=lengths,
        selected_ptr=selected,
        maxima_ptr=maxima,
        scores_stride=scores.stride(0),
        selected_stride=selected.stride(0),
        maxima_stride=maxima.stride(0),
        TOP_K=selected.shape[1],
        BLOCK_TOP_K=next_power_of_2(selected.shape[1]),
        num_warps=8,
    )


def _default_splits(num_programs: int, num_keys: int, device: torch.device) -> int:
    """The most splits that give each multiprocessor at most one and a half programs.

    `num_programs` is the count without splits. Each split must also have enough keys.
    """
    most = 3 * tuning.multiprocessors(device) // (2 * num_programs)
    most = min(most, cdiv(num_keys, _KEYS_PER_SPLIT), 32)
    return next((splits for splits in SPLITS if splits <= most), 1)


def attend(
    q_latent: torch.Tensor,  # [num_tokens, num_heads, latent_width]
    q_rope: torch.Tensor,  # [num_tokens, num_heads, rope_width]
    cache: torch.Tensor,  # [num_blocks, block_size, both widths], or uint8 fp8 rows
    context: Context,
    selected: torch.Tensor | None,  # int32 [num_tokens, top_k], padded with -1
    scale: float,
    out: torch.Tensor,  # as q_latent, contiguous
    log_sums: torch.Tensor | None = None,  # float32 [num_tokens, num_heads]
) -> None:
    """Attention over the selected positions, or without them over the whole context."""
    q_latent, q_rope = like_new(q_latent), like_new(q_rope)
    (num_tokens, num_heads, latent), rope = out.shape, q_rope.shape[2]
    top_k, selected_stride = 0, 0
    if selected is not None:
        top_k, selected_stride = selected.shape[1], selected.stride(0)
    case = _label(q_latent, cache, top_k)
    default = _ATTEND_FLOAT32 if q_latent.dtype == torch.float32 else _ATTEND
    tile = tuning.choose(out.device, f"attend: {case}", ATTEND_TILES, default)
    num_head_tiles, num_keys = cdiv(num_heads, tile.heads), top_k or context.max_length
    num_splits = _default_splits(num_tokens * num_head_tiles, num_keys, out.device)
    if num_splits > 1:
        num_splits = tuning.choose(out.device, f"splits: {case}", SPLITS, num_splits)
    row = Fp8Row(latent=latent, rope=rope) if cache.dtype == torch.uint8 else None
    parts, log_totals = out, log_sums
    if num_splits > 1:
        shape = num_tokens, num_heads, num_splits
        parts = out.new_empty((*shape, latent), dtype=torch.float32)
        log_totals = parts.new_empty(shape)
    triton_attention.attend[num_tokens, num_head_tiles, num_splits](
        **_cache_arguments(cache),
        **_context_arguments(context),
        q_latent_ptr=q_latent,
        q_rope_ptr=q_rope,
        selected_ptr=selected,
        out_ptr=parts,
        log_totals_ptr=log_totals,
        scale_log2=scale * math.log2(math.e),
        q_latent_stride=q_latent.stride(0),
        q_latent_head_stride=q_latent.stride(1),
        q_rope_stride=q_rope.stride(0),
        q_rope_head_stride=q_rope.stride(1),
        selected_stride=selected_stride,
        NUM_HEADS=num_heads,
        LATENT=latent,
        ROPE=rope,
        TOP_K=top_k,
        BLOCK_HEADS=tile.heads,
        BLOCK_LATENT=_dot_side(latent),
        BLOCK_ROPE=_dot_side(rope),
        BLOCK_TOP_K=_dot_side(top_k),
        BLOCK_KEYS=tile.keys,
        ROPE_AT=row.rope_at if row else None,
        SCALE_AT=row.scale_at if row else None,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if num_splits > 1:
        grid = num_tokens * num_heads, cdiv(latent, _MERGED_COLUMNS)
        triton_attention.merge_splits[grid](
            parts_ptr=parts,
            log_totals_ptr=log_totals,
            out_ptr=out,
            log_sums_ptr=log_sums,
            NUM_SPLITS=num_splits,
            LATENT=latent,
            BLOCK_LATENT=_MERGED_COLUMNS,
        )
