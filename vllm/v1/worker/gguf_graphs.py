# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Captures small mixed batches in full CUDA graphs, so that they take fused attention.

`TokenContextMetadata` treats prefill and decode tokens alike, so one graph replays any
mix of them. A piecewise graph would run each layer's attention from Python, unfused.
"""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.kernels.common.backend_status import STATUS, BackendRecord
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase


def _explain_piecewise(manager: Any, layers: list[Any], num_tokens: int) -> str | None:
    """Why a mixed batch of `num_tokens` cannot be captured in a full graph."""
    # Only a model with a fused layer needs these modules.
    from vllm.v1.attention.backends.mla.hybrid_metadata import HybridMetadataBuilder
    from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder

    parallel = manager.vllm_config.parallel_config
    if not manager.cudagraph_mode.has_full_cudagraphs():
        return f"cudagraph_mode is {manager.cudagraph_mode.name}"
    if parallel.data_parallel_size > 1:
        return "data-parallel ranks must select the same graph"
    if manager.varlen_decode:
        return "adaptive verification is enabled"
    if parallel.use_ubatching and num_tokens >= parallel.dbo_decode_token_threshold:
        return "DBO splits batches of this size"
    for backend in (layer.get_attn_backend() for layer in layers):
        builder = backend.get_builder_cls()
        if not issubclass(builder, TokenContextBuilder | HybridMetadataBuilder):
            return f"a layer uses the {backend.get_name()} backend"
    return None


def select_mixed_batch_mode(manager: Any, num_tokens: int) -> CUDAGraphMode:
    """The mode in which a `CudaGraphManager` captures mixed batches of this size."""
    mode = manager.cudagraph_mode.mixed_mode()
    modules = manager.compilation_config.static_forward_context.values()
    layers = [module for module in modules if isinstance(module, AttentionLayerBase)]
    blocks = filter(None, (getattr(layer, "fused_block", None) for layer in layers))
    is_fused = any(num_tokens <= block.get_max_tokens() for block in blocks)
    if mode != CUDAGraphMode.PIECEWISE or not is_fused:
        return mode
    if reason := _explain_piecewise(manager, layers, num_tokens):
        reason = f"its CUDA graphs are piecewise, since {reason}"
        record = BackendRecord("attention", "unfused", reason, phase="mixed")
        if not manager.cudagraph_mode.has_full_cudagraphs():
            record = record._replace(phase="decode")
            STATUS.report(record._replace(operator="decoder_layer"))
        STATUS.report(record)
        return mode
    return CUDAGraphMode.FULL
