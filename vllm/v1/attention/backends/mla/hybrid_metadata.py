# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Extends one of upstream's dense MLA backends with per-token metadata.

Batches up to the decode crossover get a `TokenContextMetadata`, which our kernels read.
Larger ones get upstream's, and so keep its MHA prefill. Both use one KV cache.
"""

import functools
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.kernels.common.cuda_library import get_max_decode_tokens
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.attention.backends.mla.token_context import (
    TokenContextBuilder,
    TokenContextMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec


class HybridMetadataBuilder(AttentionMetadataBuilder[Any]):
    """A mixin: `super()` is upstream's builder.

    A full graph is built with its padded token count at capture and at each replay, so
    it always gets the same type of metadata.
    """

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
        **options: Any,
    ) -> None:
        arguments = kv_cache_spec, layer_names, vllm_config, device
        super().__init__(*arguments, **options)
        self._token_builder = TokenContextBuilder(*arguments)

    def _is_small(self, common: CommonAttentionMetadata) -> bool:
        max_tokens = get_max_decode_tokens(self._token_builder.device)
        return common.num_actual_tokens <= max_tokens

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        is_small = self._is_small(common_attn_metadata)
        builder: Any = self._token_builder if is_small else super()
        return builder.build(common_prefix_len, common_attn_metadata, fast_build)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Any:
        is_small = self._is_small(common_attn_metadata)
        builder: Any = self._token_builder if is_small else super()
        return builder.build_for_cudagraph_capture(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        is_small = isinstance(metadata, TokenContextMetadata)
        builder: Any = self._token_builder if is_small else super()
        builder.update_draft_decode_metadata(metadata)


@functools.cache
def make_hybrid_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    builder = backend.get_builder_cls()
    hybrid = type(f"Hybrid{builder.__name__}", (HybridMetadataBuilder, builder), {})
    return subclass_attention_backend("Hybrid", backend, hybrid)
