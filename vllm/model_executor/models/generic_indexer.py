# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer of sparse attention, without DeepGEMM.

Keys stay in the model's dtype, in a paged cache of their own. Upstream's indexer rounds
keys and queries to fp8, which sm_80 cannot compute with.
"""

from typing import Any

import torch
from torch import nn

from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, VllmConfig
from vllm.kernels.common.backend_report import report_cpu_backends
from vllm.kernels.common.kernel_set import uses_triton
from vllm.kernels.common.self_check import batch_sizes
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.key_transform import KeyTransform
from vllm.kernels.sparse_mla.operations.select import Select
from vllm.kernels.sparse_mla.self_check import check_indexer
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.mla.divided_cache import scratch_bytes
from vllm.v1.attention.backends.mla.token_context import (
    TokenContextBuilder,
    TokenContextMetadata,
)

_EPS = 1e-6


class GenericIndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "GENERIC_INDEXER"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("The indexer's cache has no attention of its own.")

    @staticmethod
    def get_builder_cls() -> type[TokenContextBuilder]:
        return TokenContextBuilder


class GenericIndexerCache(DeepseekV32IndexerCache):
    keeps_selection = False
    """While set, the op leaves the last top-k in place, also in a compiled model."""
    scratch_bytes = 0
    """For a cache that ranks divide."""

    def get_attn_backend(self) -> type[AttentionBackend]:
        return GenericIndexerBackend

    def select(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        metadata: TokenContextMetadata,
        selected: torch.Tensor,
    ) -> None:
        """Writes each token's top-k of these keys into the buffer that layers share."""
        cache, context, selected = self.kv_cache, metadata.context, selected[: len(q)]
        if divided := metadata.divided:
            first, _, context = split = divided.split_for_keys(cache, selected.shape[1])
            own = divided.own.of_tokens(slice(first))
            divided.shard.select(
                q[:first], weights[:first], cache, own, selected[:first]
            )
            cache = divided.gathered(cache, split)
            q, weights, selected = q[first:], weights[first:], selected[first:]
        self.select_in(q, weights, cache, context, selected, metadata)

    def select_in(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        context: Context,
        selected: torch.Tensor,
        metadata: TokenContextMetadata,
    ) -> None:
        """For the batch's last tokens, whose keys are all in this `cache`."""
        ops.select(q, weights, cache, context, selected)


@eager_break_during_capture
def _select_tokens(
    q: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    selected: torch.Tensor,
    cache_name: LayerNameType,
    positions: torch.Tensor | None = None,
    cos_sin: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_bias: torch.Tensor | None = None,
    interleaved: bool = False,
) -> None:
    """With the last arguments, `q` and `k` first go through that KeyTransform."""
    metadata, layer, cache, _ = get_attention_context(_resolve_layer_name(cache_name))
    if metadata is None:  # memory is being profiled
        scratch = ops.SCORE_BYTES * 4 // 3 + q.nbytes + layer.scratch_bytes
        q.new_empty(scratch, dtype=torch.uint8)
        return
    if layer.keeps_selection:
        return
    count, slots = metadata.num_actual_tokens, metadata.slot_mapping
    q, k = q[:count], k[:count]
    if positions is None:
        ops.store(cache, slots, k)
    else:
        assert not (cos_sin is None or norm_weight is None or norm_bias is None)
        how = KeyTransform(
            positions=positions,
            cos_sin=cos_sin,
            weight=norm_weight,
            bias=norm_bias,
            eps=_EPS,
            interleaved=interleaved,
        )
        q = ops.store_keys(cache, slots, q, k, how)
    layer.select(q, weights[:count], metadata, selected)


direct_register_custom_op(
    "generic_indexer",
    _select_tokens,
    mutates_args=["selected"],
    fake_impl=lambda *arguments, **options: None,
)


class GenericIndexer(nn.Module):
    """Takes the place of `deepseek_v2.Indexer`, with the same parameter names."""

    cache_class = GenericIndexerCache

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
        self.topk_tokens: int = config.index_topk
        self.n_head: int = config.index_n_heads
        self.head_dim: int = config.index_head_dim
        self.rope_dim: int = config.qk_rope_head_dim
        self.topk_indices_buffer = topk_indices_buffer

        def linear(name: str, inputs: int, outputs: int, **options: Any) -> nn.Module:
            full_name = f"{prefix}.{name}"
            return ReplicatedLinear(inputs, outputs, False, prefix=full_name, **options)

        queries = self.n_head * self.head_dim
        self.wq_b = linear("wq_b", q_lora_rank, queries, quant_config=quant_config)
        self.wk = bf16_linear(
            lambda **options: linear("wk", hidden_size, self.head_dim, **options),
            quant_config,
        )
        self.weights_proj = linear("weights_proj", hidden_size, self.n_head)
        self.k_norm = LayerNorm(self.head_dim, eps=_EPS, dtype=torch.float32)
        self.k_cache = self.cache_class(
            self.head_dim,
            vllm_config.model_config.dtype,
            f"{prefix}.k_cache",
            cache_config,
        )
        self.k_cache.scratch_bytes = scratch_bytes(vllm_config)
        if current_platform.is_cuda():
            self._check_kernels(vllm_config, config)
        else:
            report_cpu_backends([Select.name])

    def _check_kernels(self, vllm_config: VllmConfig, config: Any) -> None:
        check_indexer(
            self.n_head,
            self.head_dim,
            self.rope_dim,
            bool(getattr(config, "indexer_rope_interleave", False)),
            self.topk_tokens,
            vllm_config.cache_config.block_size,
            vllm_config.model_config.dtype,
            self.topk_indices_buffer.device,
            batch_sizes(vllm_config.scheduler_config.max_num_batched_tokens),
            vllm_config.parallel_config.decode_context_parallel_size,
        )

    def _selects_all(self, device: torch.device) -> bool:
        """If so, no queries are needed. A GPU's graphs must fit every context."""
        if torch.compiler.is_compiling() or uses_triton(device):
            return False
        metadata, *_ = get_attention_context(self.k_cache.prefix)
        return metadata is not None and metadata.context.max_length <= self.topk_tokens

    def queries(self, qr: torch.Tensor) -> torch.Tensor:
        return self.wq_b(qr)[0]

    def forward(
        self,
        hidden_states: torch.Tensor,
        qr: torch.Tensor,
        positions: torch.Tensor,
        rotary_emb: nn.Module,
    ) -> None:
        if self._selects_all(qr.device):
            q, weights = qr.new_empty(len(qr), 0, self.head_dim), qr[:, :0]
        else:
            q = self.queries(qr).view(-1, self.n_head, self.head_dim)
            # The model's positive constant factors change no ranking, and are left out.
            weights = self.weights_proj(hidden_states)[0]
        torch.ops.vllm.generic_indexer(
            q=q,
            k=self.wk(hidden_states)[0],
            weights=weights,
            selected=self.topk_indices_buffer,
            cache_name=_encode_layer_name(self.k_cache.prefix),
            positions=positions,
            cos_sin=rotary_emb.cos_sin_cache,
            norm_weight=self.k_norm.weight,
            norm_bias=self.k_norm.bias,
            interleaved=not rotary_emb.is_neox_style,
        )
