# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks of a deployment that need only the headers, made before any worker starts."""

import logging
from typing import TYPE_CHECKING, Any

from vllm.config import gguf_context, gguf_host
from vllm.config.gguf_autotune import get_autotune_mode
from vllm.config.gguf_features import check_features
from vllm.config.gguf_overlap import choose_overlap
from vllm.distributed.collectives import choose_all_reduce
from vllm.logger import init_logger
from vllm.transformers_utils.gguf import GGUFError, is_gguf_model
from vllm.transformers_utils.gguf.configs.pooling import check_runner
from vllm.transformers_utils.gguf.configs.rules import is_latent
from vllm.transformers_utils.gguf.planning.divisibility import (
    check_layout,
    check_unpadded,
)
from vllm.transformers_utils.gguf.planning.footprint import Layout
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.utils.idle_warnings import lower_warning

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.attention.backend import AttentionBackend

logger = init_logger(__name__)

_INDEXER_OP = "vllm::generic_indexer"


def mtp_model(target: "ModelConfig") -> str:
    """The draft's model: the target's folder, which holds what its options settled."""
    LoadPlan.read(target.model).check_draft()
    return target.model


def _own_backend(vllm_config: "VllmConfig") -> "type[AttentionBackend] | None":
    """Ours, if the model will use one. Upstream's refuse a cache by themselves."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    config = vllm_config.model_config.hf_config
    chosen = vllm_config.attention_config.backend
    on_cpu = vllm_config.device_config.device_type == "cpu"
    if not is_latent(config.to_dict()):
        return AttentionBackendEnum["CPU_ONLY_ATTN"].get_class() if on_cpu else None
    sparse = AttentionBackendEnum.TRITON_MLA_SPARSE
    is_ours = on_cpu or (hasattr(config, "index_topk") and chosen in (None, sparse))
    return sparse.get_class() if is_ours else None


def _choose_dense_backend(source: str, vllm_config: "VllmConfig") -> None:
    """On a GPU, upstream's prefill of dense MLA takes only a few sizes of head."""
    from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    model, attention = vllm_config.model_config, vllm_config.attention_config
    is_dense = model.use_mla and not hasattr(model.hf_config, "index_topk")
    if not is_dense or attention.backend or attention.mla_prefill_backend:
        return
    try:
        get_mla_prefill_backend(vllm_config)
    except ValueError as reason:
        attention.backend = AttentionBackendEnum.GENERIC_MLA
        logger.warning(
            "%s: GENERIC_MLA serves it, with a slower prefill. %s", source, reason
        )


def _check_cache_dtype(source: str, vllm_config: "VllmConfig") -> None:
    backend = _own_backend(vllm_config)
    dtype: Any = vllm_config.cache_config.cache_dtype
    if backend and not backend.supports_kv_cache_dtype(dtype):
        cause = f"its attention backend cannot use a cache of type {dtype}"
        raise GGUFError(source, cause, "Drop --kv-cache-dtype")


def _split_at_our_indexer(vllm_config: "VllmConfig") -> None:
    """A user's own list of splitting ops may lack it. A graph would then freeze it."""
    ops = vllm_config.compilation_config.splitting_ops or []
    if "vllm::unified_mla_attention_with_output" in ops and _INDEXER_OP not in ops:
        ops.append(_INDEXER_OP)


def _lower_idle_warnings() -> None:
    """A sound file causes these: by its sampling keys, and by its vocabulary."""
    lower_warning("vllm.config.model", "sampling parameters have been", logging.INFO)
    lower_warning("vllm.entrypoints.openai.decisions.state", "are off", logging.INFO)


def _layout(vllm_config: "VllmConfig") -> Layout:
    parallel = vllm_config.parallel_config
    return Layout(
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.enable_expert_parallel,
        mtp=getattr(vllm_config.speculative_config, "method", None) == "mtp",
        context_parallel=parallel.decode_context_parallel_size,
        data_parallel=parallel.data_parallel_size,
    )


def _check_layouts(source: str, vllm_config: "VllmConfig") -> None:
    model, layout = vllm_config.model_config, _layout(vllm_config)
    config = model.hf_config.to_dict()
    check_layout(source, config, layout)
    if not model.use_mla:  # as with VLLM_MLA_DISABLE
        check_unpadded(source, config, layout)
    speculation = vllm_config.speculative_config
    draft = speculation.draft_model_config if speculation else None
    if draft and is_gguf_model(draft) and not draft.use_mla:
        is_spread = layout.expert_parallel and draft.is_moe
        layout = Layout(layout.tensor_parallel, expert_parallel=is_spread)
        check_unpadded(draft.model_weights, draft.hf_config.to_dict(), layout)


def prepare_engine(vllm_config: "VllmConfig") -> None:
    model = vllm_config.model_config
    source = model.model_weights or model.model
    check_features(source, vllm_config)
    _lower_idle_warnings()
    _check_layouts(source, vllm_config)
    check_runner(source, model)
    _split_at_our_indexer(vllm_config)
    if vllm_config.lora_config is not None:
        from vllm.lora.gguf.preflight import prepare_lora

        prepare_lora(vllm_config)
    if vllm_config.device_config.device_type == "cuda":
        _choose_dense_backend(source, vllm_config)
        get_autotune_mode()  # rejects an invalid value before the weights load
    if vllm_config.cache_config.cache_dtype != "auto":
        _check_cache_dtype(source, vllm_config)
    speculation = vllm_config.speculative_config
    if speculation and speculation.method == "mtp":
        draft = speculation.draft_model_config
        if (draft.model_weights or draft.model) not in (source, model.model):
            cause = "its MTP layer cannot come from another file"
            raise GGUFError(source, cause, 'Drop "model" from --speculative-config')
        preserved = model.sleep_preserve_parameter_names or []
        if model.enable_sleep_mode and "draft.*" not in preserved:
            # After a sleep of level 2, our loader reloads only the main model.
            model.sleep_preserve_parameter_names = [*preserved, "draft.*"]
    load = vllm_config.load_config
    if load.load_format == "auto":
        load.load_format = "gguf"
    if load.load_format not in ("gguf", "dummy"):
        cause = f"the load format {load.load_format} cannot read it"
        raise GGUFError(source, cause, "Drop --load-format")
    gguf_host.check_memory(source, vllm_config, _layout(vllm_config))
    gguf_host.choose_defaults(vllm_config)
    gguf_context.choose_defaults(vllm_config)
    choose_all_reduce(vllm_config)
    choose_overlap(vllm_config)
