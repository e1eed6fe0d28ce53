# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Scores a paged cache of the indexer's keys in Triton, and selects the best."""

import torch

from vllm.triton_utils import tl, triton
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.v1.attention.ops.triton_sparse_mla import Context

# A long prompt is scored in parts, each of at most this many scores.
MAX_SCORES = 1 << 26
_KEYS = 64  # of a program


@triton.jit(do_not_specialize=["requests_ptr", "lengths_ptr", "weights_ptr", "longest"])
def _score(
    q_ptr: tl.tensor,  # [tokens, HEADS, WIDTH]
    weights_ptr: tl.tensor,  # [tokens, HEADS]
    cache_ptr: tl.tensor,  # [blocks, BLOCK_SIZE, WIDTH]
    requests_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    scores_ptr: tl.tensor,  # float32 [tokens, longest]
    longest: tl.tensor,
    block_stride: tl.tensor,
    row_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A key's score is the sum over heads of weight * relu(query . key)."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_KEYS
    length = tl.load(lengths_ptr + token)
    if first < length:
        at, columns = first + tl.arange(0, TILE_KEYS), tl.arange(0, WIDTH)[None, :]
        heads, valid = tl.arange(0, TILE_HEADS), at < tl.minimum(length, longest)
        lanes, is_head = token * HEADS + heads[:, None], (heads < HEADS)[:, None]
        q = tl.load(q_ptr + lanes * WIDTH + columns, is_head, 0.0)
        weights = tl.load(weights_ptr + lanes, is_head, 0.0).to(tl.float32)
        table_ptr += tl.load(requests_ptr + token).to(tl.int64) * table_stride
        blocks = tl.load(table_ptr + at // BLOCK_SIZE, valid, 0).to(tl.int64)
        rows = cache_ptr + blocks * block_stride + at % BLOCK_SIZE * row_stride
        keys = tl.load(rows[:, None] + columns, valid[:, None], 0.0)
        products = tl.dot(q, tl.trans(keys), input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0.0) * weights, 0)
        tl.store(scores_ptr + token * longest + at, scores, valid)


def select(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    selected: torch.Tensor,
) -> None:
    """Write the positions of each token's best keys into `selected`, padded with -1."""
    (tokens, heads, width), top_k = q.shape, selected.shape[1]
    longest, table = max(context.max_length, top_k), context.block_table
    step = max(1, MAX_SCORES // longest)
    for start in range(0, tokens, step):
        part = slice(start, min(start + step, tokens))
        requests, lengths = context.requests[part], context.lengths[part]
        scores = q.new_full((len(lengths), longest), -torch.inf, dtype=torch.float32)
        _score[len(lengths), cdiv(longest, _KEYS)](
            *(q[part].contiguous(), weights[part].contiguous(), cache),
            *(requests, lengths, table, scores, longest),
            *(*cache.stride()[:2], table.stride(0)),
            BLOCK_SIZE=cache.shape[1],
            HEADS=heads,
            WIDTH=width,
            TILE_HEADS=max(16, next_power_of_2(heads)),
            TILE_KEYS=_KEYS,
        )
        best = scores.topk(top_k).indices
        selected[part] = best.masked_fill_(best >= lengths[:, None], -1)
