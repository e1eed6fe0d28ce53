# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One decoder layer of GLM-5 or DeepSeek, on any device. The MTP layer is one too.

`forward` follows the diagram of DeepSeek-V3.2's paper: latent attention under the
indexer's top-k, then a dense MLP or experts. Its modules keep upstream's names, by
which the load plan finds them. On a GPU, `fused` takes the same steps for a few tokens.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer, DeepseekV2MLP
from vllm.model_executor.models.gguf_deepseek.attention import LatentAttention
from vllm.model_executor.models.gguf_deepseek.experts import Experts, padded_width
from vllm.model_executor.models.gguf_deepseek.fused import FusedLayer
from vllm.model_executor.models.gguf_deepseek.mlp import DenseMlp
from vllm.model_executor.models.utils import extract_layer_index


class DecoderLayer(DeepseekV2DecoderLayer):
    """A subclass only because upstream's models assert the type of their layers."""

    # Every rank gets and returns all tokens. `Experts` divides them if it has to.
    use_sequence_parallel_moe = False

    def __init__(
        self,
        vllm_config: VllmConfig,
        prefix: str,
        config: Any = None,
        topk_indices_buffer: torch.Tensor | None = None,
        index_group_builder: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.config = config = config or vllm_config.model_config.hf_config
        self.layer_idx = extract_layer_index(prefix)
        # In float16, the experts' scaled output could overflow. So the whole residual
        # stream is divided by their scale, which the norms then cancel.
        is_half = vllm_config.model_config.dtype == torch.float16
        self.stream_scale = 1 / config.routed_scaling_factor if is_half else 1.0

        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = LatentAttention(
            vllm_config,
            config,
            prefix=f"{prefix}.self_attn",
            selected=topk_indices_buffer,
            index_group_builder=index_group_builder,
        )
        self.post_attention_layernorm = RMSNorm(
            config.hidden_size, eps=config.rms_norm_eps
        )
        self.is_dense = self.layer_idx < config.first_k_dense_replace
        if self.is_dense:
            width = padded_width(vllm_config, f"{prefix}.mlp", config.intermediate_size)
            is_gpu = fusion.is_gpu()
            make_mlp = partial(DenseMlp, vllm_config) if is_gpu else DeepseekV2MLP
            self.mlp = make_mlp(
                hidden_size=config.hidden_size,
                intermediate_size=width,
                hidden_act=config.hidden_act,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.mlp",
            )
        else:
            self.mlp = Experts(vllm_config, config, prefix=f"{prefix}.mlp")
        self.fused = FusedLayer(self, vllm_config)

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        llama_4_scaling: torch.Tensor | None = None,
        input_is_sequence_parallel: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes and returns an update, and the residual stream that lacks it.

        Both are [tokens, hidden]. The next norm adds the two, in the same pass.
        """
        assert not input_is_sequence_parallel, "use_sequence_parallel_moe is False"
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self.fused.fuses_attention(len(positions)):
            x, residual = self.fused.run_attention(positions, hidden_states, residual)
        else:
            x, residual = self._run_unfused_attention(
                positions, hidden_states, residual, llama_4_scaling
            )
        if is_eager and self.fused.fuses_norm_with_moe(len(x)):
            return self.fused.run_moe(x, residual)
        x, residual = self.post_attention_layernorm(x, residual)
        x = self.mlp(x)  # experts apply the stream's scale themselves
        return self._to_stream(x) if self.is_dense else x, residual

    def _run_unfused_attention(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        llama_4_scaling: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        attention = self.self_attn
        x, residual = self._add_and_norm(hidden_states, residual)
        q_input, latent, k_rope = attention.compress(x)
        q_nope, q_rope = attention.expand_queries(q_input, llama_4_scaling)
        q_rope, k_rope = attention.rotary_emb(positions, q_rope, k_rope)
        attention.select_tokens(x, q_input, positions)
        heads = attention.mla_attn(q_nope, q_rope, latent, k_rope)
        return self._to_stream(attention.o_proj(heads)), residual

    def _add_and_norm(
        self, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if residual is None:  # the stream starts here
            return self.input_layernorm(x), self._to_stream(x)
        return self.input_layernorm(x, residual)

    def _to_stream(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.stream_scale == 1 else x * self.stream_scale
