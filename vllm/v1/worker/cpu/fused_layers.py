# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Upstream's norm, RoPE and router, each as one call to C++ when they run eagerly."""

import functools
from typing import Any

import torch
from torch import nn

from vllm.kernels.layer import ops as small_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def _is_plain(x: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.ndim in (2, 3) and x.stride(-1) == 1


class FusedRMSNorm(RMSNorm):
    def forward_native(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if self.has_weight and self.variance_size_override is None and _is_plain(x):
            if residual is None:
                return small_ops.rms_norm(x, self.weight, self.variance_epsilon)
            if residual.shape == x.shape and _is_plain(residual):
                scale = self.weight, self.variance_epsilon
                return small_ops.add_rms_norm(x, residual, *scale)
        return super().forward_native(x, residual)


class FusedRotaryEmbedding(RotaryEmbedding):
    def _rotated(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        heads = x if x.ndim == 3 else x.unflatten(1, (-1, self.head_size))
        how = self.cos_sin_cache, not self.is_neox_style
        return small_ops.rope(heads, positions, *how).view(x.shape)

    def forward_native(
        self,
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if (
            key is not None
            and positions.ndim == 1
            and _is_plain(query)
            and _is_plain(key)
        ):
            return self._rotated(query, positions), self._rotated(key, positions)
        return super().forward_native(positions, query, key)


class FusedRouter(CPURouter):
    def _compute_routing(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        **options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_known = self.use_grouped_topk and self.scoring_func in ("sigmoid", "softmax")
        if not (is_known and _is_plain(router_logits)):
            return super()._compute_routing(
                hidden_states, router_logits, indices_type, **options
            )
        how = small_ops.Routing(
            top_k=self.top_k,
            groups=self.num_expert_group,
            groups_used=self.topk_group,
            sigmoid=self.scoring_func == "sigmoid",
            renormalize=self.renormalize,
            scale=self.routed_scaling_factor,
        )
        bias = self.e_score_correction_bias
        return small_ops.route(
            router_logits, None if bias is None else bias.float(), how
        )


@functools.cache
def register() -> None:
    """Layers and routers that are built from now on are the fused ones."""
    RMSNorm.register_oot(FusedRMSNorm)
    RotaryEmbedding.register_oot(FusedRotaryEmbedding)
    CustomOp.register_oot(FusedRouter, name=CPURouter.__name__)


def fuse_routers(model: nn.Module) -> None:
    """For a model that was built before `register`."""
    layer: Any
    for layer in model.modules():
        router: Any = getattr(layer, "router", None)
        if type(router) is CPURouter:
            fused: Any = FusedRouter(router.top_k, router.global_num_experts)
            vars(fused).update(vars(router))
            layer.router = fused
