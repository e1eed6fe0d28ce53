# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ordinary attention on a CPU: torch's own, in float32, over the paged cache."""

import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from vllm.config import VllmConfig
from vllm.config.cache import CacheDType
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

logger = init_logger(__name__)

_MASK_VALUES = 1 << 24


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    tokens: slice
    blocks: torch.Tensor | None
    """None for an encoder, which has no cache."""
    length: int
    """How many keys the last of them sees."""


@dataclass
class CpuOnlyAttentionMetadata(AttentionMetadata):
    spans: list[Span]


class CpuOnlyAttentionBuilder(AttentionMetadataBuilder[CpuOnlyAttentionMetadata]):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.block_size = kv_cache_spec.block_size

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CpuOnlyAttentionMetadata:
        common, spans = common_attn_metadata, []
        starts = common.query_start_loc.tolist()
        if common.causal is not True:  # an encoder gets each request whole
            for start, stop in itertools.pairwise(starts[: common.num_reqs + 1]):
                spans.append(Span(slice(start, stop), None, stop - start))
            return CpuOnlyAttentionMetadata(spans)
        for request, total in enumerate(common.seq_lens[: common.num_reqs].tolist()):
            end, step = starts[request + 1], max(1, _MASK_VALUES // max(1, total))
            for start in range(starts[request], end, step):
                stop = min(start + step, end)
                length = total - (end - stop)
                count = -(-length // self.block_size)
                blocks = common.block_table_tensor[request, :count].long()
                spans.append(Span(slice(start, stop), blocks, length))
        return CpuOnlyAttentionMetadata(spans)


class CpuOnlyAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ]

    @staticmethod
    def get_name() -> str:
        return "CPU_ONLY_ATTN"

    @staticmethod
    def get_impl_cls() -> type["CpuOnlyAttentionImpl"]:
        return CpuOnlyAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[CpuOnlyAttentionBuilder]:
        return CpuOnlyAttentionBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)


class CpuOnlyAttentionImpl(AttentionImpl[CpuOnlyAttentionMetadata]):
    """The cache is [blocks, key-value heads, block size, a key and then its value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: CacheDType,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        wanted = {
            "ALiBi": alibi_slopes is not None,
            "a sliding window": sliding_window is not None,
            "a soft cap": bool(logits_soft_cap),
            "sinks": sinks is not None,
            f"the type {attn_type}": not (
                CpuOnlyAttentionBackend.supports_attn_type(attn_type)
            ),
            f"a cache of type {kv_cache_dtype}": not (
                CpuOnlyAttentionBackend.supports_kv_cache_dtype(kv_cache_dtype)
            ),
        }
        if missing := [name for name, is_wanted in wanted.items() if is_wanted]:
            raise NotImplementedError(f"On a CPU, attention cannot have {missing[0]}.")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.is_causal = attn_type == AttentionType.DECODER
        logger.info_once("Using the CPU_ONLY_ATTN attention backend.")

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not kv_cache.numel():
            return
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, size = slot_mapping[tokens], kv_cache.shape[2]
        rows = torch.cat([key, value], dim=-1)[tokens]
        kv_cache[slots // size, :, slots % size] = rows.to(kv_cache.dtype)

    def _attend(self, query: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The last query sees all rows. If causal, each before it sees a row fewer."""
        keys, values = rows[None].float().chunk(2, dim=-1)
        count, length = len(query), rows.shape[1]
        if count == 1:  # the heads of a group then act as its tokens, and share reads
            grouped = query.float().unflatten(1, (self.num_kv_heads, -1))
            out = F.scaled_dot_product_attention(
                grouped, keys, values, scale=self.scale
            )
            return out.flatten(1, 2)
        mask = None
        if count < length:
            mask = torch.ones(count, length, dtype=torch.bool).tril_(length - count)
        return F.scaled_dot_product_attention(
            query.float().transpose(0, 1)[None],
            keys,
            values,
            attn_mask=mask,
            is_causal=self.is_causal and mask is None,
            scale=self.scale,
            enable_gqa=True,
        )[0].transpose(0, 1)

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CpuOnlyAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()  # for padding, and for a warm-up, which has no metadata
        for tokens, blocks, length in attn_metadata.spans if attn_metadata else ():
            if blocks is not None:
                rows = kv_cache.transpose(0, 1)[:, blocks].flatten(1, 2)[:, :length]
            elif self.is_causal:
                raise NotImplementedError("On a CPU, a decoder is always causal.")
            else:
                rows = torch.cat([key[tokens], value[tokens]], dim=-1).transpose(0, 1)
            output[tokens] = self._attend(query[tokens], rows)
        return output
