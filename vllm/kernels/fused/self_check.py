# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The start-up check of a fused layer. If it fails, the separate operations serve."""

import functools
from collections.abc import Iterator

import torch

from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.self_check import KernelMismatch, compare, own_defaults
from vllm.kernels.fused import reference
from vllm.kernels.fused.samples import (
    AttentionShape,
    CacheShape,
    Drawn,
    random_step,
)
from vllm.kernels.gguf import cuda

# Between them they take every kernel, with and without splits and whole batches.
TOKENS = (1, 5, 35)
# In units of top_k: a context that several thread blocks select from.
_LONGEST = 17
# Takes top_k's role in the lengths of dense attention.
_DENSE_SEQ_LEN = 256
_BLOCK_NAMES = {KernelGroup.FUSED_LAYER: "layer", KernelGroup.FUSED_MOE: "MoE block"}


def lengths_for(tokens: int, top_k: int) -> torch.Tensor:
    """A long context, then some around the top-k and under it, and padding."""
    near = top_k + torch.tensor([1, 0, 77, 1 - top_k, -top_k, -top_k // 2])
    lengths = torch.cat([torch.tensor([_LONGEST * top_k + 1]), near.repeat(tokens)])
    return lengths[: max(1, tokens - 1)]


def attention_stages(
    shape: AttentionShape,
    cache: CacheShape,
    dtype: torch.dtype,
    device: torch.device,
    batches: tuple[int, ...] = TOKENS,
) -> Iterator[reference.Stage]:
    weights = shape.draw(drawn := Drawn(dtype, device))
    for tokens in batches:
        lengths = lengths_for(tokens, cache.top_k or _DENSE_SEQ_LEN)
        step = random_step(Batch(tokens, dtype, device), lengths, cache, weights)
        stream = drawn.stream(tokens, weights.kv_a.columns, starts=tokens % 5 == 0)
        yield from reference.attention_stages(drawn, stream, weights, step)


@own_defaults()
def check_stages(
    stages: Iterator[reference.Stage], group: KernelGroup = KernelGroup.FUSED_LAYER
) -> bool:
    """Returns whether all stages match. A failure disables `group`."""
    try:
        for name, actual, expected in stages:
            compare(f"{name} for {len(actual)} tokens", actual, expected)
    except (KernelMismatch, cuda.LaunchError) as failure:
        STATUS.disable(group, f"the fused {_BLOCK_NAMES[group]}'s {failure}")
        return False
    return True


@functools.cache
def attention_passes(
    shape: AttentionShape, cache: CacheShape, dtype: torch.dtype, device: torch.device
) -> bool:
    return check_stages(attention_stages(shape, cache, dtype, device))
