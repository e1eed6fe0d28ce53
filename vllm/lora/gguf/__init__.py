# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""LoRA on a GGUF model. Slots, batching and the GPU's kernels stay upstream's."""

from typing import TYPE_CHECKING

from vllm.transformers_utils.gguf import is_gguf_model

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def manager_class(vllm_config: "VllmConfig", default: type) -> type:
    if not is_gguf_model(vllm_config.model_config):
        return default
    # It imports the layers, which the front end does not need.
    from vllm.lora.gguf.manager import GGUFLoRAManager

    return GGUFLoRAManager
