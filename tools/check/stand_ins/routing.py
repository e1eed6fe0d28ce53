# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The choice of experts. One launch, like upstream's, so that timings stay close."""

import torch
import triton
import triton.language as tl

_AS_GIVEN, _SIGMOID, _SOFTMAX = range(3)


@triton.jit
def _best(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The first place of the largest value."""
    return tl.min(tl.where(values < tl.max(values), 1 << 30, places))


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    is_padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    factor: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    real, never = experts < EXPERTS, float("-inf")
    scores = tl.load(logits + token * EXPERTS + experts, real, never).to(tl.float32)
    if SCORING == 1:
        scores = tl.sigmoid(scores)
    if SCORING == 2:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, real, 0.0).to(tl.float32)
    # A padding token may be all NaNs, and still gets its experts.
    ranks = tl.where(real, tl.where(ranks == ranks, ranks, -1e30), never)

    if GROUPS_USED < GROUPS:  # a group is worth its two best experts
        groups, worth = experts // (EXPERTS // GROUPS), ranks
        for group in range(GROUPS):
            members = tl.where(groups == group, ranks, never)
            others = tl.where(experts == _best(members, experts), never, members)
            worth = tl.where(groups == group, tl.max(members) + tl.max(others), worth)
        for _ in range(GROUPS_USED):
            worth = tl.where(groups == _best(worth, groups), never, worth)
        ranks = tl.where(worth == never, ranks, never)

    turns = tl.full((BLOCK,), TOP_K, tl.int32)
    for turn in range(TOP_K):
        is_best = experts == _best(ranks, experts)
        turns, ranks = tl.where(is_best, turn, turns), tl.where(is_best, never, ranks)
    chosen = turns < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0))
    if is_padding is not None:
        skipped = tl.load(is_padding + token)
        scores, experts = tl.where(skipped, 0.0, scores), tl.where(skipped, -1, experts)
    tl.store(weights + token * TOP_K + turns, scores * factor, chosen)
    tl.store(ids + token * TOP_K + turns, experts, chosen)


def _route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    scoring: int,
    renormalize: bool,
    factor: float = 1.0,
    groups: tuple[int, int] = (1, 1),
) -> None:
    tokens, experts = logits.shape
    _choose_experts[(tokens,)](
        *(logits.contiguous(), bias, is_padding, weights, ids, factor),
        *(experts, ids.shape[1], *groups, scoring, renormalize),
        BLOCK=triton.next_power_of_2(experts),
        num_warps=1,
    )


def grouped_topk(
    scores: torch.Tensor,
    groups: int,
    groups_used: int,
    top_k: int,
    renormalize: bool,
    factor: float,
    bias: torch.Tensor,
    scoring: int,
    is_padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights = scores.new_empty((len(scores), top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    how = (_SIGMOID if scoring else _AS_GIVEN), renormalize, factor
    _route(scores, bias, is_padding, weights, ids, *how, (groups, groups_used))
    return weights, ids


def topk_softmax(
    weights: torch.Tensor,
    ids: torch.Tensor,
    unused: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    _route(logits, bias, is_padding, weights, ids, _SOFTMAX, renormalize)


def topk_sigmoid(
    weights: torch.Tensor,
    ids: torch.Tensor,
    unused: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    factor: float,
    is_padding: torch.Tensor | None,
) -> None:
    _route(logits, bias, is_padding, weights, ids, _SIGMOID, renormalize, factor)
