# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer in Triton: it caches keys, scores them, and selects the best.

An operand without a stated type is float32, float16 or bfloat16.
"""

import triton
import triton.language as tl

from vllm.kernels.common.numerics import dot, narrow, widen
from vllm.kernels.sparse_mla.triton_cache import row_offsets, slot_offset
from vllm.kernels.sparse_mla.triton_top_k import select_row


@triton.jit(do_not_specialize=["positions_ptr", "slots_ptr"])
def transform_keys(
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, WIDTH]
    k_ptr: tl.tensor,  # [num_tokens, WIDTH]
    positions_ptr: tl.tensor,  # int64 [num_tokens]
    cos_sin_ptr: tl.tensor,  # [max_positions, ROPE]: the cosines, then the sines
    weight_ptr: tl.tensor,  # float32 [WIDTH]
    bias_ptr: tl.tensor,  # float32 [WIDTH]
    eps: tl.tensor,
    slots_ptr: tl.tensor,  # int64 [num_tokens]
    cache_ptr: tl.tensor,  # [num_blocks, CACHE_BLOCK_SIZE, WIDTH]
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, WIDTH]
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CACHE_BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Applies a `KeyTransform`. There is a program for each token.

    Queries get RoPE and go to `out_ptr`. The key gets a layer norm and then RoPE, and
    goes to the cache, unless its slot is negative.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_WIDTH)
    inside, rotated = columns < WIDTH, columns < ROPE
    # RoPE mixes each column with a partner: x * cos + partner * sin, where the sine is
    # negated for the first column of a pair. Columns past ROPE get cos 1 and sin 0.
    if INTERLEAVED:
        pair, is_first, step = columns // 2, columns % 2 == 0, 1
    else:
        is_first, step = columns < ROPE // 2, ROPE // 2
        pair = tl.where(is_first, columns, columns - step)
    partners = tl.where(is_first, columns + step, columns - step)
    angles_ptr = cos_sin_ptr + tl.load(positions_ptr + token) * ROPE + pair
    cos = widen(tl.load(angles_ptr, rotated, 1.0))
    sin = widen(tl.load(angles_ptr + ROPE // 2, rotated, 0.0))
    sin *= tl.where(is_first, -1.0, 1.0)

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    q_ptr += token * q_stride + heads * q_head_stride
    query = widen(tl.load(q_ptr + columns, (heads < NUM_HEADS) & inside, 0.0)) * cos
    query += widen(tl.load(q_ptr + partners, (heads < NUM_HEADS) & rotated, 0.0)) * sin
    out_ptr += (token * NUM_HEADS + heads) * WIDTH + columns
    query = narrow(query, out_ptr.dtype.element_ty)
    tl.store(out_ptr, query, (heads < NUM_HEADS) & inside)

    k_ptr += token * k_stride
    key = widen(tl.load(k_ptr + columns, inside, 0.0))
    mean = tl.sum(key) / WIDTH
    key = tl.where(inside, key - mean, 0.0)
    factor = tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
    key *= factor * tl.load(weight_ptr + columns, inside, 0.0)
    key += tl.load(bias_ptr + columns, inside, 0.0)
    # The partners are loaded and normed again, which spares a shuffle between threads.
    partner = widen(tl.load(k_ptr + partners, rotated, 0.0)) - mean
    partner *= factor * tl.load(weight_ptr + partners, rotated, 0.0)
    partner += tl.load(bias_ptr + partners, rotated, 0.0)
    slot = tl.load(slots_ptr + token)
    cache_ptr += slot_offset(
        slot, cache_block_stride, cache_row_stride, CACHE_BLOCK_SIZE
    )
    key = narrow(key * cos + partner * sin, cache_ptr.dtype.element_ty)
    tl.store(cache_ptr + columns, key, inside & (slot >= 0))


# A long prompt is scored in parts, whose slices of these tensors start at any address.
# Specializing on their alignment would compile new variants while serving.
@triton.jit(
    do_not_specialize=[
        "weights_ptr",
        "requests_ptr",
        "lengths_ptr",
        "block_table_ptr",
        "selected_ptr",
        "num_tokens",
        "block_table_stride",
        "weights_stride",
    ]
)
def score_keys(
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, WIDTH]
    weights_ptr: tl.tensor,  # [num_tokens, NUM_HEADS]
    cache_ptr: tl.tensor,  # [num_blocks, CACHE_BLOCK_SIZE, WIDTH]
    requests_ptr: tl.tensor,  # int32 [num_tokens]: see `Context`
    lengths_ptr: tl.tensor,  # int32 [num_tokens]
    block_table_ptr: tl.tensor,  # int32 [num_requests, max_blocks]
    scores_ptr: tl.tensor,  # float32 [num_tokens, at least the longest context]
    num_tokens: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    weights_stride: tl.tensor,
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    block_table_stride: tl.tensor,
    scores_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    CACHE_BLOCK_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr = None,
    arrivals_ptr: tl.tensor = None,  # int32 [tiles of tokens]: zeros, and left so
    maxima_ptr: tl.tensor = None,  # as for `select_top_k`
    selected_ptr: tl.tensor = None,  # int32 [num_tokens, TOP_K]
    maxima_stride: tl.tensor = 0,
    selected_stride: tl.tensor = 0,
) -> None:
    """scores[t, p] = the sum over heads h of weights[t, h] * relu(q[t, h] . key p).

    Programs are [tiles of tokens, splits]. The splits take a context's keys in turn,
    BLOCK_KEYS at a time, and stop at its true length. So a CUDA graph that was captured
    for the longest context spreads a shorter one over its programs too. The tokens of a
    tile that belong to one request share each load of its keys. In decode, the ceiling
    is the memory's bandwidth, and in prefill the tensor cores' rate.

    A token that sees at most TOP_K keys gets no scores, since all of them are selected.

    With `arrivals_ptr` and the other optional arguments, a tile's last split to finish
    also does the work of `select_top_k`, which saves a launch.
    """
    first_token = tl.program_id(0) * BLOCK_TOKENS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    tokens = first_token + tl.arange(0, BLOCK_TOKENS)
    requests = tl.load(requests_ptr + tokens, tokens < num_tokens, -1)
    lengths = tl.load(lengths_ptr + tokens, tokens < num_tokens, 0)
    targets_ptr = scores_ptr + tokens.to(tl.int64)[None, :] * scores_stride

    # The queries are one matrix, [width, tokens * heads], with a column for each head
    # of each token. These columns are called lanes below.
    lanes = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    lane_tokens, heads = first_token + lanes // BLOCK_HEADS, lanes % BLOCK_HEADS
    is_used = (lane_tokens < num_tokens) & (heads < NUM_HEADS)
    lane_tokens = lane_tokens.to(tl.int64)
    columns = tl.arange(0, BLOCK_WIDTH)
    q_ptr += (lane_tokens * q_stride + heads * q_head_stride)[None, :]
    query = tl.load(
        q_ptr + columns[:, None], is_used[None, :] & (columns < WIDTH)[:, None], 0.0
    )
    weights_ptr += lane_tokens * weights_stride
    head_weights = widen(tl.load(weights_ptr + heads, is_used, 0.0))

    # The tokens may belong to several requests. Each pass serves those of one request.
    pending = lengths > TOP_K
    while tl.max(pending.to(tl.int32)) > 0:
        request = tl.max(tl.where(pending, requests, -1))
        served = pending & (requests == request)
        blocks_ptr = block_table_ptr + request.to(tl.int64) * block_table_stride
        length = tl.max(tl.where(served, lengths, 0))
        for first in range(split * BLOCK_KEYS, length, num_splits * BLOCK_KEYS):
            positions = first + tl.arange(0, BLOCK_KEYS)
            valid = positions < length
            rows = row_offsets(
                blocks_ptr,
                positions,
                valid,
                cache_block_stride,
                cache_row_stride,
                CACHE_BLOCK_SIZE,
            )
            inside = valid[:, None] & (columns < WIDTH)[None, :]
            keys = tl.load(cache_ptr + rows[:, None] + columns[None, :], inside, 0.0)
            products = tl.zeros((BLOCK_KEYS, BLOCK_TOKENS * BLOCK_HEADS), tl.float32)
            products = tl.maximum(dot(keys, query, products), 0.0)
            products *= head_weights[None, :]
            by_token = tl.reshape(products, (BLOCK_KEYS, BLOCK_TOKENS, BLOCK_HEADS))
            written = valid[:, None] & served[None, :]
            tl.store(targets_ptr + positions[:, None], tl.sum(by_token, 2), written)
        pending &= requests != request

    if arrivals_ptr is not None:
        # Each split counts itself as done. The barrier and the atomic make its scores
        # visible to the split that comes last, which resets the count and selects.
        tl.debug_barrier()
        counter_ptr = arrivals_ptr + tl.program_id(0)
        if tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == num_splits - 1:
            tl.debug_barrier()
            tl.store(counter_ptr, 0)
            last = tl.minimum(first_token + BLOCK_TOKENS, num_tokens)
            for index in range(first_token, last):
                token = tl.cast(index, tl.int64)
                select_row(
                    scores_ptr=scores_ptr + token * scores_stride,
                    length=tl.load(lengths_ptr + token),
                    maxima_ptr=maxima_ptr + token * maxima_stride,
                    selected_ptr=selected_ptr + token * selected_stride,
                    TOP_K=TOP_K,
                    BLOCK=BLOCK_TOP_K,
                )


@triton.jit(do_not_specialize=["lengths_ptr", "selected_ptr"])
def select_top_k(
    scores_ptr: tl.tensor,  # float32 [num_tokens, a multiple of 4]
    lengths_ptr: tl.tensor,  # int32 [num_tokens]: how many scores count
    selected_ptr: tl.tensor,  # int32 [num_tokens, TOP_K]
    maxima_ptr: tl.tensor,  # int32 [num_tokens, over a third of the scores]: scratch
    scores_stride: tl.tensor,
    selected_stride: tl.tensor,
    maxima_stride: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,  # a power of two, at least TOP_K
) -> None:
    """Lists the positions of each token's TOP_K best scores, with a program for each.

    They ascend, the earliest wins a tie, and -1 pads a context that is shorter.
    """
    token = tl.program_id(0).to(tl.int64)
    select_row(
        scores_ptr=scores_ptr + token * scores_stride,
        length=tl.load(lengths_ptr + token),
        maxima_ptr=maxima_ptr + token * maxima_stride,
        selected_ptr=selected_ptr + token * selected_stride,
        TOP_K=TOP_K,
        BLOCK=BLOCK_TOP_K,
    )
