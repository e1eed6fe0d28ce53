# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The quantization config of a GGUF model: it hands each layer its part of the plan."""

from typing import Any

import torch

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.gguf.host.method import HostMoEMethod
from vllm.model_executor.layers.quantization.gguf.linear import (
    GGUFEmbeddingMethod,
    GGUFLinearMethod,
)
from vllm.model_executor.layers.quantization.gguf.moe import GGUFMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.transformers_utils.gguf import QUANTIZATION
from vllm.transformers_utils.gguf.planning.footprint import host_layers_of
from vllm.transformers_utils.gguf.planning.plan import DRAFT_MODEL, LoadPlan


class GGUFConfig(QuantizationConfig):
    plan: LoadPlan
    """Read by the front end, and sent to the workers with this object."""

    def get_name(self) -> Any:
        return QUANTIZATION

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GGUFConfig":
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.plan = LoadPlan.read(model_name)

    def get_quant_method(
        self, layer: torch.nn.Module, prefix: str
    ) -> QuantizeMethodBase | None:
        if type(layer) is VocabParallelEmbedding:  # some models give it no prefix
            prefix = "model.embed_tokens"
        assignment = self.plan.find(prefix)
        if assignment is None:
            # A plain parameter. If the plan lacks that too, the loader names it.
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            hosted = host_layers_of(get_current_vllm_config())
            if assignment.layer < hosted and not prefix.startswith(DRAFT_MODEL):
                return HostMoEMethod(assignment, layer.moe_config, self.plan)
            return GGUFMoEMethod(assignment, layer.moe_config)
        if isinstance(layer, LinearBase):
            return GGUFLinearMethod(assignment)
        return GGUFEmbeddingMethod(assignment)


def plan_in(config: VllmConfig) -> LoadPlan:
    assert isinstance(config.quant_config, GGUFConfig)
    return config.quant_config.plan
