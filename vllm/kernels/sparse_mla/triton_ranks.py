# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lists of positions in Triton, for a cache that ranks divide: see `Shard`."""

import torch
import triton
import triton.language as tl

from vllm.kernels.sparse_mla.triton_top_k import sorting_bits, threshold_of


@triton.jit
def _append(list_ptr: tl.tensor, values: tl.tensor, taken: tl.tensor) -> tl.tensor:
    """Lists those that are taken, in their order. Returns how many they are."""
    tl.store(list_ptr + tl.cumsum(taken.to(tl.int32), 0) - 1, values, taken)
    return tl.sum(taken.to(tl.int32))


@triton.jit
def _pad(
    list_ptr: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.arange(0, BLOCK)
    tl.store(list_ptr + places, -1, (places >= count) & (places < TOP_K))


@triton.jit
def _keys(scores_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """uint32 that sort as the scores do, and 0 outside the mask."""
    scores = tl.load(scores_ptr, mask, 0).to(tl.float32, bitcast=True)
    return tl.where(mask, sorting_bits(scores), 0).to(tl.uint32, bitcast=True)


@triton.jit
def _tie_keys(keys: tl.tensor, threshold: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """uint32 again: the earliest win a tie, so their positions are inverted."""
    tied = tl.where((keys == threshold) & (positions >= 0), -2 - positions, 0)
    return tl.where(keys > threshold, -1, tied).to(tl.uint32, bitcast=True)


@triton.jit(
    do_not_specialize=["candidates_ptr", "selected_ptr", "token_stride", "rank_stride"]
)
def merge_candidates(
    candidates_ptr: tl.tensor,  # int32 [tokens, RANKS, 2, TOP_K]: see `merge_top_k`
    selected_ptr: tl.tensor,  # int32 [tokens, TOP_K]
    token_stride: tl.tensor,
    rank_stride: tl.tensor,
    selected_stride: tl.tensor,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each rank finds the same thresholds, and lists that rank's part.

    The keys alone fill the registers, so each pass loads the rows again.
    """
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1)
    candidates_ptr += token * token_stride
    ranks, places = tl.arange(0, BLOCK_RANKS)[:, None], tl.arange(0, BLOCK)
    rows_ptr = candidates_ptr + ranks * rank_stride + places[None, :]
    exists = (ranks < RANKS) & (places[None, :] < TOP_K)
    is_listed = tl.load(rows_ptr, exists, -1) >= 0
    count = tl.sum(is_listed.to(tl.int32))
    first = tl.sum((is_listed & (ranks < rank)).to(tl.int32))
    threshold, tie_threshold = tl.zeros((), tl.uint32), tl.full((), 1, tl.uint32)
    if count > TOP_K:
        keys = _keys(rows_ptr + TOP_K, is_listed)
        threshold = threshold_of(keys, TOP_K)
        first = tl.sum(((keys >= threshold) & (ranks < rank)).to(tl.int32))
        if tl.sum((keys >= threshold).to(tl.int32)) > TOP_K:
            positions = tl.load(rows_ptr, exists, -1, volatile=True) * RANKS + ranks
            keys = _tie_keys(keys, threshold, positions)
            tie_threshold = threshold_of(keys, TOP_K)
            first = tl.sum(((keys >= tie_threshold) & (ranks < rank)).to(tl.int32))
    own_ptr = candidates_ptr + rank * rank_stride + places
    own = tl.load(own_ptr, places < TOP_K, -1) * RANKS + rank
    own_keys = _tie_keys(_keys(own_ptr + TOP_K, places < TOP_K), threshold, own)
    selected_ptr += token * selected_stride
    _append(selected_ptr + first, own, (own >= 0) & (own_keys >= tie_threshold))
    if rank == 0:
        _pad(selected_ptr, count, TOP_K, BLOCK)


@triton.jit(do_not_specialize=["selected_ptr", "rank"])
def keep_own_rows(
    selected_ptr: tl.tensor,  # int32 [tokens, TOP_K]
    rows_ptr: tl.tensor,  # the same, and contiguous
    counts_ptr: tl.tensor,  # int32 [tokens]
    selected_stride: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    selected_ptr += token * selected_stride
    positions = tl.load(selected_ptr + places, places < TOP_K, -1)
    is_own = (positions >= 0) & (positions % RANKS == rank)
    rows_ptr += token * TOP_K
    count = _append(rows_ptr, positions // RANKS, is_own)
    _pad(rows_ptr, count, TOP_K, BLOCK)
    tl.store(counts_ptr + token, count)


def merge_top_k(candidates: torch.Tensor, selected: torch.Tensor) -> None:
    tokens, ranks, _, top_k = candidates.shape
    blocks = triton.next_power_of_2(ranks), triton.next_power_of_2(top_k)
    merge_candidates[(tokens, ranks)](
        candidates_ptr=candidates,
        selected_ptr=selected,
        token_stride=candidates.stride(0),
        rank_stride=candidates.stride(1),
        selected_stride=selected.stride(0),
        RANKS=ranks,
        TOP_K=top_k,
        BLOCK_RANKS=blocks[0],
        BLOCK=blocks[1],
        num_warps=16,
    )


def own_rows(
    selected: torch.Tensor,
    rank: int,
    ranks: int,
    rows: torch.Tensor,
    counts: torch.Tensor,
) -> None:
    keep_own_rows[(len(selected),)](
        selected_ptr=selected,
        rows_ptr=rows,
        counts_ptr=counts,
        selected_stride=selected.stride(0),
        rank=rank,
        RANKS=ranks,
        TOP_K=selected.shape[1],
        BLOCK=triton.next_power_of_2(selected.shape[1]),
        num_warps=8,
    )
