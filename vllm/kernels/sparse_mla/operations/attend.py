# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Attention in the latent's space, over the positions that the indexer selected."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.common.batch import Batch, Operands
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
from vllm.kernels.sparse_mla.calls import checked_cache, dense, in_triton
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.fp8_row import Fp8Row

_DENSE_KEYS = 2048  # enough for the most splits


def attend(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    context: Context,
    selected: torch.Tensor | None,
    scale: float,
    out: torch.Tensor | None = None,
    log_sums: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multi-query attention, [tokens, heads, latent], over the selected positions.

    A cache row is the latent, which is both key and value, and then the RoPE key.
    Without a selection a token attends to its whole context. With nothing to attend to,
    it gets zeros.

    `log_sums`, a contiguous float32 [tokens, heads], gets the base-2 logarithm of
    softmax's denominator. That of nothing is -1e30.
    """
    cache = checked_cache(cache, q_latent.shape[2], q_rope.shape[2])
    if out is None:
        out = q_latent.new_empty(q_latent.shape)
    elif out.shape != q_latent.shape or not out.is_contiguous():
        raise ValueError(f"The output must be a contiguous {list(q_latent.shape)}.")
    if len(out):
        dtype = out.dtype if cache.dtype == torch.uint8 else cache.dtype
        q_latent, q_rope = dense(q_latent.to(dtype)), dense(q_rope.to(dtype))
        kernel = Attend.kernels.choose(out.device, out, q_rope, cache)
        kernel(q_latent, q_rope, cache, context, selected, scale, out, log_sums)
    return out


@declare
@dataclass(frozen=True)
class Attend(Operation):
    heads: int
    latent: int
    rope: int
    top_k: int
    """With 0, attention is dense."""
    block_size: int
    fp8_row_bytes: int | None = None
    ranks: int = 1
    """That divide the cache. With more, lists are shorter, and log-sums are given."""

    name = "attend"
    kernels = Kernels(
        cpp=cpu.attend,
        triton=in_triton("attend"),
        cuda_prefill=FastPath(cuda.attend, cuda.attends, KernelGroup.PREFILL_ATTENTION),
    )
    per_token = ("q", "selected", *samples.PER_TOKEN)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        sparse = cls(heads=3, latent=72, rope=10, top_k=70, block_size=5)
        fp8 = replace(sparse, fp8_row_bytes=Fp8Row(72, 10).nbytes)
        yield Case(sparse, batches=(3,))
        yield Case(fp8, batches=(3,), dtype=torch.bfloat16)
        yield Case(replace(sparse, top_k=140, ranks=2), batches=(3,))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        sizes = model.latent, model.rope, model.top_k, model.block_size
        row_bytes = Fp8Row(model.latent, model.rope).nbytes if model.fp8_cache else None
        heads, ranks = model.heads * model.context_ranks, model.context_ranks
        yield Use("attention", model.layers, cls(heads, *sizes, row_bytes, ranks))

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def scale(self) -> float:
        """Large enough that a few keys stand out, and a wrong one shows."""
        return 3 * self.width**-0.5

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        return {(2 * self.top_k or _DENSE_KEYS) + self.kinds: batches}

    def _row_bytes(self, batch: Batch) -> int:
        return self.fp8_row_bytes or self.width * batch.dtype.itemsize

    def _cache(self, batch: Batch, blocks: int) -> torch.Tensor:
        if not (row_bytes := self.fp8_row_bytes):
            return batch.random(blocks, self.block_size, self.width)

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            rows = torch.randn(*shape[:2], self.width)
            return reference.to_fp8_rows(
                rows, Fp8Row(self.latent, self.rope), row_bytes
            )

        shape = blocks, self.block_size, row_bytes
        return batch.random(*shape, dtype=torch.uint8, draw=draw)

    def _selection(self, batch: Batch) -> torch.Tensor | None:
        shape = batch.tokens, self.top_k

        def positions() -> torch.Tensor:
            """One from each of top_k equal stretches, or all of a short context."""
            lengths = batch.lengths()[:, None]
            stretch = (lengths // self.top_k).clamp(min=1)
            within = torch.randint(1 << 30, shape) % stretch
            chosen = torch.arange(self.top_k) * stretch + within
            chosen[:, -(-self.top_k // self.ranks) :] = -1
            return chosen.masked_fill(chosen >= lengths, -1)

        return batch.computed(shape, torch.int32, positions) if self.top_k else None

    def operands(self, batch: Batch) -> Operands:
        blocks = samples.count_blocks(batch, self.block_size, self._row_bytes(batch))
        return Operands(
            q=batch.random(batch.tokens, self.heads, self.width),
            cache=self._cache(batch, blocks),
            selected=self._selection(batch),
            **samples.random_context(batch, blocks, self.block_size),
        )

    def run(self, given: Operands) -> Results:
        q_latent, q_rope = given.q.split([self.latent, self.rope], dim=2)
        rest = given.cache, samples.context_of(given), given.selected, self.scale
        if self.ranks == 1:
            return attend(q_latent, q_rope, *rest)
        log_sums = q_rope.new_empty(q_rope.shape[:2], dtype=torch.float32)
        return attend(q_latent, q_rope, *rest, log_sums=log_sums), log_sums

    def results(self, given: Operands, returned: Results) -> Results:
        """An error in a logarithm is one of its sum, however large that is."""
        return (returned[0], returned[1].exp2()) if self.ranks > 1 else returned

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        cache, results, sums = given.cache, [], []
        if self.fp8_row_bytes:
            cache = reference.from_fp8_rows(cache, Fp8Row(self.latent, self.rope))
        for token, q in enumerate(given.q):
            rows = reference.visible_rows(cache, samples.context_of(given), token)
            if self.top_k:
                rows = rows[given.selected[token][given.selected[token] >= 0]]
            results.append(reference.attend(q, rows, self.latent, self.scale))
            sums.append(reference.log_sums(q, rows, self.scale).exp2())
        out = torch.stack(results)
        return (out, torch.stack(sums)) if self.ranks > 1 else out

    def cost(self, batch: Batch) -> Cost:
        """A request's tokens share one read of each row."""
        most = self.top_k // self.ranks or batch.length
        gathered = int(batch.lengths().clamp(max=most).sum())
        nbytes = min(gathered, batch.requests * batch.length) * self._row_bytes(batch)
        return Cost(
            nbytes, flops=2 * gathered * self.heads * (self.width + self.latent)
        )

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        return samples.in_other_blocks(given, copy)

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        """A gather from a 16-bit cache, and then torch's attention."""
        cache, size = copies[0].cache, self.block_size
        if self.fp8_row_bytes:
            cache = batch.random(len(cache), size, self.width)

        def plain(given: Operands) -> torch.Tensor:
            for part in samples.baseline_parts(batch):
                places = given.selected[part].clamp(min=0)
                blocks = given.block_table[given.requests[part, None], places // size]
                keys = cache[blocks, places % size][:, None]
                q, values = given.q[part, None], keys[..., : self.latent]
                out = F.scaled_dot_product_attention(q, keys, values)
            return out

        return [functools.partial(plain, given) for given in copies]
