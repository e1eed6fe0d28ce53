# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Upstream's manager of a worker's adapters, with our readers and our layers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.lora.gguf.heads import PackedHeadsWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.quantization.gguf.config import plan_in
from vllm.model_executor.layers.quantization.gguf.linear import GGUFLinearMethod
from vllm.model_executor.models.gguf_deepseek.attention import LatentAttention
from vllm.model_executor.models.gguf_deepseek.cores import AbsorbedCore
from vllm.transformers_utils.gguf.adapters import loading, peft
from vllm.transformers_utils.gguf.adapters.targets import KV_B, Base, last_part


@contextlib.contextmanager
def _stand_in_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Upstream asks a layer's `weight` for its device and dtype. Ours have none."""
    packed: list[Any] = [
        layer
        for layer in model.modules()
        if isinstance(vars(layer).get("quant_method"), GGUFLinearMethod)
    ]
    for layer in packed:
        layer.weight = torch.empty(0, dtype=layer.quant_method.dtype, device=device)
    yield
    for layer in packed:
        del layer.weight


class GGUFLoRAManager(LRUCacheWorkerLoRAManager):
    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        embedding_modules: dict[str, str],
    ) -> None:
        # DeepSeek's and GLM's classes do not declare their table.
        tables = {"embed_tokens": "input_embeddings"} | embedding_modules
        super().__init__(vllm_config, device, tables)
        plan, options = plan_in(vllm_config), vllm_config.lora_config
        assert options is not None
        self.base = Base(vllm_config.model_config, plan, options)
        # With this list, upstream wraps no routers, and fails on a layer
        # that it cannot wrap. Without it, it would pass over that layer.
        self.lora_config = copy.copy(options)
        self.lora_config.target_modules = sorted(self.base.layers)

    def create_lora_manager(self, model: nn.Module, vllm_config: VllmConfig) -> Any:
        for name, module in list(model.named_modules()):
            if isinstance(module, MoERunner):  # upstream goes by this, not by the list
                module.moe_config.is_lora_enabled = False
            is_latent = isinstance(module, LatentAttention)
            if is_latent and f"{name}.{KV_B}" in self.base.layers:
                self._wrap_heads(module)
        with _stand_in_weights(model, self.device):
            model = super().create_lora_manager(model, vllm_config)
        # The dummy adapter of a warm-up covers these.
        manager = self._adapter_manager
        manager.supported_lora_modules = list(set(map(last_part, manager.modules)))
        return model

    def _wrap_heads(self, attention: Any) -> None:
        core = attention.mla_attn
        assert isinstance(core, AbsorbedCore), "The checks before a start see to this"
        attention.kv_b_proj = core.kv_b_proj = PackedHeadsWithLoRA(
            attention.kv_b_proj, self.base.config, self.lora_config, self.device
        )

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        path, base = lora_request.lora_path, self.base
        if isinstance(lora_request, _TensorLoRARequest):  # a trainer's, in this process
            config, tensors = lora_request._peft_config, lora_request._lora_tensors
            on_host = {name: t.detach().cpu() for name, t in (tensors or {}).items()}
            read = peft.from_tensors(path, config, on_host, base)
            adapter = loading.fitted(path, read, base)
        else:
            adapter = loading.load(path, base)
        weights = {
            name: LoRALayerWeights(name, len(a), len(a), a, b)
            for name, (a, b) in adapter.items()
        }
        rank = max(layer.rank for layer in weights.values())
        return LoRAModel(lora_request.lora_int_id, rank, weights)
