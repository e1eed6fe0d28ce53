# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Linear, embedding and MoE methods over packed GGUF weights."""

from vllm.model_executor.layers.quantization.gguf.config import GGUFConfig

__all__ = ["GGUFConfig"]
