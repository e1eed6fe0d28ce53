# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer's second half: a score for each key, and each token's top-k."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.cuda_library import DEFAULT_DECODE_TOKENS
from vllm.kernels.common.dispatch import FastPath, Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import (
    Call,
    Case,
    Cost,
    Operation,
    Results,
    Use,
    declare,
)
from vllm.kernels.sparse_mla import cpu, cuda, reference, samples
from vllm.kernels.sparse_mla.calls import dense, in_triton
from vllm.kernels.sparse_mla.context import Context
from vllm.utils.kernel_scratch import SCORE_BYTES

# A few threads need no more, and then the scores stay in the processor's cache.
_CPU_SCORE_BYTES = 4 << 20

_triton_score, _triton_top_k = in_triton("score"), in_triton("top_k")


def select(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    selected: torch.Tensor,
    best: torch.Tensor | None = None,
) -> None:
    """Fills `selected`, int32 [tokens, top_k], with each token's best positions.

    A key scores the sum over heads of `weights[t, h] * relu(q[t, h] . key)`. Positions
    ascend, the earliest wins a tie, and -1 pads a context shorter than top_k.
    `best`, float32 [tokens, top_k], gets the scores at those positions.
    """
    kernel, top_k = (
        Select.kernels.choose(q.device, q, cache, context),
        selected.shape[1],
    )
    q, weights = dense(q), dense(weights)
    # Contexts that fit are selected whole, and get scores only if those are wanted.
    beyond = top_k if best is None else 0
    width = -(-context.max_length // 16) * 16 if context.max_length > beyond else 0
    room = min(SCORE_BYTES, _CPU_SCORE_BYTES) if kernel is _in_cpp else SCORE_BYTES
    step = max(1, min(len(q), room // max(1, 4 * width)))
    buffer = q.new_empty((step, width), dtype=torch.float32)
    for first in range(0, len(q), step):
        tokens = slice(first, min(first + step, len(q)))
        part, scores = context.of_tokens(tokens), buffer[: tokens.stop - first]
        chosen = selected[tokens]
        kernel(q[tokens], weights[tokens], cache, part, scores, chosen, beyond)
        if best is not None and width:
            torch.gather(scores, 1, chosen.clamp(min=0).long(), out=best[tokens])


def _in_cpp(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    scores: torch.Tensor,
    selected: torch.Tensor,
    beyond: int,
) -> None:
    if scores.shape[1]:
        cpu.score(q, weights, cache, context, beyond, scores)
    cpu.top_k(scores, context.lengths, selected)


def _in_triton(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    scores: torch.Tensor,
    selected: torch.Tensor,
    beyond: int,
) -> None:
    inputs = q, weights, cache, context, beyond, scores
    if scores.shape[1] and beyond and context.arrivals is not None:
        _triton_score(*inputs, selected)  # one launch does both
        return
    if scores.shape[1]:
        _triton_score(*inputs)
    _triton_top_k(scores, context.lengths, selected)


def _in_cuda(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    scores: torch.Tensor,
    selected: torch.Tensor,
    beyond: int,
) -> None:
    if scores.shape[1]:
        cuda.score(q, weights, cache, context, beyond, scores)
    _triton_top_k(scores, context.lengths, selected)


def _small_integers(shape: tuple[int, ...]) -> torch.Tensor:
    """Their scores are exact in any order of summing."""
    return torch.randint(-2, 3, shape)


@declare
@dataclass(frozen=True)
class Select(Operation):
    heads: int
    width: int
    top_k: int
    block_size: int
    with_scores: bool = False

    name = "select"
    kernels = Kernels(
        cpp=_in_cpp,
        triton=_in_triton,
        cuda_prefill=FastPath(_in_cuda, cuda.scores, KernelGroup.PREFILL_ATTENTION),
    )
    per_token = ("q", "weights", "selected", *samples.PER_TOKEN)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        small = cls(heads=3, width=24, top_k=7, block_size=5)
        yield Case(small, dtype=torch.bfloat16)
        yield Case(replace(small, with_scores=True), (3,), torch.bfloat16)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        sizes = model.index_heads, model.index_width, model.top_k, model.block_size
        yield Use("indexer", model.layers, cls(*sizes, model.context_ranks > 1))

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        """Contexts that are selected whole, in one step of the top-k, and in three."""
        return {
            self.top_k: (self.kinds,),
            self.top_k + self.kinds: batches,
            17 * self.top_k + 1: (
                1,
                self.kinds,
                *[n for n in batches if n > DEFAULT_DECODE_TOKENS][:1],
            ),
        }

    def variants(self, given: Operands) -> Iterator[Operands]:
        """The launcher tells prefill from decode by the tokens for each request."""
        yield given
        if (tokens := len(given.q)) > len(given.block_table):
            table = given.block_table.repeat(tokens, 1)
            yield given.but(
                block_table=table, selected=torch.zeros_like(given.selected)
            )

    def operands(self, batch: Batch) -> Operands:
        row_bytes = self.width * batch.dtype.itemsize
        blocks = samples.count_blocks(batch, self.block_size, row_bytes)
        random = functools.partial(batch.random, draw=_small_integers)
        return Operands(
            q=random(batch.tokens, self.heads, self.width),
            weights=random(batch.tokens, self.heads),
            cache=random(blocks, self.block_size, self.width),
            selected=batch.zeros(batch.tokens, self.top_k, dtype=torch.int32),
            **samples.random_context(batch, blocks, self.block_size),
        )

    def run(self, given: Operands) -> Results:
        context, selected = samples.context_of(given), given.selected
        best = (
            torch.empty_like(selected, dtype=torch.float32)
            if self.with_scores
            else None
        )
        select(given.q, given.weights, given.cache, context, selected, best)
        return selected if best is None else (selected, best)

    def results(self, given: Operands, returned: Results) -> Results:
        if not self.with_scores:
            return returned
        selected, best = returned
        return selected, best.masked_fill(selected < 0, 0).int()

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        selected = torch.full_like(given.selected, -1)
        scores = torch.zeros_like(selected)
        for token, (q, weights) in enumerate(zip(given.q, given.weights, strict=True)):
            keys = reference.visible_rows(given.cache, samples.context_of(given), token)
            best = reference.best_positions(q, weights, keys, self.top_k)
            selected[token, : len(best)] = torch.tensor(best)
            scores[token, : len(best)] = reference.scores(q, weights, keys[best])
        return (selected, scores) if self.with_scores else selected

    def cost(self, batch: Batch) -> Cost:
        """A request's tokens share one read of its keys."""
        lengths = batch.lengths()
        scores = int(lengths[lengths > self.top_k].sum())
        keys = batch.requests * batch.length if scores else 0
        nbytes = keys * self.width * batch.dtype.itemsize
        return Cost(nbytes, flops=2 * scores * self.heads * self.width)

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        return samples.in_other_blocks(given, copy)

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        lengths = batch.lengths()

        def plain(given: Operands) -> torch.Tensor:
            keys = given.cache[given.block_table].flatten(1, 2)
            for part in samples.baseline_parts(batch):
                longest = int(lengths[part][-1])
                seen = keys[part] if batch.requests > 1 else keys[0, :longest]
                scores = given.weights[part, None] @ (given.q[part] @ seen.mT).relu()
                best = scores.topk(min(self.top_k, scores.shape[2])).indices
            return best

        return [functools.partial(plain, given) for given in copies]
