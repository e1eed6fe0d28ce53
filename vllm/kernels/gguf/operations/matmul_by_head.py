# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Latent attention's `attn_k_b` and `attn_v_b`: a packed matrix for each head."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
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
from vllm.kernels.gguf import cpu, cuda_prefill
from vllm.kernels.gguf.calls import checked_input, for_many_tokens, in_triton
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import RandomWeight, Shape, exact_inputs, odd_width
from vllm.utils.gguf_formats import BY_NAME


def matmul_by_head(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """`x` [tokens, heads, columns] times the transpose of each head's own matrix.

    `weight` is a stack [heads, rows, columns], and the result [tokens, heads, rows].
    """
    x = checked_input(x, [weight])
    out = x.new_empty((*x.shape[:2], weight.rows))
    if out.numel():
        MatmulByHead.kernels.choose(x.device, x, [weight])(x, weight, out)
    return out


@declare
@dataclass(frozen=True)
class MatmulByHead(Operation):
    heads: int
    weight: Shape

    name = "matmul_by_head"
    kernels = Kernels(
        cpp=cpu.matmul_by_head,
        triton=in_triton("matmul_by_head"),
        cuda_prefill=for_many_tokens(cuda_prefill.matmul_by_head),
    )
    per_token = ("x",)
    compiled_batches = (1, 32, 8192)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for format in ("Q8_0", "Q5_0", "Q4_K", "IQ4_NL", "BF16"):
            operation = cls(3, Shape.of(format, 37, odd_width(format)))
            yield Case(operation, batches=(1, 3, 7, 70))
        for dtype in (torch.bfloat16, torch.float16):
            yield Case(cls(2, Shape.of("Q8_0", 70, 192)), dtype=dtype)

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        for name, rows, columns in (
            ("k_b", model.latent, model.nope),
            ("v_b", model.value, model.latent),
        ):
            # As in a file, rows that are not whole blocks of the type take Q8_0.
            fits = columns % BY_NAME[model.dense].block_values == 0
            weight = Shape.of(model.dense if fits else "Q8_0", rows, columns)
            yield Use(name, model.layers, cls(model.heads, weight))

    def operands(self, batch: Batch) -> Operands:
        columns = self.weight.columns
        # As a query's heads are: each is followed by the columns that RoPE turns.
        x = exact_inputs(batch, self.heads, columns + 64)[..., :columns]
        weight = RandomWeight(self.weight, batch.device, matrices=self.heads)
        return Operands(x=x, weight=weight)

    def run(self, given: Operands) -> Results:
        return matmul_by_head(given.x, given.weight.packed)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        unpacks = kernel_set is KernelSet.CUDA_PREFILL
        return given.weight.times(given.x.transpose(0, 1), unpacks).transpose(0, 1)

    def cost(self, batch: Batch) -> Cost:
        values = self.heads * self.weight.rows * self.weight.columns
        return Cost(self.heads * self.weight.nbytes, flops=2 * batch.tokens * values)

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        return given.but(weight=given.weight.elsewhere())

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        _, rows, columns = self.weight
        x = copies[0].x.transpose(0, 1)
        weights = batch.random(len(copies), self.heads, rows, columns)
        return [functools.partial(torch.bmm, x, weight.mT) for weight in weights]
