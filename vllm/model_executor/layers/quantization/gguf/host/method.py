# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A layer's routed experts in host memory, with a share for each team of threads.

They are no parameters of the layer, so nothing of vLLM's moves them to the GPU.
"""

from typing import Any

import torch

from vllm.config import get_current_vllm_config
from vllm.kernels.common.operation import Operation
from vllm.kernels.fused.moe import Mlp, MoeWeights
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import Shape
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.gguf.host import memory
from vllm.model_executor.layers.quantization.gguf.host.runtime import runtime_of
from vllm.model_executor.layers.quantization.gguf.moe import GGUFMoEMethod
from vllm.transformers_utils.gguf.planning.plan import Assignment, LoadPlan
from vllm.transformers_utils.gguf.planning.sharding import Part, narrower_experts


class HostMoEMethod(GGUFMoEMethod):
    """`parts` are gate, up and down of one share, and then those of the next."""

    def __init__(
        self, assignment: Assignment, moe: FusedMoEConfig, plan: LoadPlan
    ) -> None:
        super().__init__(assignment, moe)
        self.runtime = runtime_of(get_current_vllm_config(), plan, moe)
        self._is_draft = assignment.target not in plan.assignments

    def allocate(self, layer: torch.nn.Module, parts: list[Part]) -> None:
        teams, self.parts, self._data = self.runtime.teams, [], []
        # Teams that do not divide the blocks take turns at the larger shares.
        shares = [
            narrower_experts(
                parts, (n + self.assignment.layer) % len(teams), len(teams)
            )
            for n in range(len(teams))
        ]
        for team, share in zip(teams, shares, strict=True):
            self.parts += share
            self._data += [
                memory.zeros(p.packed_shape, torch.uint8, team) for p in share
            ]
        self.has_factors, self._factors = any(p.tensor.factors for p in parts), None
        if self.has_factors and self.parts:
            shape = len(self.parts), len(parts[0].matrices)
            self._factors = memory.zeros(shape, torch.float32, teams[0]).fill_(1)
        weights = iter(self.weights(layer))
        by_team = [Mlp(*(next(weights) for _ in s)) if s else None for s in shares]
        self.layer = self.runtime.add(by_team, follows=not self._is_draft)

    def parameters(self, layer: torch.nn.Module) -> list[torch.Tensor]:
        return self._data

    def factors(self, layer: torch.nn.Module) -> torch.Tensor | None:
        return self._factors

    def get_expert_weights(self, layer: Any) -> MoeWeights:
        return MoeWeights(hosted=self.layer.hosted)

    def limit_fused_tokens(self, max_tokens: int) -> int:
        """From the threshold on, the experts are uploaded."""
        return min(max_tokens, self.runtime.threshold - 1)

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        """Those of the uploaded pieces."""
        routes, operations = self.moe.experts_per_token, list[Operation]()
        for weights, experts in self.layer.pieces:
            gate, up, down = (Shape(*weight[1:]) for weight in weights)
            operations.append(
                Moe(gate, up, down, len(experts), routes, self.has_factors)
            )
        return operations

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        self.runtime.prepare(self.layer)

    def compute(
        self, layer: Any, x: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        """Within vLLM's own op for the layer, so compiling freezes no choice."""
        return self.runtime.moe(self.layer, x, ids, scales)
