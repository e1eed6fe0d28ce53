# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The work of one rank in one step: each declared operation, and upstream's matmuls."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.model_shape import GLM_5_RANK, ModelShape
from vllm.kernels.common.operation import Call, Operation, Use, all_uses

# Released names. New code reads `GLM_5_RANK`.
LAYERS, DENSE_LAYERS = GLM_5_RANK.layers, GLM_5_RANK.dense_layers
LATENT, ROPE, ROUTES = GLM_5_RANK.latent, GLM_5_RANK.rope, GLM_5_RANK.routes
INDEX_HEADS, INDEX_WIDTH = GLM_5_RANK.index_heads, GLM_5_RANK.index_width
BLOCK = GLM_5_RANK.block_size
# Larger batches are one prompt. Smaller ones are one token of each of as many requests.
MOST_STREAMS = 256
# Beyond this, a call reads so little that its time is that of a launch.
_MOST_COPIES = 2048


@dataclass(frozen=True)
class Case:
    name: str
    per_step: int
    nbytes: int
    """The weights or cache rows that a call has to read."""
    flops: int
    calls: list[Call]
    """The same work on different memory, so that no call finds its own in a cache."""
    baseline: list[Call]
    """Empty where the calls are torch's own, or too small to compare."""
    is_on_gpus: bool = True
    """If not, a GPU runs a kernel of upstream's in its place."""


def _first_result(operation: Operation, given: Operands) -> torch.Tensor:
    results = operation.run(given)
    return results[0] if isinstance(results, tuple) else results


@dataclass(frozen=True)
class Rank:
    """Its defaults are GLM-5 in UD-Q4_K_XL, at tensor parallel size 8."""

    device: torch.device
    cold_bytes: int
    context: int = 32_768
    dense: str = GLM_5_RANK.dense
    inward: str = GLM_5_RANK.inward
    outward: str = GLM_5_RANK.outward
    fp8_cache: bool = False
    hidden: int = GLM_5_RANK.hidden
    q_lora: int = GLM_5_RANK.q_lora
    heads: int = GLM_5_RANK.heads
    experts: int = GLM_5_RANK.experts
    expert_width: int = GLM_5_RANK.expert_width
    mlp_width: int = GLM_5_RANK.mlp_width
    vocabulary: int = GLM_5_RANK.vocabulary
    top_k: int = GLM_5_RANK.top_k

    @property
    def model(self) -> ModelShape:
        sizes = {k: v for k, v in vars(self).items() if hasattr(GLM_5_RANK, k)}
        return replace(GLM_5_RANK, **sizes)

    def cases(self, tokens: int) -> Iterator[Case]:
        """Each is made when asked for, so that only one is in memory."""
        model, batch = self.model, self._batch(tokens)
        for use in all_uses(model):
            if use.operation.kernels.run_on(self.device):
                yield self._declared(use, batch)
        for name, count, rows in (
            ("router", model.expert_layers, model.experts),
            ("indexer's k", model.layers, model.index_width),
            ("indexer's weights", model.layers, model.index_heads),
        ):
            yield self._unpacked(name, count, batch, rows)

    def _batch(self, tokens: int) -> Batch:
        is_prompt = tokens > MOST_STREAMS
        return Batch(
            tokens,
            torch.bfloat16,
            self.device,
            length=tokens if is_prompt else self.context,
            requests=1 if is_prompt else tokens,
            cache_bytes=4 * self.cold_bytes,
        )

    def _copies(self, nbytes: int, tokens: int) -> int:
        """A prompt's weights pass through the cache once, whatever was there."""
        if tokens > MOST_STREAMS or self.device.type == "meta" or not nbytes:
            return 1
        return min(max(2, -(-self.cold_bytes // nbytes)), _MOST_COPIES)

    def _declared(self, use: Use, batch: Batch) -> Case:
        if use.sampled_only:
            batch = replace(batch, tokens=batch.requests)
        operation = use.operation
        cost, given = operation.cost(batch), operation.operands(batch)
        others = range(1, self._copies(cost.nbytes, batch.tokens))
        copies = [given, *(operation.elsewhere(given, copy) for copy in others)]
        return Case(
            use.name,
            use.per_step,
            cost.nbytes,
            cost.flops,
            calls=[functools.partial(_first_result, operation, c) for c in copies],
            baseline=operation.baselines(batch, copies),
            is_on_gpus=operation.kernels.triton is not None,
        )

    def _unpacked(self, name: str, count: int, batch: Batch, rows: int) -> Case:
        """A matrix that is dequantized at load, and multiplied by torch."""
        nbytes, x = 2 * rows * self.hidden, batch.random(batch.tokens, self.hidden)
        weights = batch.random(self._copies(nbytes, batch.tokens), rows, self.hidden)
        calls: list[Call] = [functools.partial(torch.mm, x, w.T) for w in weights]
        return Case(f"{name} (bf16)", count, nbytes, batch.tokens * nbytes, calls, [])
