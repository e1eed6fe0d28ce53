# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The decoder layer of GLM-5 and DeepSeek, for GGUF files. Start with `layer`."""

from collections.abc import Callable

from torch import nn

from vllm.config import VllmConfig
from vllm.transformers_utils.gguf import is_gguf_model


def uses_gguf_layers(vllm_config: VllmConfig) -> bool:
    """True for a GGUF model, unless VLLM_MLA_DISABLE asks for ordinary attention.

    Those layers take all tokens on every rank, so pipeline stages exchange all rows.
    """
    model_config = vllm_config.model_config
    return is_gguf_model(model_config) and model_config.use_mla


def decoder_layer_class(vllm_config: VllmConfig, default: type) -> type:
    if not uses_gguf_layers(vllm_config):
        return default
    # It subclasses upstream's layer, whose module imports this one.
    from vllm.model_executor.models.gguf_deepseek.layer import DecoderLayer

    return DecoderLayer


def connect_layers(
    model: nn.Module, vllm_config: VllmConfig
) -> Callable[..., bool] | None:
    """Selects the fused attention block for each layer that supports it.

    If any does, returns a function of the model's inputs: whether that block takes the
    step, for which the model must then skip its compiled form.
    """
    if not uses_gguf_layers(vllm_config):
        return None
    from vllm.model_executor.models.gguf_deepseek.fused import connect

    return connect(model, vllm_config)
