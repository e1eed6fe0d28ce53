# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks of the LoRA options of a GGUF model, made before any worker starts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger
from vllm.transformers_utils.gguf import GGUFError, name_some
from vllm.transformers_utils.gguf.adapters.targets import KV_B, Base, last_part
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

_ABSORBING = (AttentionBackendEnum.TRITON_MLA_SPARSE, AttentionBackendEnum.GENERIC_MLA)


def _kinds(names: Iterable[str]) -> set[str]:
    return set(map(last_part, names))


def _check_target_modules(base: Base) -> None:
    chosen = base.options.target_modules or ()
    # A list may serve several models, but experts and routers would be passed over.
    refused = {"experts", "gate"}.intersection(_kinds(chosen))
    # Upstream cannot warm up with the head alone.
    if refused or not base.layers - {"lm_head"}:
        names = name_some(sorted(refused or chosen))
        cause = f"it cannot take adapters on {'' if refused else 'only '}{names}"
        modules = " ".join(sorted(_kinds(base.targets)))
        raise GGUFError(base.source, cause, f"Give --lora-target-modules of {modules}")


def _choose_backend(base: Base, vllm_config: "VllmConfig") -> None:
    """Upstream's MLA backends prefill with the `kv_b_proj` that no adapter changes."""
    attention = vllm_config.attention_config
    named = [attention.backend, *attention.backend_per_kind.values()]
    if others := [b.name for b in named if b is not None and b not in _ABSORBING]:
        cause = f"the backend {others[0]} would ignore an adapter's {KV_B} in prefill"
        remedy = (
            f"Drop --attention-backend, or leave {KV_B} out of --lora-target-modules"
        )
        raise GGUFError(base.source, cause, remedy)
    is_dense = not hasattr(base.config, "index_topk")
    on_gpu = vllm_config.device_config.device_type == "cuda"
    if on_gpu and is_dense and attention.backend is None:
        attention.backend = AttentionBackendEnum.GENERIC_MLA
        logger.info(
            "GENERIC_MLA serves this model, since adapters may change %s. With "
            "--lora-target-modules that leave it out, prefill is faster.",
            KV_B,
        )


def _check_full_sharding(base: Base, ranks: int) -> None:
    """Upstream then also divides an adapter's rank, and the hidden size."""
    sizes = base.options.max_lora_rank, base.config.hidden_size
    if base.options.fully_sharded_loras and any(size % ranks for size in sizes):
        cause = f"{ranks} ranks cannot divide its adapters' rank and its hidden size"
        raise GGUFError(base.source, cause, "Drop --fully-sharded-loras")


def prepare_lora(vllm_config: "VllmConfig") -> None:
    model, options = vllm_config.model_config, vllm_config.lora_config
    if options is None or model.runner_type == "draft":  # a draft takes no adapters
        return
    options.verify_with_model_config(model)  # which settles the adapters' dtype
    # A worker's copy of the config has the plan, but its node may lack the folder.
    plan = getattr(vllm_config.quant_config, "plan", None) or LoadPlan.read(model.model)
    base = Base(model, plan, options)
    _check_target_modules(base)
    _check_full_sharding(base, vllm_config.parallel_config.tensor_parallel_size)
    if vllm_config.device_config.device_type == "cuda":
        if model.dtype == torch.float32:
            cause = "vLLM's LoRA kernels for a GPU take no float32"
            raise GGUFError(base.source, cause, "Drop --dtype")
        if base.dtype != model.dtype:
            cause = "on a GPU, adapters have to be of the model's dtype"
            raise GGUFError(base.source, cause, "Drop --lora-dtype")
    if model.use_mla and KV_B in _kinds(base.layers):
        _choose_backend(base, vllm_config)
    has_shared = any(".shared_experts." in layer for layer in base.layers)
    if has_shared and vllm_config.parallel_config.use_sequence_parallel_moe:
        cause = (
            "with data, tensor and expert parallelism together, a shared expert sees "
            "only some of the tokens, and would give them other tokens' adapters"
        )
        remedy = (
            "Drop one of the three, or give --lora-target-modules of attention only"
        )
        raise GGUFError(base.source, cause, remedy)
