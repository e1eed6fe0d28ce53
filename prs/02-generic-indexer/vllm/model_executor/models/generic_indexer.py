# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer of sparse attention, without DeepGEMM.

Keys stay in the model's dtype. `Indexer` rounds them to fp8, which sm_80 cannot
compute with.
"""

from typing import Any

import torch
from torch import nn

from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.utils import torch_utils
from vllm.utils.torch_utils import LayerNameType
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.mla.triton_mla_sparse import TritonMLASparseBuilder
from vllm.v1.attention.ops.triton_sparse_indexer import MAX_SCORES, select
from vllm.v1.attention.ops.triton_sparse_mla import store


class GenericIndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "GENERIC_INDEXER"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("The indexer's cache has no attention of its own.")

    @staticmethod
    def get_builder_cls() -> type[TritonMLASparseBuilder]:
        return TritonMLASparseBuilder


class GenericIndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[AttentionBackend]:
        return GenericIndexerBackend


@eager_break_during_capture
def _select_tokens(
    q: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    selected: torch.Tensor,
    cache_name: LayerNameType,
) -> None:
    name = torch_utils._resolve_layer_name(cache_name)
    metadata, _, cache, _ = get_attention_context(name)
    if metadata is None:  # memory is being profiled: the scores, and topk's scratch
        q.new_empty(2 * MAX_SCORES, dtype=torch.float32)
        return
    count = metadata.num_actual_tokens
    store(cache, metadata.slot_mapping, k[:count])
    select(q[:count], weights[:count], cache, metadata.context, selected)


torch_utils.direct_register_custom_op(
    "generic_indexer",
    _select_tokens,
    mutates_args=["selected"],
    fake_impl=lambda *arguments, **options: None,
)


class GenericIndexer(nn.Module):
    """Takes the place of `deepseek_v2.Indexer`, with the same parameter names."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: QuantizationConfig | None,
        cache_config: CacheConfig,
        topk_indices_buffer: torch.Tensor,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()
        self.topk_tokens, self.rope_dim = config.index_topk, config.qk_rope_head_dim
        self.topk_indices_buffer = topk_indices_buffer
        heads, width = config.index_n_heads, config.index_head_dim

        def linear(name: str, *shape: int, **options: Any) -> nn.Module:
            options |= {"bias": False, "prefix": f"{prefix}.{name}"}
            return ReplicatedLinear(shape[0], shape[1], **options)

        self.wq_b = linear(
            "wq_b", q_lora_rank, heads * width, quant_config=quant_config
        )
        self.wk = bf16_linear(
            lambda **options: linear("wk", hidden_size, width, **options), quant_config
        )
        self.weights_proj = linear("weights_proj", hidden_size, heads)
        self.k_norm = LayerNorm(width, eps=1e-6, dtype=torch.float32)
        dtype, name = vllm_config.model_config.dtype, f"{prefix}.k_cache"
        self.k_cache = GenericIndexerCache(width, dtype, name, cache_config)

    def forward(
        self,
        hidden_states: torch.Tensor,
        qr: torch.Tensor,
        positions: torch.Tensor,
        rotary_emb: nn.Module,
    ) -> None:
        k = self.k_norm(self.wk(hidden_states)[0])[:, None]
        q = self.wq_b(qr)[0].unflatten(1, (-1, k.shape[2]))
        rope = self.rope_dim
        q_pe, k_pe = rotary_emb(positions, q[..., :rope], k[..., :rope])
        # The model's positive constant factors change no ranking, and are left out.
        torch.ops.vllm.generic_indexer(
            torch.cat([q_pe, q[..., rope:]], dim=-1),
            torch.cat([k_pe, k[..., rope:]], dim=-1)[:, 0],
            self.weights_proj(hidden_states)[0],
            self.topk_indices_buffer,
            torch_utils._encode_layer_name(self.k_cache.prefix),
        )
