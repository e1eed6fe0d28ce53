# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The core of latent attention: it fills the cache, and attends over it.

All cores take q_nope [tokens, heads, nope], q_rope [tokens, heads, rope], the latent
[tokens, latent] and k_rope [tokens, 1, rope]. They return [tokens, heads * value].
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.kernels.common.cuda_library import MAX_DECODE_TOKENS
from vllm.kernels.common.self_check import batch_sizes
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.self_check import check_attention
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.heads import PackedHeads
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.mla.divided_cache import scratch_bytes
from vllm.v1.attention.backends.mla.hybrid_metadata import make_hybrid_backend
from vllm.v1.attention.backends.mla.token_context import TokenContextMetadata
from vllm.v1.attention.backends.mla.triton_mla_sparse import TritonMLASparseBackend
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset


def has_absorbed_core(vllm_config: VllmConfig, config: Any, heads: int) -> bool:
    """Whether the backend is one of ours, which need no `kv_b_proj` matrix."""
    backend = get_attn_backend(
        config.kv_lora_rank + config.qk_rope_head_dim,
        vllm_config.model_config.dtype,
        vllm_config.cache_config.cache_dtype,
        use_mla=True,
        use_sparse=hasattr(config, "index_topk"),
        num_heads=heads,
    )
    return issubclass(backend, TritonMLASparseBackend)


def explain_unfused_config(vllm_config: VllmConfig, config: Any) -> str | None:
    """Why no layer can take the fused attention block, on any backend."""
    if vllm_config.lora_config:
        return "LoRA is enabled"
    if vllm_config.kv_transfer_config:
        return "a KV connector is in use"
    if getattr(config, "llama_4_scaling", None):
        return "queries are scaled by position"
    return None


def explain_unfused_upstream_backend(
    vllm_config: VllmConfig, config: Any
) -> str | None:
    """Why the fused block cannot share a KV cache with upstream's backend."""
    if backend := vllm_config.attention_config.backend:
        return f"--attention-backend is {backend.name}"
    if hasattr(config, "index_topk"):
        return "sparse attention is on one of upstream's backends"
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        return "dense MLA has a DCP-sharded KV cache"
    model_dtype = str(vllm_config.model_config.dtype).removeprefix("torch.")
    if (dtype := vllm_config.cache_config.cache_dtype) not in ("auto", model_dtype):
        return f"only --attention-backend GENERIC_MLA fuses a KV cache of {dtype}"
    return None


def has_hybrid_core(vllm_config: VllmConfig, config: Any) -> bool:
    """For a model on one of upstream's backends."""
    return fusion.is_gpu() and not (
        explain_unfused_config(vllm_config, config)
        or explain_unfused_upstream_backend(vllm_config, config)
    )


class _Core(MLAAttention):
    impl: Any
    indexer: Any
    fused_block: Any = None
    """The layer's `FusedAttentionBlock`, if that is selected."""
    reserve_fused_scratch: Callable[[int], None] | None = None
    """Set in one layer of each shape. Takes the profiled batch's token count."""

    def __init__(
        self, *, topk_indices_buffer: torch.Tensor | None, **rest: Any
    ) -> None:
        super().__init__(topk_indices_buffer=topk_indices_buffer, **rest)
        # Through this and `skip_topk`, MTP's later steps reuse its first step's top-k.
        if topk_indices_buffer is not None:
            self.topk_indices_buffer = topk_indices_buffer

    def get_topk_indices(self, num_tokens: int) -> torch.Tensor | None:
        """None in a dense model."""
        return self.impl.selected(num_tokens) if self.use_sparse else None

    # A compiled model has traced one value of this. So the indexer's op holds it, and
    # reads it at each call.
    @property
    def skip_topk(self) -> bool:
        return self.indexer is not None and self.indexer.k_cache.keeps_selection

    @skip_topk.setter
    def skip_topk(self, skip: bool) -> None:
        if self.indexer is not None:
            self.indexer.k_cache.keeps_selection = skip


