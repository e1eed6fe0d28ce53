# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused MoE block of one layer, and the custom op that selects it for each batch.

A dense MLP is a block with a shared expert and no routed ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.fused import moe_self_test
from vllm.kernels.fused.autotune import register_moe
from vllm.kernels.fused.moe import Mlp, MoeWeights, fused_moe
from vllm.kernels.fused.moe_self_test import MoeShape
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.fusion import FusionDecision
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.utils.torch_utils import (
    LayerNameType,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)


def get_mlp_unsupported_reason(mlp: Any) -> str | None:
    """Why `get_mlp_weights` cannot describe one of upstream's gated MLP modules."""
    linears = mlp.gate_up_proj, mlp.down_proj
    if not all(isinstance(linear.quant_method, PackedMethod) for linear in linears):
        return "a weight of an MLP is not packed"
    if any(linear.bias is not None for linear in linears):
        return "an MLP has a bias"
    if not isinstance(mlp.act_fn, SiluAndMul):
        return f"an MLP's activation is {type(mlp.act_fn).__name__}"
    if getattr(mlp, "expert_gate", None) is not None:
        return "the shared expert has a gate of its own"
    return None


def get_mlp_weights(mlp: Any) -> Mlp:
    linears = mlp.gate_up_proj, mlp.down_proj
    return Mlp(*(w for linear in linears for w in linear.quant_method.weights(linear)))


def is_empty(weights: MoeWeights) -> bool:
    """True on a rank with no shard of the routed experts, and no shared expert."""
    return not (weights.routed or weights.hosted or weights.shared)


class MoeBlock:
    """Subclasses describe the weights and supply the separate operations."""

    operator: str
    """Its name in the backend status."""

    def __init__(self) -> None:
        self.dtype: Any = get_current_vllm_config().model_config.dtype
        self.decision = FusionDecision(False)
        self.is_selected = False
        """Whether small batches call `fused_moe`."""

    def get_weights(self) -> MoeWeights:
        """Read at each call, since an offloader may have moved a parameter."""
        raise NotImplementedError

    def run_unfused(
        self, x: torch.Tensor, router_logits: torch.Tensor | None
    ) -> torch.Tensor:
        raise NotImplementedError

    def is_self_contained(self) -> bool:
        """Whether `get_weights` describes all of the block's computation."""
        return True

    def get_max_tokens(self) -> int:
        """The largest batch that is fused. 0 if none is."""
        if not self.is_selected or fusion.get_disabled_reason(KernelGroup.FUSED_MOE):
            return 0
        return fusion.get_max_fused_tokens()

    def run_fused(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None,
        is_padding: torch.Tensor | None,
    ) -> torch.Tensor:
        if is_empty(weights := self.get_weights()):
            return x.new_zeros(x.shape)
        logits = router_logits if weights.router else None
        return fused_moe(x, weights, router_logits=logits, is_padding=is_padding)

    def run(self, x: torch.Tensor, router_logits: torch.Tensor | None) -> torch.Tensor:
        """This rank's partial sum, before the all-reduce."""
        max_tokens = self.get_max_tokens()
        if 0 < len(x) <= max_tokens:
            return self.run_fused(x, router_logits, get_moe_padding_mask(len(x)))
        if 0 < max_tokens < len(x) and get_forward_context().attn_metadata is None:
            # Memory profiling: allocate the scratch of the largest fused batch too.
            logits = None if router_logits is None else router_logits[:max_tokens]
            is_padding = x.new_ones(max_tokens, dtype=torch.bool)
            self.run_fused(x[:max_tokens], logits, is_padding)
        return self.run_unfused(x, router_logits)

    def select_if_supported(self, get_module_reason: Callable[[], str | None]) -> None:
        """A collective. `get_weights` is called only without a module's reason."""

        def get_unsupported_reason() -> str | None:
            if (reason := get_module_reason()) or is_empty(self.get_weights()):
                return reason
            return self.get_weights().get_unsupported_reason(self.dtype)

        def run_self_test() -> bool:
            if is_empty(weights := self.get_weights()):
                return True
            shape, device = MoeShape.from_weights(weights), fusion.get_device()
            return moe_self_test.run_moe_self_test(shape, self.dtype, device)

        self.decision = fusion.decide_fusion(
            KernelGroup.FUSED_MOE, self.dtype, get_unsupported_reason, run_self_test
        )
        self.is_selected = self.decision.is_fused
        if self.is_selected and not is_empty(weights := self.get_weights()):
            register_moe(MoeShape.from_weights(weights))

    def report_backend(self, layer_index: int) -> None:
        group = KernelGroup.FUSED_MOE
        fusion.report_fusion(self.operator, layer_index, self.decision, group)


class DenseMlpBlock(MoeBlock):
    operator = "mlp"

    def __init__(
        self, mlp: nn.Module, run_unfused: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__()
        self.mlp, self._run_unfused = mlp, run_unfused

    def get_weights(self) -> MoeWeights:
        return MoeWeights(shared=get_mlp_weights(self.mlp))

    def run_unfused(
        self, x: torch.Tensor, router_logits: torch.Tensor | None
    ) -> torch.Tensor:
        return self._run_unfused(x)


def _run_moe_block(
    x: torch.Tensor, router_logits: torch.Tensor | None, layer_name: LayerNameType
) -> torch.Tensor:
    """A custom op, since a compiled model would trace one choice for all batches."""
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    return layer.block.run(x, router_logits)


def _run_moe_block_fake(
    x: torch.Tensor, router_logits: torch.Tensor | None, layer_name: LayerNameType
) -> torch.Tensor:
    return x.new_empty(x.shape)


direct_register_custom_op(
    "gguf_moe_block",
    _run_moe_block,
    fake_impl=_run_moe_block_fake,
    tags=(torch.Tag.needs_exact_strides,),
)
run_moe_block = eager_bypass_custom_op("gguf_moe_block", _run_moe_block)
