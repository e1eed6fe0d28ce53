# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The RMS norm, alone or after a sum. A GPU runs upstream's, which Inductor fuses."""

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

_EPS = 0.1  # large enough that a kernel without it shows


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Of each row of x [tokens, width], or of x [tokens, heads, width]."""
    return RmsNorm.kernels.choose(x.device)(x, weight, eps)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of the sum, and the sum."""
    return AddRmsNorm.kernels.choose(x.device)(x, residual, weight, eps)


@declare
@dataclass(frozen=True)
class RmsNorm(Operation):
    width: int

    name = "rms_norm"
    kernels = Kernels(cpp=cpu.rms_norm, triton=None)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for dtype in ROUNDING:
            yield Case(cls(width=77), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        yield Use("q_a's norm", model.layers, cls(model.q_lora))
        yield Use("kv_a's norm", model.layers, cls(model.latent))

    def operands(self, batch: Batch) -> Operands:
        # As the latent is: cut from the result of a fused matmul.
        x = batch.random(batch.tokens, self.width + 64)[:, : self.width]
        return Operands(x=x, weight=batch.random(self.width))

    def run(self, given: Operands) -> Results:
        return rms_norm(given.x, given.weight, _EPS)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return reference.rms_norm(given.x, given.weight, _EPS)

    def cost(self, batch: Batch) -> Cost:
        return Cost(2 * batch.tokens * self.width * batch.dtype.itemsize)


@declare
@dataclass(frozen=True)
class AddRmsNorm(RmsNorm):
    name = "add_rms_norm"
    kernels = Kernels(cpp=cpu.add_rms_norm, triton=None)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        yield Use("the stream's norm", 2 * model.layers, cls(model.hidden))

    def operands(self, batch: Batch) -> Operands:
        residual = batch.random(batch.tokens, self.width)
        return super().operands(batch).but(residual=residual)

    def run(self, given: Operands) -> Results:
        return add_rms_norm(given.x, given.residual, given.weight, _EPS)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        total = given.x.float() + given.residual.float()
        return reference.rms_norm(total, given.weight, _EPS), total

    def cost(self, batch: Batch) -> Cost:
        return Cost(2 * super().cost(batch).nbytes)
