# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The MLP of a dense layer on a GPU, where small batches take the fused block."""

from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.moe_block import (
    DenseMlpBlock,
    get_mlp_unsupported_reason,
    run_moe_block,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import _encode_layer_name


class DenseMlp(DeepseekV2MLP):
    def __init__(self, vllm_config: VllmConfig, prefix: str, **options: Any) -> None:
        has_lora = vllm_config.lora_config is not None
        self.uses_block_op = not has_lora
        super().__init__(prefix=prefix, reduce_results=has_lora, **options)
        self.layer_name = prefix
        vllm_config.compilation_config.static_forward_context[prefix] = self
        self.block = DenseMlpBlock(self, super().forward)
        if fusion.has_cuda_stream():
            self.block.select_if_supported(
                lambda: (
                    "LoRA is enabled" if has_lora else get_mlp_unsupported_reason(self)
                )
            )
            self.block.report_backend(extract_layer_index(prefix))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.uses_block_op:
            return super().forward(x)
        out = run_moe_block(x, None, _encode_layer_name(self.layer_name))
        has_ranks = self.down_proj.tp_size > 1
        return tensor_model_parallel_all_reduce(out) if has_ranks else out
