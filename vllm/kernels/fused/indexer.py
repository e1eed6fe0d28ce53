# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer's part of the attention block: its key, its logits and its top-k."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from vllm.kernels.fused import attention_structs as structs
from vllm.kernels.fused.weights import Cache, Indexer, Step
from vllm.kernels.gguf.cuda_plan import Plan, address, array, divide_up
from vllm.kernels.gguf.cuda_structs import TILE_TOKENS, KeyStore, Rope
from vllm.utils.kernel_scratch import INDEXER_BYTES

COUNTERS_PER_TOKEN = structs.RADIX_BINS + 3 + 2
"""A histogram, the padding that aligns it, and the top-k's two counters."""

_SCORE_THREADS = 256
# The top-k's candidate list has at least this capacity, or 1/8 of the longest context.
_MIN_CANDIDATES = 4096


class Indexed(NamedTuple):
    """The indexer's projections, each [num_tokens, its weight's rows]."""

    queries: torch.Tensor
    """Not written while every token is selected."""
    key: torch.Tensor
    head_weights: torch.Tensor


def describe_rope(
    positions: torch.Tensor, cos_sin: torch.Tensor, is_interleaved: bool
) -> Any:
    return Rope(address(positions, torch.int64), array(cos_sin), is_interleaved)


def get_store_fields(cache: Cache, source: torch.Tensor) -> dict[str, Any]:
    """The fields that LatentStore and KeyStore share."""
    return {
        "given": array(source),
        "cache": array(cache.rows),
        "slots": address(cache.slots, torch.int64),
        "tokens": 0 if cache.slots is None else min(len(cache.slots), len(source)),
    }


def describe_key_store(indexer: Indexer, indexed: Indexed, step: Step) -> Any:
    assert step.keys
    return KeyStore(
        gain=address(indexer.key_gain, torch.float32),
        bias=address(indexer.key_bias, torch.float32),
        rope=describe_rope(step.positions, indexer.cos_sin, indexer.interleaved),
        eps=indexer.eps,
        **get_store_fields(step.keys, indexed.key),
    )


def _add_score(
    plan: Plan, indexer: Indexer, indexed: Indexed, step: Step, tokens: slice, topk: Any
) -> None:
    """Adds the launch that writes the logits and histograms of `topk`."""
    assert step.keys
    default = 1 if plan.tokens <= 2 else 2
    blocks_per_sm = plan.choose("score_blocks_per_sm", (1, 2), default)
    max_splits = topk.num_tokens * divide_up(topk.logits_stride, _SCORE_THREADS)
    positions, context = step.positions[tokens], step.keys.context.of_tokens(tokens)
    slots = step.keys.slots
    params = structs.ScoreParams(
        cache=structs.describe_cache(step.keys.rows, context),
        queries=indexed.queries[tokens].data_ptr(),
        head_weights=indexed.head_weights[tokens].data_ptr(),
        new_slots=address(slots, torch.int64),
        rope=describe_rope(positions, indexer.cos_sin, indexer.interleaved),
        logits=topk.logits,
        histograms=topk.histograms,
        logits_stride=topk.logits_stride,
        num_heads=indexed.head_weights.shape[1],
        head_dim=indexed.key.shape[1],
        is_float16=plan.dtype == torch.float16,
        num_new_slots=0 if slots is None else min(len(slots), plan.tokens),
        skipped_len=step.scored_beyond,
        target_splits=min(blocks_per_sm * plan.multiprocessors, max_splits),
        prefetch_l2=plan.choose("score_prefetch", (True, False), True),
        launches_dependents_early=plan.choose(
            "early_launch", (True, False), True, "score"
        ),
    )
    num_blocks = min(params.target_splits + topk.num_tokens - 1, max_splits)
    plan.add("score", params, num_blocks, _SCORE_THREADS)


def add_scores(
    plan: Plan,
    indexer: Indexer,
    indexed: Indexed,
    step: Step,
    candidates: torch.Tensor | None,
) -> Iterator[Any]:
    """Adds a `score` launch, and yields the TopkParams of the launch that must follow.

    There is one such pair, unless the logits of all tokens exceed INDEXER_BYTES. With
    DCP, the top-k and its logits go to `candidates`: int32 [num_tokens, 2, top_k].
    """
    assert step.keys and step.selected is not None
    context = step.keys.context
    total_tokens, stride = len(context.lengths), 0
    if context.max_length > step.scored_beyond:
        stride = divide_up(context.max_length, 32) * 32
    max_candidates = max(min(stride, _MIN_CANDIDATES), stride // 8)
    bytes_per_token = max(1, 4 * stride + stride // 8 + 8 * max_candidates)
    group_size = max(1, min(total_tokens, INDEXER_BYTES // bytes_per_token))
    scratch = {
        "logits": plan.scratch(group_size * stride, torch.int32),
        "bitmaps": plan.scratch(group_size * stride // 32, torch.int32),
        "candidates": plan.scratch(group_size * max_candidates, torch.int64),
    }
    topk_indices = step.selected if candidates is None else candidates[:, 0]
    # A thread block fills an SM. In a small batch, k_b's blocks take half of the SMs.
    num_sms = plan.multiprocessors // (2 if plan.batch == TILE_TOKENS else 1)
    num_tiles = divide_up(stride, structs.TOPK_TILE_SIZE)
    for first in range(0, total_tokens, group_size):
        num_tokens = min(group_size, total_tokens - first)
        tokens = slice(first, first + num_tokens)
        topk = structs.TopkParams(
            seq_lens=address(context.lengths[tokens], torch.int32),
            topk_indices=address(topk_indices[tokens], torch.int32),
            logits_stride=stride,
            max_candidates=max_candidates,
            output_stride=topk_indices.stride(0),
            top_k=step.top_k,
            num_tokens=num_tokens,
            blocks_per_token=max(1, min(num_sms // num_tokens, num_tiles)),
            **scratch,
        )
        if candidates is not None:
            topk.topk_logits = candidates[tokens, 1].data_ptr()
        if stride:
            histograms = plan.counters(num_tokens * structs.RADIX_BINS + 3)
            topk.histograms = divide_up(histograms, 16) * 16
            topk.counters = plan.counters(2 * num_tokens)
            _add_score(plan, indexer, indexed, step, tokens, topk)
        yield topk
