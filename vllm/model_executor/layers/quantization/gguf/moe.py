# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Routed experts over packed weights. `moe_runner` fuses routing into them."""

from typing import Any

import torch

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.kernels.common.operation import Operation
from vllm.kernels.fused.moe import Activation, Mlp, MoeWeights
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import Shape
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import (
    FusedMoEMethodBase,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.gguf import custom_ops, fusion
from vllm.model_executor.layers.quantization.gguf.moe_runner import GGUFMoERunner
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.plan import Assignment
from vllm.transformers_utils.gguf.planning.sharding import parts_of

logger = init_logger(__name__)


def _local_experts(expert_map: torch.Tensor | None) -> list[int] | None:
    """The experts that this rank holds, in its own order."""
    if expert_map is None:
        return None
    places = expert_map.tolist()
    return sorted(
        (e for e, place in enumerate(places) if place >= 0), key=places.__getitem__
    )


def _get_unsupported_feature(layer: RoutedExperts) -> str | None:
    """The prefill, Triton and CPU kernels compute only `silu(gate) * up`."""
    if layer.activation != MoEActivation.SILU:
        return f"the activation {layer.activation.value}"
    for name in ("swiglu_limit", "swiglu_alpha", "swiglu_beta"):
        if (value := getattr(layer, name)) is not None:
            return f"{name}={value}"
    if layer.apply_router_weight_on_input:
        return "apply_router_weight_on_input"
    return "a bias" if layer.moe_config.has_bias else None


class GGUFMoEMethod(PackedMethod, FusedMoEMethodBase):
    def __init__(self, assignment: Assignment, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.assignment = assignment
        self.runner_cls = GGUFMoERunner if fusion.is_gpu() else MoERunner
        """Upstream's `FusedMoEFactory` builds this class around the experts."""

    def create_weights(self, layer: RoutedExperts, *sizes: Any, **rest: Any) -> None:
        moe, down = self.moe, self.assignment.tensors[2]
        if feature := _get_unsupported_feature(layer):
            cause = f"its packed experts do not support {feature}"
            raise GGUFError(down.path, cause, "Drop the overrides of its config")
        width = moe.intermediate_size
        if down.shape[2] % get_tensor_model_parallel_world_size():
            width = down.shape[2]  # the layer was told another, which ranks divide
        inward = (moe.num_experts, width, moe.hidden_dim)
        outward = (moe.num_experts, moe.hidden_dim, width)
        self.check_shapes([inward, inward, outward])
        experts = _local_experts(layer.expert_map)
        self.allocate(
            layer, parts_of(self.assignment, moe.tp_rank, moe.tp_size, experts)
        )
        if width % (moe.tp_size * down.block_values):
            logger.warning_once(
                "Tensor parallel size %d would cut blocks of the experts. Ranks take "
                "unequal shares of whole blocks: exact, but slower. "
                "--enable-expert-parallel avoids that.",
                moe.tp_size,
            )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
        return self.compute(layer, x, topk_ids, topk_weights)

    def compute(
        self, layer: Any, x: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        """`ids` number this rank's own experts."""
        weights = self.parameters(layer), self.formats, self.rows[0]
        return custom_ops.moe(x, ids, scales, *weights, layer.weight_factors)

    def get_expert_weights(self, layer: RoutedExperts) -> MoeWeights:
        """This rank's routed experts, if it has any, for the fused block."""
        routed = Mlp(*self.weights(layer))
        if not routed.gate.data.numel():
            return MoeWeights()
        return MoeWeights(routed=routed, activation=Activation(layer.activation.value))

    def limit_fused_tokens(self, max_tokens: int) -> int:
        return max_tokens

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        gate, up, down = shapes
        experts, routes = len(self.parts[0].matrices), self.moe.experts_per_token
        return [Moe(gate, up, down, experts, routes, self.has_factors)]

    def most_tokens(self, in_a_batch: int) -> int:
        return in_a_batch * self.moe.dp_size  # experts get all those ranks' tokens