class AbsorbedCore(_Core):
    """Attends in the latent's space, so no head's keys or values are ever formed.

    Its `kv_b_proj` is a `PackedHeads`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.scratch_bytes = scratch_bytes(get_current_vllm_config())

    def get_packed_heads(self) -> Any:
        return self.kv_b_proj

    def forward(  # type: ignore[override]
        self,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
    ) -> torch.Tensor:
        q_latent = self.kv_b_proj.to_latent(q_nope)
        mixed = q_latent.new_empty(
            (q_latent.shape[0], self.num_heads * self.kv_lora_rank)
        )
        # Upstream's op calls `forward_impl`. Graphs are split at it, and KV connectors
        # move a layer's cache around it.
        torch.ops.vllm.unified_mla_attention_with_output(
            q=q_rope,
            kv_c_normed=latent,
            k_pe=k_rope,
            output=mixed,
            layer_name=_encode_layer_name(self.layer_name),
            mqa_q_prepared=q_latent,
            topk_indices_dep=self.impl.topk_indices_dep,
        )
        return self.kv_b_proj.to_values(mixed.view(q_latent.shape)).flatten(1)

    def forward_impl(  # type: ignore[override]
        self,
        q_rope: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
        cache: torch.Tensor,
        metadata: TokenContextMetadata | None,
        *,
        output: torch.Tensor,
        mqa_q_prepared: torch.Tensor,
        **unused: Any,
    ) -> None:
        count = 0 if metadata is None else metadata.num_actual_tokens
        if count < len(output):  # a graph's padding, or a run that profiles memory
            output[count:].zero_()
        if metadata is None:
            output.new_empty(self.scratch_bytes, dtype=torch.uint8)
            if self.reserve_fused_scratch:
                self.reserve_fused_scratch(len(output))
            return
        *_, slots = get_attention_context(self.layer_name)
        if slots is not None:
            ops.store(cache, slots, latent, k_rope.flatten(1))
        q_latent, q_rope = mqa_q_prepared[:count], q_rope[:count]
        # In a split step, each half has its own rows of the top-k buffer.
        first = dbo_current_ubatch_token_offset()
        selected = self.impl.selected(first + count)
        selected = None if selected is None else selected[first:]
        out = output[:count].view(q_latent.shape)
        if divided := metadata.divided:
            assert selected is not None  # only a sparse model's cache is divided
            divided.attend(q_latent, q_rope, cache, selected, self.scale, out)
        else:
            ops.attend(
                q_latent, q_rope, cache, metadata.context, selected, self.scale, out
            )

    def process_weights_after_loading(self) -> None:
        """Upstream would derive the absorbed weights here. They were loaded as such."""


class UpstreamCore(_Core):
    """For upstream's backends, whose prefill multiplies by a whole `kv_b_proj`."""

    def forward(  # type: ignore[override]
        self,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
    ) -> torch.Tensor:
        if self.use_sparse:
            self.impl.record_logical_topk_ready()
        q = torch.cat([q_nope, q_rope], dim=2)
        shape = q.shape[0], self.num_heads * self.v_head_dim
        return super().forward(q, latent, k_rope, output_shape=shape)


class HybridCore(UpstreamCore):
    """Dense MLA: our kernels up to the decode crossover, upstream's backend beyond.

    Upstream's MHA prefill takes fewer FLOPs than attention in the latent's space. So
    the layer holds `kv_b_proj` twice: dequantized for that, and packed for our kernels.
    """

    def __init__(self, packed_heads: PackedHeads, **options: Any) -> None:
        super().__init__(**options)
        packed_heads.quant_method.is_duplicate = True
        self.packed_heads = packed_heads
        config = get_current_vllm_config()
        self.all_layers = config.compilation_config.static_forward_context
        if current_platform.is_cuda():
            max_tokens = config.scheduler_config.max_num_batched_tokens
            check_attention(
                heads=self.num_heads,
                latent=self.kv_lora_rank,
                rope=self.qk_rope_head_dim,
                top_k=0,
                block_size=config.cache_config.block_size,
                dtype=self.act_dtype,
                fp8_row_bytes=None,
                device=fusion.get_device(),
                batches=batch_sizes(min(max_tokens, MAX_DECODE_TOKENS)),
            )

    def get_packed_heads(self) -> PackedHeads:
        return self.packed_heads

    def get_attn_backend(self) -> type[AttentionBackend]:
        """Hybrid in all layers if any is fused, so that one graph can hold them all."""
        blocks = (getattr(x, "fused_block", None) for x in self.all_layers.values())
        if any(block and block.get_max_tokens() for block in blocks):
            return make_hybrid_backend(self.attn_backend)
        return self.attn_backend

    def forward_impl(  # type: ignore[override]
        self,
        q: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
        cache: torch.Tensor,
        metadata: Any,
        output: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """A small batch comes here only if this layer or this step is not fused."""
        if metadata is None and self.reserve_fused_scratch:
            self.reserve_fused_scratch(len(output))
        if not isinstance(metadata, TokenContextMetadata):
            inputs = q, latent, k_rope, cache, metadata
            return super().forward_impl(*inputs, output=output, **options)
        num_tokens = metadata.num_actual_tokens
        head_dims = [self.qk_nope_head_dim, self.qk_rope_head_dim]
        q_nope, q_rope = q[:num_tokens].split(head_dims, dim=2)
        q_latent = self.packed_heads.to_latent(q_nope)
        mixed = ops.attend(q_latent, q_rope, cache, metadata.context, None, self.scale)
        output[:num_tokens] = self.packed_heads.to_values(mixed).flatten(1)
        output[num_tokens:].zero_()
        return output
