# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the fused MoE block for any model class that builds upstream's MoE layer."""

from typing import Any

import torch

from vllm.config import get_current_vllm_config
from vllm.kernels.common.backend_report import explain_cuda_unavailable
from vllm.kernels.fused.moe import MoeWeights, Router, RoutingConfig
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import (
    FusedTopKBiasRouter,
)
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import (
    FusedTopKRouter,
)
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    GroupedTopKRouter,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.fusion import FusionDecision
from vllm.model_executor.layers.quantization.gguf.moe_block import (
    MoeBlock,
    get_mlp_unsupported_reason,
    get_mlp_weights,
    run_moe_block,
)
from vllm.utils.torch_utils import _encode_layer_name

# Those whose whole computation a `RoutingConfig` describes.
_STANDARD_ROUTERS = GroupedTopKRouter, FusedTopKRouter, FusedTopKBiasRouter, CPURouter


def _explain_separate_routing(runner: MoERunner) -> str | None:
    """Why upstream's runner must select the experts. Reads only the configuration."""
    config, moe = get_current_vllm_config(), runner.moe_config
    experts = runner.routed_experts
    transforms = runner.routed_input_transform, runner.routed_output_transform
    conditions = {
        "LoRA is enabled": config.lora_config is not None,
        "ranks exchange tokens": (
            moe.dp_size * moe.pcp_size > 1 or moe.is_sequence_parallel
        ),
        "EPLB is enabled": config.parallel_config.enable_eplb,
        "routed experts are recorded": (
            config.aux_output_config.enable_return_routed_experts
        ),
        "the model has custom routing": (
            not isinstance(runner.router, _STANDARD_ROUTERS)
            or experts.custom_routing_function is not None
            or experts.hash_indices_table is not None
            or runner.shared_expert_gate is not None
        ),
        "the experts' input or output is transformed": transforms != (None, None),
    }
    return next((reason for reason, holds in conditions.items() if holds), None)


class RoutedMoeBlock(MoeBlock):
    operator = "moe"

    def __init__(self, runner: MoERunner) -> None:
        super().__init__()
        self.runner, self.experts = runner, runner.routed_experts
        self.method: Any = self.experts.quant_method
        shared_experts = runner.shared_experts
        self.shared_mlp = None if shared_experts is None else shared_experts._layer
        self.fuses_shared_mlp = self.shared_mlp is not None

        self.routed_scale, self.shared_scale = runner.routed_scaling_factor, 1.0
        if (
            runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
            and self.shared_mlp is not None
            and self.dtype == torch.float16
        ):  # the model divides its whole residual by the factor
            self.routed_scale, self.shared_scale = 1.0, 1 / self.routed_scale

    def _get_gate_weight(self) -> torch.Tensor | None:
        """None if the router logits are computed outside the fused block."""
        gate = self.runner.gate
        weight = getattr(gate, "weight", None)
        if weight is None or getattr(gate, "bias", None) is not None:
            return None
        return weight if weight.dtype == self.dtype else None

    def _get_router(self) -> Router:
        experts, router = self.experts, self.runner.router
        is_grouped = experts.use_grouped_topk
        config = RoutingConfig(
            top_k=experts.top_k,
            num_groups=(is_grouped and experts.num_expert_group) or 1,
            topk_groups=(is_grouped and experts.topk_group) or 1,
            scoring_func=experts.scoring_func,
            renormalize=experts.renormalize,
            scale=getattr(router, "routed_scaling_factor", 1.0) * self.routed_scale,
        )
        bias = getattr(router, "e_score_correction_bias", None)
        return Router(self._get_gate_weight(), bias, config, experts.expert_map)

    def get_weights(self) -> MoeWeights:
        weights: MoeWeights = self.method.get_expert_weights(self.experts)
        if weights.routed or weights.hosted:
            weights = weights._replace(router=self._get_router())
        if not self.fuses_shared_mlp:
            return weights
        shared = get_mlp_weights(self.shared_mlp)
        return weights._replace(shared=shared, shared_scale=self.shared_scale)

    def is_self_contained(self) -> bool:
        return self.fuses_shared_mlp and self._get_gate_weight() is not None

    def get_max_tokens(self) -> int:
        return self.method.limit_fused_tokens(super().get_max_tokens())

    def run_fused(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None,
        is_padding: torch.Tensor | None,
    ) -> torch.Tensor:
        if self.runner.gate is not None and self._get_gate_weight() is None:
            router_logits, _ = self.runner.gate(x)
        out = super().run_fused(x, router_logits, is_padding)
        if self.shared_mlp is None or self.fuses_shared_mlp:
            return out
        return out.add_(self.shared_mlp(x), alpha=self.shared_scale)

    def run_unfused(
        self, x: torch.Tensor, router_logits: torch.Tensor | None
    ) -> torch.Tensor:
        logits = x if router_logits is None else router_logits  # a gate replaces x
        if self.shared_mlp is None:
            routed = self.runner._forward_impl(x, logits, None)
            return routed if self.routed_scale == 1 else routed.mul_(self.routed_scale)
        shared, routed = self.runner._forward_impl(x, logits, x)
        if self.shared_scale == 1:
            return torch.add(shared, routed, alpha=self.routed_scale)
        return torch.add(routed, shared, alpha=self.shared_scale)

    def select_backend(self, routing_reason: str | None) -> None:
        """A collective. Fuses as much as possible, and says what stays separate."""
        shared = self.shared_mlp
        self.select_if_supported(
            lambda: routing_reason or (shared and get_mlp_unsupported_reason(shared))
        )
        whole = self.decision
        if whole.is_fused or whole.is_fallback:
            return
        self.fuses_shared_mlp = False
        if shared is not None and not routing_reason:
            self.select_if_supported(lambda: None)
        if self.is_selected:
            reason = f"the shared expert runs separately, since {whole.reason}"
            self.decision = FusionDecision(True, reason)
        elif not self.decision.is_fallback and self._supports_given_routes():
            reason = f"routing runs separately, since {self.decision.reason}"
            self.decision = FusionDecision(True, reason)

    def _supports_given_routes(self) -> bool:
        """Whether `ops.moe` runs upstream's top-k ids on the fused block's kernels."""
        weights = self.method.get_expert_weights(self.experts)
        return (
            weights.routed is not None
            and not explain_cuda_unavailable(self.dtype)
            and not weights.get_unsupported_reason(self.dtype)
        )


class GGUFMoERunner(MoERunner):
    """On a GPU, `GGUFMoEMethod` gives its layer this class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        routing_reason = _explain_separate_routing(self)
        self.uses_block_op = routing_reason is None
        """Independent of the self-tests, which are not in the compile cache's key."""
        self.block = RoutedMoeBlock(self)
        if fusion.has_cuda_stream():
            self.block.select_backend(routing_reason)
            self.block.report_backend(self.layer_id)

    def forward(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if not self.uses_block_op:
            return super().forward(
                hidden_states, router_logits, input_ids, shared_experts_input
            )
        assert shared_experts_input is None, "only an input transform needs it"
        logits = router_logits if self.gate is None else None
        out = run_moe_block(hidden_states, logits, _encode_layer_name(self.layer_name))
        return self._maybe_reduce_final_output(out, trunc_size=None)
