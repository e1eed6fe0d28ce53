# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused blocks at a model's shapes, as the autotuner times them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from vllm.kernels.common.autotune_workload import NUM_LAYERS, BlockRuns
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.cuda_library import DEFAULT_DECODE_TOKENS
from vllm.kernels.common.timing import get_l2_bytes
from vllm.kernels.fused.attention import attention
from vllm.kernels.fused.moe import MoeWeights, fused_add_norm_moe
from vllm.kernels.fused.moe_self_test import MoeShape, run_moe_self_test
from vllm.kernels.fused.samples import AttentionShape, CacheShape, Drawn, random_step
from vllm.kernels.fused.self_check import attention_stages, check_stages
from vllm.kernels.fused.stream import RmsNorm, Stream
from vllm.kernels.fused.unfused import run_unfused_attention, run_unfused_moe
from vllm.kernels.fused.weights import Attention, Cache, Step
from vllm.kernels.gguf.cuda_plan import Weight
from vllm.kernels.gguf.panels import PackedWeight

T = TypeVar("T")

_MIXED_BATCH_DECODES = 32
_CHECKED_DISTINCT_KEYS = 4


def _clone_weights(weights: T, max_bytes: int) -> T:
    """Copies the tensors in nested named tuples. Those over `max_bytes` are shared."""
    clone: Any = weights
    if isinstance(weights, torch.Tensor) and weights.nbytes <= max_bytes:
        clone = weights.clone()
    elif isinstance(weights, PackedWeight):
        data = _clone_weights(weights.data, max_bytes)
        clone = weights._replace(data=data).with_factors(weights.factors)
    elif isinstance(weights, tuple) and hasattr(weights, "_make"):
        clone = weights._make(_clone_weights(each, max_bytes) for each in weights)
    return clone


def _make_layer_inputs(
    drawn: Drawn, weights: T, num_tokens: int, hidden_size: int
) -> list[tuple[Stream, T]]:
    """Each layer's input and weights. A stack of experts that exceeds L2 is shared, but
    the inputs differ, so the layers route to different experts.
    """
    stream, l2_bytes = drawn.stream(num_tokens, hidden_size), get_l2_bytes(drawn.device)
    assert stream.residual is not None
    return [
        (
            Stream(stream.update.roll(index, 1), stream.residual.roll(index, 1)),
            _clone_weights(weights, l2_bytes) if index else weights,
        )
        for index in range(NUM_LAYERS)
    ]


def _spread_cache(cache: Cache, num_requests: int) -> list[Cache]:
    """Each layer's view of a larger cache, so that none finds its rows in L2.

    `random_step` has a request for each token, all on the same blocks. Here each
    has its own copy of those, until the copies take twice L2's size. The last request
    has the tokens beyond `num_requests`.
    """
    assert cache.slots is not None
    context, (num_blocks, block_size, _) = cache.context, cache.rows.shape
    num_copies = -(-2 * get_l2_bytes(cache.rows.device) // cache.rows.nbytes)
    num_copies = min(num_copies, NUM_LAYERS * num_requests)
    rows = cache.rows.repeat(num_copies, 1, 1)
    requests = context.requests.clamp(max=num_requests - 1)
    context = context._replace(requests=requests, arrivals=torch.zeros_like(requests))
    copies = torch.arange(NUM_LAYERS * num_requests, device=rows.device) % num_copies
    return [
        Cache(
            rows,
            context._replace(
                block_table=context.block_table[:num_requests] + offsets[:, None].int()
            ),
            cache.slots + offsets[requests] * block_size,
        )
        for offsets in (copies * num_blocks).view(NUM_LAYERS, num_requests)
    ]


def _repeat_few_keys(cache: Cache) -> Cache:
    """For the layer whose output is checked. Among thousands of distinct keys, rounding
    changes the top-k, and one other row changes the output by more than the limit.
    """
    rows = cache.rows
    indices = torch.randint(_CHECKED_DISTINCT_KEYS, rows.shape[:2]).to(rows.device)
    return cache._replace(rows=rows.flatten(0, 1)[indices])


def _make_steps(batch: Batch, shape: CacheShape, weights: Attention) -> list[Step]:
    """Up to the default crossover, each token is a request. A larger batch has 32 such
    decodes beside one prompt, whose shared keys favour the prefill kernels.
    """
    is_mixed = batch.tokens > DEFAULT_DECODE_TOKENS
    num_decodes = _MIXED_BATCH_DECODES if is_mixed else batch.tokens
    lengths = torch.full((batch.tokens,), batch.length)
    lengths[num_decodes:] -= torch.arange(batch.tokens - num_decodes).flip(0)
    step = random_step(batch, lengths.clamp(min=1), shape, weights)
    num_requests = num_decodes + is_mixed
    latents = _spread_cache(step.latents, num_requests)
    keys: Sequence[Cache | None] = [None] * NUM_LAYERS
    if step.keys:
        *first_keys, last_keys = _spread_cache(step.keys, num_requests)
        keys = [*first_keys, _repeat_few_keys(last_keys)]
    return [
        step._replace(latents=layer_latents, keys=layer_keys)
        for layer_latents, layer_keys in zip(latents, keys, strict=True)
    ]


@dataclass(frozen=True)
class AttentionBlock:
    shape: AttentionShape
    cache: CacheShape

    def build(self, batch: Batch) -> list[BlockRuns]:
        weights = self.shape.draw(drawn := Drawn(batch.dtype, batch.device))
        steps = _make_steps(batch, self.cache, weights)
        inputs = _make_layer_inputs(drawn, weights, batch.tokens, weights.o.rows)
        return [
            BlockRuns(
                functools.partial(_run_attention, stream, copy, step),
                functools.partial(run_unfused_attention, stream, copy, step),
                copy.read_first(),
            )
            for (stream, copy), step in zip(inputs, steps, strict=True)
        ]

    def run_self_test(self, batch: Batch) -> bool:
        config = self.shape, self.cache, batch.dtype, batch.device
        return check_stages(attention_stages(*config, batches=(batch.tokens,)))


def _run_attention(
    stream: Stream, weights: Attention, step: Step, prefetched: Sequence[Weight]
) -> torch.Tensor:
    return attention(stream, weights, step, prefetched).stream.update


@dataclass(frozen=True)
class MoeBlock:
    shape: MoeShape

    def build(self, batch: Batch) -> list[BlockRuns]:
        weights = self.shape.draw(drawn := Drawn(batch.dtype, batch.device))
        if weights.router and weights.router.bias is not None:
            weights.router.bias.zero_()  # a random one sends most tokens to few experts
        hidden_size = self.shape.get_hidden_size()
        norm = drawn.norm(hidden_size)
        inputs = _make_layer_inputs(drawn, weights, batch.tokens, hidden_size)
        return [
            BlockRuns(
                functools.partial(_run_moe, stream, norm, copy),
                functools.partial(run_unfused_moe, stream, norm, copy),
                [norm.gain, *copy.list_prefetch_weights()],
            )
            for stream, copy in inputs
        ]

    def run_self_test(self, batch: Batch) -> bool:
        return run_moe_self_test(self.shape, batch.dtype, batch.device, (batch.tokens,))


def _run_moe(
    stream: Stream, norm: RmsNorm, weights: MoeWeights, prefetched: Sequence[Weight]
) -> torch.Tensor:
    return fused_add_norm_moe(stream, norm, weights, ahead=prefetched).stream.update
