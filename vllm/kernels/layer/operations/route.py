# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The choice of each token's experts. A GPU runs upstream's kernel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import (
    Case,
    Cost,
    Operation,
    Results,
    Use,
    declare,
)
from vllm.kernels.layer import cpu, reference
from vllm.kernels.layer.cpu import Routing


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, how: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weights and experts, [tokens, top_k] each, from [tokens, experts].

    The bias steers the choice, not the weights.
    """
    return Route.kernels.choose(logits.device)(logits, bias, how)


@declare
@dataclass(frozen=True)
class Route(Operation):
    experts: int
    routes: int
    groups: int = 1
    groups_used: int = 1
    sigmoid: bool = True
    """With a bias and renormalized, as in GLM-5. If not, DeepSeek-V2's softmax."""

    name = "route"
    kernels = Kernels(cpp=cpu.route, triton=None)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for sigmoid in (True, False):
            yield Case(cls(37, routes=5, sigmoid=sigmoid))
            yield Case(cls(35, routes=6, groups=5, groups_used=2, sigmoid=sigmoid))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        yield Use("routing", model.expert_layers, cls(model.experts, model.routes))

    def operands(self, batch: Batch) -> Operands:
        random = functools.partial(batch.random, dtype=torch.float32)
        return Operands(
            logits=random(batch.tokens, self.experts),
            bias=random(self.experts) / 8 if self.sigmoid else None,
            how=Routing(
                top_k=self.routes,
                groups=self.groups,
                groups_used=self.groups_used,
                sigmoid=self.sigmoid,
                renormalize=self.sigmoid,
                scale=2.5,
            ),
        )

    def run(self, given: Operands) -> Results:
        return route(given.logits, given.bias, given.how)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return reference.route(given.logits, given.bias, given.how)

    def cost(self, batch: Batch) -> Cost:
        return Cost(batch.tokens * self.experts * torch.float32.itemsize)
