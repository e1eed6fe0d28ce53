# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Attention metadata that treats every token alike, whether in prefill or in decode.

Each token gets its request and the length that it may see. Chunked prefill, prefix
caching and mixed batches then need no cases of their own.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm.config import VllmConfig
from vllm.kernels.sparse_mla.context import Context
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.mla import context_links
from vllm.v1.attention.backends.mla.divided_cache import DividedCache, gathered_bytes
from vllm.v1.kv_cache_interface import KVCacheSpec


@dataclass
class TokenContextMetadata(AttentionMetadata):
    context: Context
    slot_mapping: torch.Tensor
    num_actual_tokens: int
    # MLAAttention sends what it counts as decode down its multi-query path.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None
    batch: CommonAttentionMetadata | None = None
    """What `context` was computed from."""
    is_for_full_graph: bool = False
    divided: DividedCache | None = None
    """With decode context parallelism. The cache is then read only through this."""


class TokenContextBuilder(AttentionMetadataBuilder[TokenContextMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        capacity = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._tokens = torch.arange(capacity, dtype=torch.int32, device=device)
        # CUDA graphs replay with these addresses.
        self._requests = torch.zeros_like(self._tokens)
        self._lengths = torch.zeros_like(self._tokens)
        self._arrivals = torch.zeros_like(self._tokens)
        self._own_lengths = torch.zeros_like(self._tokens)
        is_divided = vllm_config.parallel_config.decode_context_parallel_size > 1
        self._shard = context_links.own_shard() if is_divided else None

    def _locate_tokens(self, common: CommonAttentionMetadata) -> Context:
        count = common.num_actual_tokens
        tokens, ends = (
            self._tokens[:count],
            common.query_start_loc[1 : common.num_reqs + 1],
        )
        requests, lengths = self._requests[:count], self._lengths[:count]
        torch.searchsorted(ends, tokens, right=True, out_int32=True, out=requests)
        requests.clamp_(max=common.num_reqs - 1)
        later = ends[requests] - 1 - tokens  # in the same request; negative for padding
        torch.sub(common.seq_lens[requests], later, out=lengths)
        lengths.masked_fill_(later < 0, 0).clamp_(0, common.max_seq_len)
        # A graph captured for more tokens than this batch has reads these too.
        self._lengths[count:].zero_()
        if shard := self._shard:
            own = self._own_lengths
            torch.add(self._lengths, shard.ranks - 1 - shard.rank, out=own)
            own.floor_divide_(shard.ranks)
        table = common.block_table_tensor
        return Context(requests, lengths, table, common.max_seq_len, self._arrivals)

    def _divided(
        self, whole: Context, common: CommonAttentionMetadata
    ) -> DividedCache | None:
        if not (shard := self._shard):
            return None
        own = whole._replace(
            lengths=self._own_lengths[: len(whole.lengths)],
            max_length=cdiv(whole.max_length, shard.ranks),
        )
        has_prompts = common.max_query_len > 1 + self.vllm_config.num_speculative_tokens
        prompts = common if has_prompts else None
        room = gathered_bytes(self.vllm_config)
        return DividedCache(shard, own, whole, prompts, room)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TokenContextMetadata:
        common = common_attn_metadata
        context, count = self._locate_tokens(common), common.num_actual_tokens
        return TokenContextMetadata(
            context,
            common.slot_mapping,
            count,
            common.num_reqs,
            count,
            batch=common,
            divided=self._divided(context, common),
        )

    def update_draft_decode_metadata(self, metadata: TokenContextMetadata) -> None:
        """Lets MTP record all its steps in one graph."""
        assert metadata.batch is not None
        self._locate_tokens(metadata.batch)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> TokenContextMetadata:
        """A graph is replayed for contexts of every length."""
        longest = self.vllm_config.model_config.max_model_len
        metadata = self.build(0, common_attn_metadata.replace(max_seq_len=longest))
        metadata.is_for_full_graph = True
        if metadata.divided:
            metadata.divided.prompts = None
        return metadata
