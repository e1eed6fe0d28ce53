# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A decoder layer's two fused blocks. Each layer takes either, both or neither."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.fused.moe import fused_add_norm_moe
from vllm.kernels.fused.stream import Stream
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.moe_block import MoeBlock
from vllm.model_executor.models.gguf_deepseek.fused_attention import FusedAttentionBlock
from vllm.model_executor.models.gguf_deepseek.fused_weights import (
    get_attention_weights,
    get_norm_weights,
)


def _all_reduce_update(stream: Stream) -> tuple[torch.Tensor, torch.Tensor]:
    update, residual = stream
    assert residual is not None
    if get_tensor_model_parallel_world_size() > 1:
        update = tensor_model_parallel_all_reduce(update)
    return update, residual


class FusedLayer:
    """For uncompiled steps. A compiled one reaches the MoE block through its op."""

    def __init__(self, layer: Any, vllm_config: VllmConfig) -> None:
        self.layer = layer
        self.attention = FusedAttentionBlock(layer, vllm_config)
        owner = layer.mlp if layer.is_dense else layer.mlp.experts
        self.moe: MoeBlock | None = getattr(owner, "block", None)
        """None on a CPU."""
        self.next: FusedLayer | None = None
        """Its first weights are prefetched during this layer's last all-reduce."""
        offload = vllm_config.offload_config
        self.prefetches = not (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        )

    def fuses_attention(self, num_tokens: int) -> bool:
        return self.attention.supports_step(num_tokens)

    def fuses_norm_with_moe(self, num_tokens: int) -> bool:
        """If not, the MLP's module may still call the MoE block, after the norm."""
        moe = self.moe
        if moe is None or not 0 < num_tokens <= moe.get_max_tokens():
            return False
        return moe.is_self_contained()

    def run_attention(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        prefetch_weights = []
        if self.moe and self.prefetches and self.fuses_norm_with_moe(len(positions)):
            prefetch_weights = [
                self.layer.post_attention_layernorm.weight,
                *self.moe.get_weights().list_prefetch_weights(),
            ]
        stream = Stream(hidden_states, residual)
        stream = self.attention.run(positions, stream, prefetch_weights)
        return _all_reduce_update(stream)

    def run_moe(
        self, hidden_states: torch.Tensor, residual: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.moe is not None
        weights, prefetch_weights = self.moe.get_weights(), []
        if self.layer.is_dense:
            weights = weights._replace(shared_scale=self.layer.stream_scale)
        if self.prefetches and self.next and self.next.attention.decision.is_fused:
            prefetch_weights = get_attention_weights(self.next.layer).read_first()
        output = fused_add_norm_moe(
            Stream(hidden_states, residual),
            get_norm_weights(self.layer.post_attention_layernorm),
            weights,
            get_moe_padding_mask(len(hidden_states)),
            prefetch_weights,
        )
        return _all_reduce_update(output.stream)

    def report_backend(self) -> None:
        """`decoder_layer` is fused only where both blocks are, with all their parts."""
        assert self.moe is not None
        decision = self.attention.decision
        if decision.is_fused and self.moe.decision.reason:
            decision = self.moe.decision._replace(is_fused=False)
        groups = KernelGroup.FUSED_LAYER, KernelGroup.FUSED_MOE
        fusion.report_fusion("decoder_layer", self.layer.layer_idx, decision, *groups)


def connect(model: nn.Module, vllm_config: VllmConfig) -> Callable[..., bool] | None:
    """Selects each layer's attention backend, and links the layers.

    See `connect_layers` for the result.
    """
    if not fusion.has_cuda_stream():
        return None
    found = (getattr(module, "fused", None) for module in model.modules())
    layers = [layer for layer in found if isinstance(layer, FusedLayer)]
    for layer, next_layer in itertools.zip_longest(layers, layers[1:]):
        layer.next = next_layer
        layer.attention.select_backend()
        layer.report_backend()
    blocks = [layer.attention for layer in layers if layer.attention.decision.is_fused]
    if not blocks:
        return None
    for block in {block.get_shapes(): block for block in blocks}.values():
        block.core.reserve_fused_scratch = block.reserve_scratch

    def skips_compiled(input_ids: Any, positions: Any, *_: Any, **__: Any) -> bool:
        return blocks[0].supports_step(len(positions))

    return skips_compiled
