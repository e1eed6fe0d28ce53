# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rotary position embedding. A GPU runs upstream's, which Inductor fuses."""

from collections.abc import Iterator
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
from vllm.kernels.layer import cpu, reference


def rope(
    x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """Rotates the first columns of x [tokens, heads, width].

    `cos_sin` is [positions, rotated columns]: the cosines, then the sines.
    """
    return Rope.kernels.choose(x.device)(x, positions, cos_sin, interleaved)


@declare
@dataclass(frozen=True)
class Rope(Operation):
    heads: int
    width: int
    rotated: int
    interleaved: bool = True

    name = "rope"
    kernels = Kernels(cpp=cpu.rope, triton=None)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for interleaved in (True, False):
            for dtype in ROUNDING:
                yield Case(cls(3, 40, rotated=12, interleaved=interleaved), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        for name, heads in (("queries' RoPE", model.heads), ("key's RoPE", 1)):
            yield Use(name, model.layers, cls(heads, model.rope, rotated=model.rope))

    def operands(self, batch: Batch) -> Operands:
        return Operands(
            # As a query's heads are: after the columns that RoPE leaves alone.
            x=batch.random(batch.tokens, self.heads, 64 + self.width)[..., 64:],
            positions=batch.places(batch.tokens + 3),
            cos_sin=batch.random(batch.tokens + 3, self.rotated),
        )

    def run(self, given: Operands) -> Results:
        return rope(given.x, given.positions, given.cos_sin, self.interleaved)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return reference.rope(given.x, given.positions, given.cos_sin, self.interleaved)

    def cost(self, batch: Batch) -> Cost:
        return Cost(2 * batch.tokens * self.heads * self.width * batch.dtype.itemsize)
