# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adapters on `kv_b_proj`, for attention that stays in the latent's space.

An adapter changes head h's keys by `B_k[h] @ A`, and its values by `B_v[h] @ A`. So a
query gains `q @ B_k[h] @ A`, and a result gains `B_v[h] @ A @ mixed`. The cached latent
does not change.

The slots lie side by side along the rank, and each token keeps only its own slot's
part. So the launches are the same for every batch, as a graph needs.
"""

from typing import Any

import torch

from vllm.config import LoRAConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.quantization.gguf.heads import PackedHeads
from vllm.platforms import current_platform


class PackedHeadsWithLoRA(BaseLayerWithLoRA):
    def __init__(
        self,
        base_layer: PackedHeads,
        config: Any,
        options: LoRAConfig,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.nope: int = config.qk_nope_head_dim
        heads = base_layer.quant_method.parts[0].shape[0]
        rows = self.nope + config.v_head_dim
        self.first_row = get_tensor_model_parallel_rank() * heads * rows

        slots, rank = options.max_loras, options.max_lora_rank
        # On most processors, torch multiplies 16-bit floats many times slower.
        dtype = torch.float32 if current_platform.is_cpu() else options.lora_dtype
        kind: dict[str, Any] = {"dtype": dtype, "device": device}
        self.a = torch.zeros(slots, rank, config.kv_lora_rank, **kind)
        self.b = torch.zeros(heads, rows, slots, rank, **kind)
        # Upstream's layout, [slots, 1, outputs, inputs], from which it sizes a dummy.
        self.lora_a_stacked = (self.a[:, None],)
        self.lora_b_stacked = (self.b.flatten(0, 1).transpose(0, 1)[:, None],)

    def reset_lora(self, index: int) -> None:
        self.a[index] = 0
        self.b[:, :, index] = 0

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        self.reset_lora(index)
        slot, rank = self.lora_b_stacked[0][index, 0], len(lora_a)
        mine = lora_b[self.first_row : self.first_row + len(slot)]
        self.a[index, :rank] = lora_a
        slot[: len(mine), :rank] = mine  # none for spare heads, and a dummy has too few

    def _own_slots(self, shrunk: torch.Tensor) -> torch.Tensor:
        """Zeroes the other slots' parts of [heads, tokens, slots * rank]."""
        slots, rank, _ = self.a.shape
        # Not `token_lora_indices`, whose length a compiled graph would freeze.
        chosen = self.punica_wrapper._token_lora_indices[: shrunk.shape[1]]
        owners = torch.arange(slots * rank, device=shrunk.device) // rank
        return torch.where(chosen[:, None] == owners, shrunk, 0)

    def to_latent(self, q_nope: torch.Tensor) -> torch.Tensor:
        by_head = q_nope.transpose(0, 1).to(self.a.dtype)
        shrunk = self._own_slots(by_head @ self.b[:, : self.nope].flatten(2))
        change = shrunk @ self.a.flatten(0, 1)
        return self.base_layer.to_latent(q_nope).add_(change.transpose(0, 1))

    def to_values(self, mixed: torch.Tensor) -> torch.Tensor:
        shrunk = mixed.to(self.a.dtype) @ self.a.flatten(0, 1).T
        shrunk = self._own_slots(shrunk.transpose(0, 1))
        change = shrunk @ self.b[:, self.nope :].flatten(2).mT
        return self.base_layer.to_values(mixed).add_(change.transpose(0, 1))
