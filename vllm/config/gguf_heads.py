# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells the rest of vLLM about the spare heads of a GGUF model's latent attention."""

from typing import TYPE_CHECKING

from vllm.transformers_utils.gguf import is_gguf_model

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def count_spare_heads(model: "ModelConfig", ranks: int) -> None:
    """Backends size their buffers by this count. `hf_config` keeps the file's."""
    if is_gguf_model(model) and model.use_mla:
        from vllm.transformers_utils.gguf.planning.sharding import padded_heads

        heads = padded_heads(model.hf_config.num_attention_heads, ranks)
        model.model_arch_config.total_num_attention_heads = heads
