# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The feed-forward half of a layer: a router, its experts, and a shared expert."""

import copy
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization.gguf.config import plan_in
from vllm.model_executor.layers.quantization.gguf.host.method import HostMoEMethod
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE, RoutedScaleMode
from vllm.transformers_utils.gguf.planning.sharding import padded_size
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)


def _choose(
    x: torch.Tensor, top_k: int, layer_name: LayerNameType
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weights and experts, [tokens, top_k] each.

    An op of its own, since the gate picks its kernel by the number of tokens and the
    router reads the step's padding. A compiled graph would freeze both.
    """
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    logits, _ = layer.gate(x)
    return layer.router.select_experts(x, logits, topk_indices_dtype=torch.int32)


def _choose_fake(
    x: torch.Tensor, top_k: int, layer_name: LayerNameType
) -> tuple[torch.Tensor, torch.Tensor]:
    weights = x.new_empty((x.shape[0], top_k), dtype=torch.float32)
    return weights, torch.empty_like(weights, dtype=torch.int32)


direct_register_custom_op("gguf_choose_experts", _choose, fake_impl=_choose_fake)
choose_experts = eager_bypass_custom_op("gguf_choose_experts", _choose)


def padded_width(vllm_config: VllmConfig, prefix: str, width: int) -> int:
    """The width of the MLP at `prefix`, with the zeros that let ranks divide it."""
    down = plan_in(vllm_config).require(f"{prefix}.down_proj")
    return padded_size(down, width, get_tensor_model_parallel_world_size())


def _divisible(vllm_config: VllmConfig, config: Any, prefix: str) -> Any:
    """A config from which upstream builds a padded shared expert, if one is needed.

    Routed experts are told the same width, but take their true shares from the plan.
    """
    width, ranks = config.moe_intermediate_size, get_tensor_model_parallel_world_size()
    if width % ranks == 0 or vllm_config.parallel_config.use_sequence_parallel_moe:
        return config  # in the second case, no expert is divided
    padded = copy.copy(config)
    padded.n_shared_experts = 1
    padded.moe_intermediate_size = padded_width(
        vllm_config, f"{prefix}.shared_experts", width * config.n_shared_experts
    )
    return padded


class Experts(DeepseekV2MoE):
    """Upstream's modules and its placement of experts on ranks, with our steps."""

    def __init__(self, vllm_config: VllmConfig, config: Any, prefix: str) -> None:
        parallel = vllm_config.parallel_config
        super().__init__(
            _divisible(vllm_config, config, prefix),
            parallel,
            quant_config=vllm_config.quant_config,
            prefix=prefix,
            routed_scale_mode=RoutedScaleMode.OUTPUT_FP16_GUARD,
        )
        self.top_k: int = config.num_experts_per_tok
        self.exchanges_tokens = (
            parallel.data_parallel_size * parallel.prefill_context_parallel_size > 1
        )
        method = self.experts.routed_experts.quant_method
        self.is_on_the_host = isinstance(method, HostMoEMethod)
        self.uses_block_op: bool = getattr(self.experts, "uses_block_op", False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        # Upstream sends tokens to their experts' ranks. It also has the shared expert
        # on a stream of its own, which then runs while the host computes. On a GPU,
        # its runner is a `GGUFMoERunner`, which selects the fused block.
        if self.exchanges_tokens or self.is_on_the_host or self.uses_block_op:
            return super().forward(x)
        name = _encode_layer_name(self.experts.layer_name)
        weights, ids = choose_experts(x, self.top_k, name)
        routed = self.experts.routed_experts.forward_modular(x, weights, ids)
        assert self.shared_experts is not None
        total = self._add(routed, self.shared_experts(x))
        return tensor_model_parallel_all_reduce(total) if self.tp_size > 1 else total

    def _add(self, routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        """`scale * routed + shared`. In float16, the stream holds that / scale."""
        if routed.dtype == torch.float16:
            return torch.add(routed, shared, alpha=1 / self.routed_scaling_factor)
        return torch.add(shared, routed, alpha=self.routed_scaling_factor)
