# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sparse MLA that needs no library for one GPU generation: Triton, or C++ on a CPU."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from vllm.config import get_current_vllm_config
from vllm.config.cache import CacheDType
from vllm.kernels.common.backend_report import report_cpu_backends
from vllm.kernels.common.self_check import batch_sizes
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.operations.attend import Attend
from vllm.kernels.sparse_mla.self_check import check_attention
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SharedTopkIndicesBuffer,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionLayer,
    MLAAttentionImpl,
)
from vllm.v1.attention.backends.mla.token_context import (
    TokenContextBuilder,
    TokenContextMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

logger = init_logger(__name__)

_FP8: list[CacheDType] = ["fp8", "fp8_e4m3"]
_WIDEST_ROPE = 64


def _fp8_row_bytes(head_size: int) -> int:
    """A cache's spec does not say how much of a head is the RoPE key."""
    return Fp8Row(max(0, head_size - _WIDEST_ROPE), _WIDEST_ROPE).nbytes


def _keep_our_cache_update() -> None:
    """A pass would fill the cache with upstream's kernel, whose fp8 rows differ."""
    passes = get_current_vllm_config().compilation_config.pass_config
    if passes.fuse_rope_kvcache_cat_mla:
        passes.fuse_rope_kvcache_cat_mla = False
        logger.info("fuse_rope_kvcache_cat_mla is off: this backend writes its cache.")


class TritonMLASparseBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ]
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = [
        *AttentionBackend.supported_kv_cache_dtypes,
        *_FP8,
    ]

    @staticmethod
    def get_name() -> str:
        return "TRITON_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["TritonMLASparseImpl"]:
        return TritonMLASparseImpl

    @staticmethod
    def get_builder_cls() -> type[TokenContextBuilder]:
        return TokenContextBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.dtype.itemsize > 1:
            return spec
        return replace(spec, state_content_bytes=_fp8_row_bytes(spec.head_size))

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576  # wider tiles would not fit sm_120's shared memory

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8


class TritonMLASparseImpl(
    MLAAttentionImpl[TokenContextMetadata], SharedTopkIndicesBuffer
):
    backend: ClassVar[type[AttentionBackend]] = TritonMLASparseBackend
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True
    lse_base_on_e = False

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
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_lora_rank = kv_lora_rank
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        logger.info_once("Using the %s attention backend.", self.backend.get_name())
        if current_platform.is_cuda():
            self._check_kernels(self.topk_indices_buffer)
            _keep_our_cache_update()
        else:
            report_cpu_backends([Attend.name])

    def _check_kernels(self, selected: torch.Tensor | None) -> None:
        config, is_fp8 = get_current_vllm_config(), self.kv_cache_dtype in _FP8
        check_attention(
            self.num_heads,
            self.kv_lora_rank,
            self.head_size - self.kv_lora_rank,
            0 if selected is None else selected.shape[1],
            config.cache_config.block_size,
            config.model_config.dtype,
            _fp8_row_bytes(self.head_size) if is_fp8 else None,
            torch.device(current_platform.device_type),
            batch_sizes(config.scheduler_config.max_num_batched_tokens),
            self.dcp_rank,
            self.dcp_world_size,
        )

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
            ops.store(kv_cache, slot_mapping.flatten(), kv_c_normed, k_pe.flatten(1))

    def selected(self, tokens: int) -> torch.Tensor | None:
        assert self.topk_indices_buffer is not None
        return self.topk_indices_buffer[:tokens]

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: TokenContextMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if isinstance(q, torch.Tensor):
            q = q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        latent, rope = q
        selected, context = self.selected(len(latent)), attn_metadata.context
        cache = kv_c_and_k_pe_cache
        if divided := attn_metadata.divided:  # the caller gathers heads, and merges
            assert selected is not None
            return divided.shard.attend_to_own(
                latent, rope, cache, divided.own, selected, self.scale
            )
        return ops.attend(latent, rope, cache, context, selected, self.scale), None
