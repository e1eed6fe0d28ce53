# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sparse MLA in Triton, for sm_80 and later and for any top-k.

Each token gets its request and the length that it may see. Prefill, chunked prefill,
decode and mixed batches are then one case.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SharedTopkIndicesBuffer,
)
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)
from vllm.v1.attention.ops.triton_sparse_mla import Context, attend, store
from vllm.v1.kv_cache_interface import KVCacheSpec


@dataclass
class TritonMLASparseMetadata(AttentionMetadata):
    context: Context
    slot_mapping: torch.Tensor
    num_actual_tokens: int
    # MLAAttention sends what it counts as decode down its multi-query path.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class TritonMLASparseBuilder(AttentionMetadataBuilder[TritonMLASparseMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        captured = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        most = max(vllm_config.scheduler_config.max_num_batched_tokens, captured)
        # CUDA graphs replay with these addresses.
        self.requests = torch.zeros(most, dtype=torch.int32, device=device)
        self.lengths = torch.zeros_like(self.requests)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TritonMLASparseMetadata:
        batch, count = common_attn_metadata, common_attn_metadata.num_actual_tokens
        tokens = torch.arange(count, dtype=torch.int32, device=self.requests.device)
        ends = batch.query_start_loc[1 : batch.num_reqs + 1]
        requests = torch.searchsorted(ends, tokens, right=True)
        requests.clamp_(max=batch.num_reqs - 1)
        later = ends[requests] - 1 - tokens  # in the same request; negative for padding
        self.requests[:count] = requests
        self.lengths[:count] = (batch.seq_lens[requests] - later).clamp_(min=0)
        self.lengths[:count].masked_fill_(later < 0, 0)
        self.lengths[count:].zero_()  # a graph for more tokens reads these too
        places = self.requests[:count], self.lengths[:count], batch.block_table_tensor
        context = Context(*places, batch.max_seq_len)
        return TritonMLASparseMetadata(
            context, batch.slot_mapping, count, batch.num_reqs, count
        )

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> TritonMLASparseMetadata:
        """A graph is replayed for contexts of every length."""
        longest = self.vllm_config.model_config.max_model_len
        return self.build(0, common_attn_metadata.replace(max_seq_len=longest))


class TritonMLASparseBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ]

    @staticmethod
    def get_name() -> str:
        return "TRITON_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["TritonMLASparseImpl"]:
        return TritonMLASparseImpl

    @staticmethod
    def get_builder_cls() -> type[TritonMLASparseBuilder]:
        return TritonMLASparseBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8


class TritonMLASparseImpl(
    MLAAttentionImpl[TritonMLASparseMetadata], SharedTopkIndicesBuffer
):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False
    supports_dcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        indexer: object | None = None,
        topk_indices_buffer: torch.Tensor | None = None,
        **unused: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    @property
    def topk_indices_dep(self) -> torch.Tensor | None:
        """An input of attention's op, so the compiler runs the indexer before it."""
        return self.topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """The indexer and attention share a stream, so there is nothing to wait for."""

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            rows = torch.cat([kv_c_normed, k_pe.flatten(1)], dim=1)
            store(kv_cache, slot_mapping.flatten(), rows)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: TritonMLASparseMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        if isinstance(q, tuple):
            q = torch.cat(q, dim=-1)
        assert self.topk_indices_buffer is not None
        where = kv_c_and_k_pe_cache, attn_metadata.context, self.topk_indices_buffer
        return attend(q, *where, self.kv_lora_rank, self.scale), None
