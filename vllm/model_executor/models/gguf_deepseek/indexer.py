# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer under tensor parallelism. docs/overlap.md gives the reasons.

Every rank stores all keys of a long prompt, or gathers them. Each then selects for one
run of the tokens, and the ranks gather their indices. In a step that is split for dual
batch overlap, each half keeps to its own rows of the top-k buffer.
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.kernels.common.cuda_library import get_max_decode_tokens
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.context import Context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.generic_indexer import (
    GenericIndexer,
    GenericIndexerCache,
)
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)
from vllm.v1.attention.backends.mla.context_links import on_the_links
from vllm.v1.attention.backends.mla.token_context import TokenContextMetadata
from vllm.v1.worker import ubatching

DIVIDED_BEYOND = 4
"""In multiples of top_k: the context up to which gathering costs more than it saves."""


def _gather(mine: torch.Tensor) -> torch.Tensor:
    """In a split step, a hand-off like an all-reduce's, on the same stream."""
    with on_the_links(hands_off=True):
        return get_tp_group().all_gather(mine, dim=0) if len(mine) else mine


class _DividedCache(GenericIndexerCache):
    """The ops find this by its name. `DividedIndexer` sets the attributes."""

    ranks: int
    rank: int
    top_k: int
    long_context: int
    decode_tokens: int
    """The most that a request has in a step of decode, with its drafts."""
    project: Callable[[torch.Tensor], torch.Tensor]

    def _has_long_prompts(self, metadata: TokenContextMetadata) -> bool:
        """Whether a token's context is long on average. Decode's count as empty,
        since those tokens come first, and would all fall to one rank.
        """
        batch = metadata.batch
        assert batch is not None
        if (
            metadata.is_for_full_graph
            or batch.max_query_len <= self.decode_tokens
            or batch.max_seq_len <= self.long_context
        ):
            return False
        tokens = batch.query_start_loc_cpu.diff().long()
        scores = (tokens * batch.seq_lens_cpu_upper_bound)[tokens > self.decode_tokens]
        return int(scores.sum()) > self.long_context * metadata.num_actual_tokens

    def _is_divided(self, metadata: TokenContextMetadata) -> bool:
        """The same on all ranks, and in both halves of a split step.

        A half with more hand-offs than the other would fall behind it, so that keys
        were read before they were written, and the last hand-off would never return.
        """
        if self.ranks == 1:
            return False
        if not ubatching.dbo_enabled():
            max_tokens = get_max_decode_tokens(metadata.slot_mapping.device)
            is_large = metadata.num_actual_tokens > max_tokens
            return is_large and self._has_long_prompts(metadata)
        halves: list[Any] = ubatching._CURRENT_CONTEXTS
        return any(
            self._has_long_prompts(half.forward_context.attn_metadata[self.prefix])
            for half in halves
            if half is not None
        )

    def _share_of(self, count: int) -> slice:
        """This rank's, of so many tokens. The last ranks may get none."""
        each = cdiv(count, self.ranks)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def shares(self, metadata: TokenContextMetadata) -> list[slice] | None:
        """The tokens whose queries this rank needs, unless that is all of them."""
        if not self._is_divided(metadata):
            return None
        first = 0
        if divided := metadata.divided:  # each rank scores its own keys for the first
            first = divided.split_for_keys(self.kv_cache, self.top_k).first
        own = self._share_of(metadata.num_actual_tokens - first)
        return [slice(0, first), slice(first + own.start, first + own.stop)]

    def select(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        metadata: TokenContextMetadata,
        selected: torch.Tensor,
    ) -> None:
        selected = selected[ubatching.dbo_current_ubatch_token_offset() :]
        super().select(q, weights, metadata, selected)

    def select_in(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        context: Context,
        selected: torch.Tensor,
        metadata: TokenContextMetadata,
    ) -> None:
        if not self._is_divided(metadata):
            ops.select(q, weights, cache, context, selected)
            return
        share = self._share_of(len(q))
        mine = selected.new_empty(cdiv(len(q), self.ranks), selected.shape[1])
        if count := share.stop - share.start:
            own = context.of_tokens(share)
            ops.select(q[share], weights[share], cache, own, mine[:count])
        selected[:] = _gather(mine)[: len(q)]


def _queries(x: torch.Tensor, width: int, cache_name: LayerNameType) -> torch.Tensor:
    """[tokens, width], of which only this rank's share may have been written.

    An op of its own, since a compiled model would freeze the share. So would a
    piecewise graph, which therefore projects all tokens.
    """
    metadata, cache, *_ = get_attention_context(_resolve_layer_name(cache_name))
    in_graph = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    if metadata is None or in_graph or (shares := cache.shares(metadata)) is None:
        return cache.project(x)
    q = x.new_empty(len(x), width)
    for share in shares:
        if share.stop > share.start:
            q[share] = cache.project(x[share])
    return q


def _queries_fake(
    x: torch.Tensor, width: int, cache_name: LayerNameType
) -> torch.Tensor:
    return x.new_empty((x.shape[0], width))


direct_register_custom_op("gguf_indexer_queries", _queries, fake_impl=_queries_fake)
_divided_queries = eager_bypass_custom_op("gguf_indexer_queries", _queries)


class DividedIndexer(GenericIndexer):
    cache_class = _DividedCache
    k_cache: _DividedCache

    def __init__(self, vllm_config: VllmConfig, config: Any, **rest: Any) -> None:
        super().__init__(vllm_config, config, **rest)
        cache, group = self.k_cache, get_tp_group()
        cache.ranks, cache.rank = group.world_size, group.rank_in_group
        cache.top_k = self.topk_tokens
        cache.long_context = DIVIDED_BEYOND * self.topk_tokens
        cache.decode_tokens = 1 + vllm_config.num_speculative_tokens
        cache.project = super().queries
        # LoRA finds a token's adapter by its place in the whole batch.
        self.has_adapters = vllm_config.lora_config is not None

    def queries(self, qr: torch.Tensor) -> torch.Tensor:
        if self.k_cache.ranks == 1 or self.has_adapters:
            return super().queries(qr)
        name = _encode_layer_name(self.k_cache.prefix)
        return _divided_queries(qr, self.n_head * self.head_dim, name)
