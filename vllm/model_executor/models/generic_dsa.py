# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""When a sparse-attention model runs on the generic class, with our indexer.

On CUDA, upstream resolves these models to classes that need DeepGEMM. A config can
also ask for this path on any device, with `generic_indexer: true`. The registry calls
this module early, so it imports little.
"""

from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# To the registry's names for the classes in `deepseek_v2.py` and `deepseek_mtp.py`.
_GENERIC = {
    "GlmMoeDsaForCausalLM": "GenericGlmMoeDsaForCausalLM",
    "DeepseekV32ForCausalLM": "DeepseekV3ForCausalLM",
    "DeepseekV32MTPModel": "DeepSeekMTPModel",
}
_SETTING_NAMES = ("generic_indexer", "portable_indexer")  # and its former name
_SPECIALIZED_MODULE = "vllm.models.deepseek_v32"


def uses_generic_indexer(model_config: "ModelConfig | None") -> bool:
    hf_config = getattr(model_config, "hf_config", None)
    if any(getattr(hf_config, name, False) for name in _SETTING_NAMES):
        return True
    if not current_platform.is_cuda():
        return False
    from vllm.utils import deep_gemm

    if envs.VLLM_USE_DEEP_GEMM:
        return not deep_gemm.is_deep_gemm_supported()
    # Upstream's indexer ignores that setting, and so uses DeepGEMM if it is there.
    return not (current_platform.support_deep_gemm() and deep_gemm.has_deep_gemm())


def uses_generic_class(model_config: "ModelConfig") -> bool:
    is_sparse = not _GENERIC.keys().isdisjoint(model_config.architectures)
    return is_sparse and uses_generic_indexer(model_config)


def registry_name(
    architecture: str, registered: Any, model_config: "ModelConfig"
) -> str:
    """The name to resolve. A class that a plugin or the user registered is kept."""
    is_stock = getattr(registered, "module_name", None) == _SPECIALIZED_MODULE
    if is_stock and architecture in _GENERIC and uses_generic_indexer(model_config):
        return _GENERIC[architecture]
    return architecture


def indexer_class(model_config: "ModelConfig", default: type) -> type:
    if not uses_generic_indexer(model_config):
        return default
    from vllm.model_executor.models.generic_indexer import GenericIndexer

    return GenericIndexer


def index_topk_pattern(config: Any) -> Any:
    """F for each layer that computes a top-k, and S for each that reuses one."""
    if kinds := getattr(config, "indexer_types", None):
        return "".join(kind[0].upper() for kind in kinds)
    return getattr(config, "index_topk_pattern", None)
