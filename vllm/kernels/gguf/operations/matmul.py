# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A dense layer: one input times one or more packed weights."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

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
from vllm.kernels.gguf import cpu, cuda, cuda_prefill
from vllm.kernels.gguf.calls import (
    checked_input,
    for_few_tokens,
    for_many_tokens,
    in_triton,
)
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import (
    RandomWeight,
    Shape,
    exact_inputs,
    give_factors,
    odd_width,
)
from vllm.utils.gguf_formats import BY_NAME


def matmul(x: torch.Tensor, weights: Sequence[PackedWeight]) -> torch.Tensor:
    """`x` [tokens, columns] times each weight's transpose, the results side by side."""
    x = checked_input(x, weights)
    out = x.new_empty((len(x), sum(weight.rows for weight in weights)))
    if out.numel():
        Matmul.kernels.choose(x.device, x, weights)(x, weights, out)
    return out


@declare
@dataclass(frozen=True)
class Matmul(Operation):
    weights: tuple[Shape, ...]
    has_factors: bool = False

    name = "matmul"
    kernels = Kernels(
        cpp=cpu.matmul,
        triton=in_triton("matmul"),
        cuda=for_few_tokens(cuda.matmul),
        cuda_prefill=for_many_tokens(cuda_prefill.matmul),
    )
    per_token = ("x",)
    compiled_batches = (1, 64, 256, 8192)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for format in BY_NAME:
            weight = Shape.of(format, 37, odd_width(format))
            yield Case(cls((weight,)), batches=(1, 3, 7, 70))
        fused = Shape.of("NVFP4", 37, 192), Shape.of("F8_E4M3", 21, 192)
        yield Case(cls(fused, has_factors=True), batches=(1, 3, 7, 70))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        def linear(columns: int, *rows: int) -> Matmul:
            return cls(tuple(Shape.of(model.dense, count, columns) for count in rows))

        hidden, rank, layers = model.hidden, model.q_lora, model.layers
        queries = model.heads * (model.nope + model.rope)
        index_queries = model.index_heads * model.index_width
        yield Use("q_a, kv_a", layers, linear(hidden, rank, model.latent + model.rope))
        yield Use("q_b", layers, linear(rank, queries))
        yield Use("indexer's q", layers, linear(rank, index_queries))
        yield Use("o", layers, linear(model.heads * model.value, hidden))
        for name, count, width in (
            ("MLP", model.dense_layers, model.mlp_width),
            ("shared", model.expert_layers, model.expert_width),
        ):
            yield Use(f"{name} gate, up", count, linear(hidden, width, width))
            yield Use(f"{name} down", count, linear(width, hidden))
        yield Use("output head", 1, linear(hidden, model.vocabulary), sampled_only=True)

    @property
    def rows(self) -> int:
        return sum(weight.rows for weight in self.weights)

    @property
    def columns(self) -> int:
        return self.weights[0].columns

    def label(self) -> str:
        return " ".join(map(str, self.weights))

    def operands(self, batch: Batch) -> Operands:
        weights = [RandomWeight(shape, batch.device) for shape in self.weights]
        if self.has_factors:
            give_factors(weights)
        return Operands(x=exact_inputs(batch, self.columns), weights=weights)

    def run(self, given: Operands) -> Results:
        return matmul(given.x, [weight.packed for weight in given.weights])

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        unpacks = kernel_set is KernelSet.CUDA_PREFILL
        return torch.cat([each.times(given.x, unpacks) for each in given.weights], 1)

    def cost(self, batch: Batch) -> Cost:
        nbytes = sum(weight.nbytes for weight in self.weights)
        return Cost(nbytes, flops=2 * batch.tokens * self.rows * self.columns)

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        return given.but(weights=[weight.elsewhere() for weight in given.weights])

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        weights = batch.random(len(copies), self.rows, self.columns)
        return [functools.partial(F.linear, copies[0].x, weight) for weight in weights]
