# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The write of each token's row to attention's cache, as it is or in fp8."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import (
    ROUNDING,
    Case,
    Cost,
    Operation,
    Results,
    Use,
    declare,
)
from vllm.kernels.sparse_mla import cpu, reference
from vllm.kernels.sparse_mla.calls import checked_cache, dense, in_triton
from vllm.kernels.sparse_mla.fp8_row import Fp8Row


def store(cache: torch.Tensor, slots: torch.Tensor, *parts: torch.Tensor) -> None:
    """Writes the parts, [tokens, width] each, side by side. Skips negative slots."""
    cache = checked_cache(cache, *(part.shape[1] for part in parts))
    if not (tokens := min(len(slots), len(parts[0]))):
        return
    slots, rows = slots.contiguous(), [dense(part[:tokens]) for part in parts]
    if cache.dtype == torch.uint8:
        StoreFp8.kernels.choose(cache.device)(cache, slots, *rows)
    else:
        rows = [part.to(cache.dtype) for part in rows]
        Store.kernels.choose(cache.device)(cache, slots, rows)


@declare
@dataclass(frozen=True)
class Store(Operation):
    latent: int
    rope: int
    block_size: int

    name = "store"
    kernels = Kernels(cpp=cpu.store, triton=in_triton("store"))
    compiled_batches = (1,)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for dtype in ROUNDING:
            yield Case(cls(latent=75, rope=9, block_size=5), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        if not model.fp8_cache:
            operation = cls(model.latent, model.rope, model.block_size)
            yield Use("cache write", model.layers, operation)

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        return {1: (2 * self.block_size - 1,)}  # every batch takes the same kernel

    def _cache_row(self, batch: Batch) -> tuple[int, torch.dtype]:
        return self.latent + self.rope, batch.dtype

    def operands(self, batch: Batch) -> Operands:
        blocks = batch.tokens // self.block_size + 1
        width, dtype = self._cache_row(batch)
        return Operands(
            cache=batch.zeros(blocks, self.block_size, width, dtype=dtype),
            slots=batch.places(blocks * self.block_size),
            rows=batch.random(batch.tokens, self.latent + self.rope),
        )

    def run(self, given: Operands) -> Results:
        store(given.cache, given.slots, *given.rows.split([self.latent, self.rope], 1))
        return given.cache

    def results(self, given: Operands, returned: Results) -> Results:
        return given.cache.flatten(0, 1)[given.slots]

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return given.rows.float()

    def tolerance(self, dtype: torch.dtype, kernel_set: KernelSet) -> float:
        return 0

    def cost(self, batch: Batch) -> Cost:
        width, dtype = self._cache_row(batch)
        return Cost(batch.tokens * width * dtype.itemsize)


@declare
@dataclass(frozen=True)
class StoreFp8(Store):
    row_bytes: int

    name = "store_fp8"
    kernels = Kernels(cpp=cpu.store_fp8, triton=in_triton("store_fp8"))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for dtype in ROUNDING:
            yield Case(cls(75, 9, 5, row_bytes=Fp8Row(75, 9).nbytes), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        if model.fp8_cache:
            row_bytes = Fp8Row(model.latent, model.rope).nbytes
            operation = cls(model.latent, model.rope, model.block_size, row_bytes)
            yield Use("cache write", model.layers, operation)

    def _cache_row(self, batch: Batch) -> tuple[int, torch.dtype]:
        return self.row_bytes, torch.uint8

    def results(self, given: Operands, returned: Results) -> Results:
        stored = given.cache.flatten(0, 1)[given.slots].cpu()
        return reference.from_fp8_rows(stored, Fp8Row(self.latent, self.rope))

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return reference.round_to_fp8(given.rows, self.latent)
