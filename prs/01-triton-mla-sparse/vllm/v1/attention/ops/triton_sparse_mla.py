# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Latent attention over selected rows of a paged cache, in Triton.

A cached row is a latent, which serves as both key and value, and then a RoPE key.
"""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton
from vllm.utils.math_utils import cdiv, next_power_of_2

_HEADS = 16  # of a program
# A small batch would leave the GPU idle, so each token's rows are divided among up
# to this many programs in all.
_PROGRAMS = 256


class Context(NamedTuple):
    """Where each token of a batch finds its context in a paged cache."""

    requests: torch.Tensor  # int32 [tokens]: the token's row of the block table
    lengths: torch.Tensor  # int32 [tokens]: how many tokens it sees; 0 for padding
    block_table: torch.Tensor  # int32 [requests, blocks]
    max_length: int


@triton.jit
def _store(
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    block_stride: tl.tensor,
    row_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    wanted = (columns < WIDTH) & (slot >= 0)
    cache_ptr += slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * row_stride
    values = tl.load(rows_ptr + token * WIDTH + columns, wanted)
    tl.store(cache_ptr + columns, values, wanted)


def store(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Copy each row into its slot of the cache, unless the slot is negative."""
    _, block_size, width = cache.shape
    sizes = (block_size, width, next_power_of_2(width))
    grid = (min(len(rows), len(slots)),)
    _store[grid](rows.contiguous(), slots, cache, *cache.stride()[:2], *sizes)


@triton.jit
def _attend(
    q_ptr: tl.tensor,  # [tokens, HEADS, LATENT + ROPE]
    cache_ptr: tl.tensor,  # [blocks, BLOCK_SIZE, LATENT + ROPE]
    requests_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    selected_ptr: tl.tensor,  # int32 [tokens, TOP_K]: positions, padded with -1
    out_ptr: tl.tensor,  # [tokens, HEADS, splits, LATENT]
    lse_ptr: tl.tensor,  # float32 [tokens, HEADS, splits]
    scale: tl.tensor,
    block_stride: tl.tensor,
    row_stride: tl.tensor,
    table_stride: tl.tensor,
    selected_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Programs are [tokens, tiles of heads, splits of the selected rows]."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    latent, rope = tl.arange(0, LATENT)[None, :], LATENT + tl.arange(0, ROPE)[None, :]
    is_head = (heads < HEADS)[:, None]
    q_ptr += (token * HEADS + heads[:, None]) * (LATENT + ROPE)
    q_latent = tl.load(q_ptr + latent, is_head, 0.0)
    q_rope = tl.load(q_ptr + rope, is_head, 0.0)
    table_ptr += tl.load(requests_ptr + token).to(tl.int64) * table_stride
    length = tl.load(lengths_ptr + token)

    # A running softmax. Its peak is finite, so that an empty split gives no NaN.
    peak = tl.full((TILE_HEADS,), -1e30, tl.float32)
    total = tl.zeros((TILE_HEADS,), tl.float32)
    sums = tl.zeros((TILE_HEADS, LATENT), tl.float32)
    for first in range(split * TILE_KEYS, TOP_K, splits * TILE_KEYS):
        places = first + tl.arange(0, TILE_KEYS)
        at = tl.load(
            selected_ptr + token * selected_stride + places, places < TOP_K, -1
        )
        valid = (at >= 0) & (at < length)
        blocks = tl.load(table_ptr + at // BLOCK_SIZE, valid, 0).to(tl.int64)
        rows = cache_ptr + blocks * block_stride + at % BLOCK_SIZE * row_stride
        k_latent = tl.load(rows[:, None] + latent, valid[:, None], 0.0)
        k_rope = tl.load(rows[:, None] + rope, valid[:, None], 0.0)
        scores = tl.dot(q_latent, tl.trans(k_latent), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        scores = tl.where(valid[None, :], scores * scale, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - highest), tl.exp(scores - highest[:, None])
        total, peak = total * decay + tl.sum(weights, 1), highest
        weights = weights.to(k_latent.dtype)
        sums = tl.dot(weights, k_latent, sums * decay[:, None], input_precision="ieee")

    total = tl.where(total == 0.0, 1.0, total)
    results = (token * HEADS + heads) * splits + split
    tl.store(
        out_ptr + results[:, None] * LATENT + latent, sums / total[:, None], is_head
    )
    tl.store(lse_ptr + results, peak + tl.log(total), heads < HEADS)


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    selected: torch.Tensor,
    latent: int,
    scale: float,
) -> torch.Tensor:
    """Attention over each token's selected positions, as [tokens, heads, latent]."""
    (tokens, heads, width), top_k = q.shape, selected.shape[1]
    keys = 64 // q.element_size()  # more would not fit sm_120's shared memory
    tiles = cdiv(heads, _HEADS)
    splits = max(1, min(_PROGRAMS // (tokens * tiles), cdiv(top_k, 2 * keys)))
    lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    out = q.new_empty((*lse.shape, latent), dtype=lse.dtype if splits > 1 else q.dtype)
    strides = (*cache.stride()[:2], context.block_table.stride(0), selected.stride(0))
    _attend[tokens, tiles, splits](
        *(q.contiguous(), cache, *context[:3], selected, out, lse, scale, *strides),
        BLOCK_SIZE=cache.shape[1],
        HEADS=heads,
        LATENT=latent,
        ROPE=width - latent,
        TOP_K=top_k,
        TILE_HEADS=_HEADS,
        TILE_KEYS=keys,
        num_warps=8,
        num_stages=1,
    )
    if splits == 1:
        return out[:, :, 0]
    return (out * lse.softmax(-1)[..., None]).sum(2).to(q.dtype)
