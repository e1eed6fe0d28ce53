# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The embedding: rows of a packed weight."""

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
from vllm.kernels.gguf import cpu
from vllm.kernels.gguf.calls import in_triton
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import RandomWeight, Shape, odd_width
from vllm.utils.gguf_formats import BY_NAME, PANEL_ROWS


def lookup(ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The weight's rows at `ids` [tokens]. An id without a row gives zeros."""
    out = torch.empty((len(ids), weight.columns), dtype=dtype, device=ids.device)
    if out.numel():
        Lookup.kernels.choose(ids.device)(ids.long().contiguous(), weight, out)
    return out


@declare
@dataclass(frozen=True)
class Lookup(Operation):
    weight: Shape

    name = "lookup"
    kernels = Kernels(cpp=cpu.lookup, triton=in_triton("lookup"))
    compiled_batches = (1,)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for format in BY_NAME:
            for dtype in ROUNDING:
                weight = Shape.of(format, 37, 2 * odd_width(format))
                yield Case(cls(weight), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        weight = Shape.of(model.embedding, model.vocabulary, model.hidden)
        yield Use("embedding", 1, cls(weight))

    def label(self) -> str:
        return str(self.weight)

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        return {1: (7,)}  # every batch takes the same kernel

    def operands(self, batch: Batch) -> Operands:
        rows = self.weight.rows

        def ids() -> torch.Tensor:
            ids = torch.randint(rows, (batch.tokens,))
            if batch.is_trial:  # both ends, what lies beyond them, and a row twice
                ids[:5] = torch.tensor([rows - 1, 0, -1, rows, int(ids[5])])
            return ids

        return Operands(
            ids=batch.computed((batch.tokens,), torch.int64, ids),
            weight=RandomWeight(self.weight, batch.device),
            dtype=batch.dtype,
        )

    def run(self, given: Operands) -> Results:
        return lookup(given.ids, given.weight.packed, given.dtype)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        exists = (given.ids >= 0) & (given.ids < self.weight.rows)
        rows = given.weight.values[given.weight.row_kinds[given.ids * exists]]
        return (rows * exists[:, None]).to(given.dtype).float()

    def tolerance(self, dtype: torch.dtype, kernel_set: KernelSet) -> float:
        return 0

    def cost(self, batch: Batch) -> Cost:
        return Cost(self.weight._replace(rows=batch.tokens).nbytes)

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        return given.but(ids=(given.ids + copy * PANEL_ROWS) % self.weight.rows)
