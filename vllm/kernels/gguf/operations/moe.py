# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Routed experts, over three stacks of packed weights."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import (
    ROUNDING,
    Call,
    Case,
    Cost,
    Operation,
    Results,
    Use,
    declare,
)
from vllm.kernels.gguf import cpu, cuda, cuda_prefill, reference
from vllm.kernels.gguf.calls import (
    FEW_TOKENS,
    checked_input,
    for_few_tokens,
    for_many_tokens,
    in_triton,
)
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import RandomWeight, Shape, exact_inputs, give_factors
from vllm.utils.gguf_formats import BY_NAME

_DISTINCT_EXPERTS = 3


def moe(
    x: torch.Tensor,
    gate: PackedWeight,
    up: PackedWeight,
    down: PackedWeight,
    ids: torch.Tensor,
    scales: torch.Tensor,
) -> torch.Tensor:
    """Sums scales[t, j] * down(silu(gate(x[t])) * up(x[t])) over experts ids[t, j].

    An id of -1 stands for padding or for another rank's expert, and adds nothing.
    """
    x = checked_input(x, (gate, up))
    if not gate.rows == up.rows == down.columns:
        raise ValueError(
            f"The experts' widths differ: {gate.rows}, {up.rows} and {down.columns}."
        )
    if not (len(x) and gate.data.numel()):
        return x.new_zeros((len(x), down.rows))
    out = x.new_empty((len(x), down.rows))
    ids, scales = ids.int().contiguous(), scales.float().contiguous()
    kernel = Moe.kernels.choose(x.device, x, (gate, up, down))
    kernel(x, gate, up, down, ids, scales, out)
    return out


@declare
@dataclass(frozen=True)
class Moe(Operation):
    gate: Shape
    up: Shape
    down: Shape
    experts: int
    routes: int
    """The experts that a token uses."""
    has_factors: bool = False

    name = "moe"
    kernels = Kernels(
        cpp=cpu.moe,
        triton=in_triton("moe"),
        cuda=for_few_tokens(cuda.moe),
        cuda_prefill=for_many_tokens(cuda_prefill.moe, repeats_exactly=False),
    )
    per_token = ("x", "ids", "scales")
    kinds = 257  # enough to reach every expert
    compiled_batches = (8192, 1, 512, 2048)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for format in BY_NAME.values():
            sizes = {1: (77, 40), 32: (160, 96), 64: (192, 64)}
            hidden, width = sizes.get(format.block_values, (256, 256))
            inward, down = Shape(format, width, hidden), Shape(format, 45, width)
            yield Case(cls(inward, inward, down, experts=3, routes=3), batches=(2, 9))
        for one, other in (("NVFP4", "F8_E4M3"), ("F8_E4M3", "NVFP4")):
            gate, up = Shape.of(one, 64, 192), Shape.of(other, 64, 192)
            down = Shape.of(one, 45, 64)
            scaled = cls(gate, up, down, experts=5, routes=3, has_factors=True)
            yield Case(scaled, batches=(2, 9))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        inward = Shape.of(model.inward, model.expert_width, model.hidden)
        down = Shape.of(model.outward, model.hidden, model.expert_width)
        operation = cls(inward, inward, down, model.experts, model.routes)
        yield Use("experts", model.expert_layers, operation)

    def label(self) -> str:
        return f"{self.gate} {self.up} {self.down}"

    def _used(self, batch: Batch) -> int:
        """How many experts a batch is expected to read, if tokens choose uniformly."""
        passed_over = (1 - self.routes / self.experts) ** batch.tokens
        return round(self.experts * (1 - passed_over))

    def _ids(self, batch: Batch) -> torch.Tensor:
        """[tokens, routes]. Outside a trial, they name the first `_used` experts."""
        shape = batch.tokens, self.routes
        if batch.is_trial:
            ids = torch.randint(self.experts, shape)
            ids[::2, 1:2] = ids[8:9] = -1
            return ids
        used = self._used(batch)
        ids = torch.randint(used, shape)
        ids.view(-1)[:used] = torch.arange(used)
        return ids

    def operands(self, batch: Batch) -> Operands:
        routes = batch.tokens, self.routes
        x = exact_inputs(batch, self.gate.columns)
        weights = [
            RandomWeight(shape, batch.device, self.experts, _DISTINCT_EXPERTS)
            for shape in (self.gate, self.up, self.down)
        ]
        if self.has_factors:
            give_factors(weights)
        return Operands(
            x=x,
            weights=weights,
            ids=batch.computed(routes, torch.int32, lambda: self._ids(batch)),
            scales=batch.random(*routes, dtype=torch.float32, draw=torch.rand),
        )

    def run(self, given: Operands) -> Results:
        gate, up, down = (weight.packed for weight in given.weights)
        return moe(given.x, gate, up, down, given.ids, given.scales)

    def _rounds_hidden(self, kernel_set: KernelSet) -> bool:
        return (
            kernel_set in (KernelSet.CUDA, KernelSet.CPP)
            and not self.down.format.is_float
        )

    def regime(self, kernel_set: KernelSet, tokens: int) -> bool:
        """Whether it takes tiles, which round the weights to the input's dtype."""
        tiled = KernelSet.TRITON, KernelSet.CUDA_PREFILL
        return kernel_set in tiled and tokens > FEW_TOKENS

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        """It rounds where the kernels do.

        Some tokens' hidden values nearly cancel in down. Beside so small a result,
        the mere rounding of weights to bfloat16 would look like a fault of 3% or more.
        """
        gate, up, down = given.weights
        exact, rounds_hidden = torch.float32, self._rounds_hidden(kernel_set)
        dtype = given.x.dtype if getattr(given, "regime", False) else exact
        is_narrow = kernel_set is not KernelSet.CPP and not rounds_hidden
        out = reference.moe(
            given.x.float(),
            gate=gate.values_in(dtype)[:, gate.row_kinds],
            up=up.values_in(dtype)[:, up.row_kinds],
            down=down.values_in(dtype),
            ids=torch.where(given.ids < 0, -1, given.ids % _DISTINCT_EXPERTS),
            scales=given.scales,
            rounds_hidden=rounds_hidden,
            hidden_dtype=given.x.dtype if is_narrow else exact,
        )
        return out[:, down.row_kinds]

    def tolerance(self, dtype: torch.dtype, kernel_set: KernelSet) -> float:
        # A hidden value on a tie may round the other way, by 1/127 of its chunk's peak.
        return 3 * ROUNDING[dtype] + (3e-3 if self._rounds_hidden(kernel_set) else 0)

    def cost(self, batch: Batch) -> Cost:
        shapes = self.gate, self.up, self.down
        values = sum(shape.rows * shape.columns for shape in shapes)
        nbytes = self._used(batch) * sum(shape.nbytes for shape in shapes)
        return Cost(nbytes, flops=2 * batch.tokens * self.routes * values)

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        used = given.ids.max() + 1
        return given.but(ids=(given.ids + copy * used) % self.experts)

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        """As if the tokens came grouped, and evenly, by expert."""
        used, width, hidden = self._used(batch), self.gate.rows, self.gate.columns
        x = batch.random(used, -(-batch.tokens * self.routes // used), hidden)
        count = min(len(copies), self.experts // used)
        inward = batch.random(count * used, 2 * width, hidden).split(used)
        outward = batch.random(count * used, self.down.rows, width).split(used)

        def plain(copy: int) -> torch.Tensor:
            gates, ups = (x @ inward[copy].mT).chunk(2, dim=2)
            return (F.silu(gates) * ups) @ outward[copy].mT

        return [functools.partial(plain, copy) for copy in range(count)]
