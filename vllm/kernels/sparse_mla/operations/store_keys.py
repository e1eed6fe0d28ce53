# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer's first half: the norm of its key, RoPE, and the write to its cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import Case, Cost, Operation, Results, Use, declare
from vllm.kernels.sparse_mla import cpu, reference
from vllm.kernels.sparse_mla.calls import checked_cache, dense, in_triton
from vllm.kernels.sparse_mla.key_transform import KeyTransform


def store_keys(
    cache: torch.Tensor,
    slots: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    transform: KeyTransform,
) -> torch.Tensor:
    """Caches the indexer's transformed keys, and returns its transformed queries."""
    cache, out = checked_cache(cache, k.shape[1]), q.new_empty(q.shape)
    if min(len(slots), len(transform.positions)) < len(q):
        raise ValueError(f"Some of {len(q)} tokens have no slot or no position.")
    if len(q):
        transform = KeyTransform(
            positions=transform.positions.contiguous(),
            cos_sin=transform.cos_sin.contiguous(),
            weight=transform.weight.contiguous(),
            bias=transform.bias.contiguous(),
            eps=transform.eps,
            interleaved=transform.interleaved,
        )
        kernel = StoreKeys.kernels.choose(q.device)
        kernel(cache, slots.contiguous(), dense(q), dense(k), transform, out)
    return out


@declare
@dataclass(frozen=True)
class StoreKeys(Operation):
    heads: int
    width: int
    rope: int
    interleaved: bool
    block_size: int

    name = "store_keys"
    kernels = Kernels(cpp=cpu.store_keys, triton=in_triton("store_keys"))
    compiled_batches = (1,)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for interleaved, dtype in ((True, torch.float16), (False, torch.float32)):
            yield Case(cls(3, 40, 12, interleaved, block_size=5), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        sizes = model.index_heads, model.index_width, model.rope
        operation = cls(*sizes, interleaved=True, block_size=model.block_size)
        yield Use("indexer's cache write", model.layers, operation)

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        return {1: (self.kinds,)}  # every batch takes the same kernel

    def operands(self, batch: Batch) -> Operands:
        blocks = batch.tokens // self.block_size + 2
        return Operands(
            cache=batch.zeros(blocks, self.block_size, self.width),
            slots=batch.places(blocks * self.block_size),
            q=batch.random(batch.tokens, self.heads, self.width),
            k=batch.random(batch.tokens, self.width),
            positions=batch.places(batch.tokens),
            cos_sin=batch.random(batch.tokens, self.rope),
            weight=batch.random(self.width, dtype=torch.float32),
            bias=batch.random(self.width, dtype=torch.float32),
        )

    def _transform(self, given: Operands) -> KeyTransform:
        tensors = given.positions, given.cos_sin, given.weight, given.bias
        return KeyTransform(*tensors, eps=1e-6, interleaved=self.interleaved)

    def run(self, given: Operands) -> Results:
        transform = self._transform(given)
        return store_keys(given.cache, given.slots, given.q, given.k, transform)

    def results(self, given: Operands, returned: Results) -> Results:
        assert isinstance(returned, torch.Tensor)
        return returned, given.cache.flatten(0, 1)[given.slots]

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return reference.transform(given.q, given.k, self._transform(given))

    def cost(self, batch: Batch) -> Cost:
        return Cost(batch.tokens * self.width * batch.dtype.itemsize)
