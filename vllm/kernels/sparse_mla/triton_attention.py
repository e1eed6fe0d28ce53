# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Latent attention over selected rows of a paged cache, in Triton.

A cached row is a latent, which serves as both key and value, and then a RoPE key. All
heads of a token read the same rows, so the heads form one side of each dot product.

A rank has few heads, so a small batch would leave most of the GPU idle. Each token's
rows are then divided into splits. A program attends to one split, and `merge_splits`
combines their results.

An operand without a stated type is float32, float16 or bfloat16.
"""

import triton
import triton.language as tl

from vllm.kernels.common.numerics import dot, narrow, widen
from vllm.kernels.sparse_mla.triton_cache import from_e4m3, row_offsets

# A finite stand-in for minus infinity, so that an empty softmax gives no NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _load_rows(
    rows_ptr: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK] from pointers [rows]. Invalid rows and padding are zero."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows_ptr[:, None] + columns, valid[:, None] & (columns < WIDTH), 0)


@triton.jit(
    do_not_specialize=[
        "requests_ptr",
        "lengths_ptr",
        "block_table_ptr",
        "block_table_stride",
    ]
)
def attend(
    q_latent_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, LATENT]
    q_rope_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, ROPE]
    cache_ptr: tl.tensor,  # [num_blocks, CACHE_BLOCK_SIZE, LATENT + ROPE]
    requests_ptr: tl.tensor,  # int32 [num_tokens]: see `Context`
    lengths_ptr: tl.tensor,  # int32 [num_tokens]
    block_table_ptr: tl.tensor,  # int32 [num_requests, max_blocks]
    selected_ptr: tl.tensor,  # int32 [num_tokens, TOP_K]: positions, padded with -1
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, num_splits, LATENT]
    log_totals_ptr: tl.tensor,  # float32 [num_tokens, NUM_HEADS, num_splits]
    scale_log2: tl.tensor,  # the scores' scale times log2(e), to use with exp2
    q_latent_stride: tl.tensor,
    q_latent_head_stride: tl.tensor,
    q_rope_stride: tl.tensor,
    q_rope_head_stride: tl.tensor,
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    block_table_stride: tl.tensor,
    selected_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    CACHE_BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,  # rows in a step
    ROPE_AT: tl.constexpr = None,
    SCALE_AT: tl.constexpr = None,
) -> None:
    """Attention over one split of a token's rows, for a tile of its heads.

    Programs are [tokens, tiles of heads, splits]. With the few heads of one rank, the
    ceiling is the rate at which memory delivers the gathered rows.

    Without `selected_ptr`, a token attends to its whole context. With one split,
    `out_ptr` is the final result and `log_totals_ptr` may be None. With more, both are
    float32 inputs of `merge_splits`.

    With ROPE_AT and SCALE_AT, the cache holds the bytes of `Fp8Row`. A row's scale then
    multiplies its score and its softmax weight, which costs less than scaling its
    values.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    split, num_splits = tl.program_id(2), tl.num_programs(2)
    is_head = heads < NUM_HEADS
    q_latent_ptr += token * q_latent_stride + heads.to(tl.int64) * q_latent_head_stride
    q_rope_ptr += token * q_rope_stride + heads.to(tl.int64) * q_rope_head_stride
    query_latent = _load_rows(q_latent_ptr, is_head, LATENT, BLOCK_LATENT)
    query_rope = _load_rows(q_rope_ptr, is_head, ROPE, BLOCK_ROPE)
    request = tl.load(requests_ptr + token).to(tl.int64)
    blocks_ptr = block_table_ptr + request * block_table_stride
    length = tl.load(lengths_ptr + token)

    num_keys = length
    if selected_ptr is not None:  # skip the padding at the list's end
        selected_ptr += token * selected_stride
        places = tl.arange(0, BLOCK_TOP_K)
        listed = tl.load(selected_ptr + places, places < TOP_K, -1) >= 0
        num_keys = tl.max(tl.where(listed, places + 1, 0))
    # Splits divide the token's true count, in whole steps. Some may be left empty.
    share = tl.cdiv(num_keys, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    end = tl.minimum(num_keys, (split + 1) * share)

    # A running softmax: the highest score so far, the sum of 2^(score - peak), and the
    # sum of the latents with those weights.
    peak = tl.full((BLOCK_HEADS,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    sums = tl.zeros((BLOCK_HEADS, BLOCK_LATENT), tl.float32)
    for first in range(split * share, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        if selected_ptr is not None:
            positions = tl.load(selected_ptr + positions, positions < end, -1)
        valid = (positions >= 0) & (positions < length)
        rows_ptr = cache_ptr + row_offsets(
            blocks_ptr,
            positions,
            valid,
            cache_block_stride,
            cache_row_stride,
            CACHE_BLOCK_SIZE,
        )
        latent = _load_rows(rows_ptr, valid, LATENT, BLOCK_LATENT)
        if SCALE_AT is None:
            rope = _load_rows(rows_ptr + LATENT, valid, ROPE, BLOCK_ROPE)
        else:
            latent = from_e4m3(latent, query_latent.dtype)
            rope_ptr = (rows_ptr + ROPE_AT).to(tl.pointer_type(tl.bfloat16))
            rope = widen(_load_rows(rope_ptr, valid, ROPE, BLOCK_ROPE))
            rope = narrow(rope, latent.dtype)
            scales_ptr = (rows_ptr + SCALE_AT).to(tl.pointer_type(tl.float32))
            # `from_e4m3` gives a 256th of each value.
            factors = 256.0 * tl.load(scales_ptr, valid, 0.0)[None, :]

        scores = tl.zeros((BLOCK_HEADS, BLOCK_KEYS), tl.float32)
        scores = dot(query_latent, tl.trans(latent), scores)
        if SCALE_AT is not None:
            scores *= factors
        scores = dot(query_rope, tl.trans(rope), scores)
        scores = tl.where(valid[None, :], scores * scale_log2, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - highest)
        weights = tl.exp2(scores - highest[:, None])
        total = total * decay + tl.sum(weights, 1)
        if SCALE_AT is not None:
            weights *= factors
        sums = dot(narrow(weights, latent.dtype), latent, sums * decay[:, None])
        peak = highest

    total = tl.where(total == 0.0, 1.0, total)  # attending to nothing gives zeros
    results = (token * NUM_HEADS + heads) * num_splits + split
    columns = tl.arange(0, BLOCK_LATENT)[None, :]
    tl.store(
        out_ptr + results[:, None] * LATENT + columns,
        narrow(sums / total[:, None], out_ptr.dtype.element_ty),
        is_head[:, None] & (columns < LATENT),
    )
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + results, peak + tl.log2(total), is_head)


@triton.jit
def merge_splits(
    parts_ptr: tl.tensor,  # float32 [num_tokens, num_heads, NUM_SPLITS, LATENT]
    log_totals_ptr: tl.tensor,  # float32 [num_tokens, num_heads, NUM_SPLITS]
    out_ptr: tl.tensor,  # [num_tokens, num_heads, LATENT]
    NUM_SPLITS: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    log_sums_ptr: tl.tensor = None,  # float32 [num_tokens, num_heads]: of all splits
) -> None:
    """Averages the splits' results, each weighted by its softmax's denominator.

    `log_totals_ptr` holds the denominators' base-2 logarithms. Programs are
    [tokens * heads, tiles of columns].
    """
    head = tl.program_id(0).to(tl.int64)  # token * num_heads + head
    splits = head * NUM_SPLITS + tl.arange(0, NUM_SPLITS)
    logs = tl.load(log_totals_ptr + splits)
    weights = tl.exp2(logs - tl.max(logs))
    columns = tl.program_id(1) * BLOCK_LATENT + tl.arange(0, BLOCK_LATENT)
    inside = columns < LATENT
    parts_ptr += splits[:, None] * LATENT
    values = tl.load(parts_ptr + columns, inside[None, :], 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    out_ptr += head * LATENT
    tl.store(out_ptr + columns, narrow(merged, out_ptr.dtype.element_ty), inside)
    if log_sums_ptr is not None:
        log_sum = tl.max(logs) + tl.log2(tl.sum(weights))
        tl.store(log_sums_ptr + head, log_sum, tl.program_id(1) == 0)
