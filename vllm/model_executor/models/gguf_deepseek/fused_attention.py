# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides when a layer's attention runs on the fused block, and runs it there.

Those kernels read the attention metadata, which a piecewise graph would freeze. So they
run in full graphs and eager steps, for which the model skips its compiled form.
"""

from collections.abc import Sequence
from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.fused import self_check
from vllm.kernels.fused.attention import attention
from vllm.kernels.fused.autotune import register_attention
from vllm.kernels.fused.samples import AttentionShape, CacheShape, echoed
from vllm.kernels.fused.stream import Stream
from vllm.kernels.fused.weights import Cache, Step
from vllm.kernels.sparse_mla.calls import checked_cache
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.cuda import LATENT, ROPE
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.quantization.gguf import fusion
from vllm.model_executor.layers.quantization.gguf.fusion import FusionDecision
from vllm.model_executor.models.gguf_deepseek.cores import (
    UpstreamCore,
    explain_unfused_config,
    explain_unfused_upstream_backend,
)
from vllm.model_executor.models.gguf_deepseek.fused_weights import (
    get_attention_weights,
    has_packed_projections,
)
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.mla.token_context import TokenContextMetadata


def _get_local_context(metadata: TokenContextMetadata) -> Context:
    return metadata.divided.own if metadata.divided else metadata.context


class FusedAttentionBlock:
    """The input norm and attention of one `DecoderLayer`."""

    def __init__(self, layer: Any, vllm_config: VllmConfig) -> None:
        self.layer, self.core = layer, layer.self_attn.mla_attn
        self.vllm_config = vllm_config
        self.dtype: Any = vllm_config.model_config.dtype
        self.decision = FusionDecision(False)

    def _get_unsupported_reason(self) -> str | None:
        config = self.layer.config
        if reason := explain_unfused_config(self.vllm_config, config):
            return reason
        if type(self.core) is UpstreamCore:
            reason = explain_unfused_upstream_backend(self.vllm_config, config)
            return reason or f"the backend is {self.core.attn_backend.get_name()}"
        if not has_packed_projections(self.layer.self_attn):
            return "a weight of attention is not packed"
        return get_attention_weights(self.layer).obstacle()

    def get_shapes(self) -> tuple[AttentionShape, CacheShape]:
        selected = self.core.get_topk_indices(0)
        cache_shape = CacheShape(
            top_k=0 if selected is None else selected.shape[1],
            block_size=self.vllm_config.cache_config.block_size,
            is_fp8=self.core.kv_cache_dtype.startswith("fp8"),
            rank=self.core.impl.dcp_rank,
            ranks=self.core.impl.dcp_world_size,
        )
        return AttentionShape.of(get_attention_weights(self.layer)), cache_shape

    def _run_self_test(self) -> bool:
        device = fusion.get_device()
        return self_check.attention_passes(*self.get_shapes(), self.dtype, device)

    def select_backend(self) -> None:
        """A collective."""
        group = KernelGroup.FUSED_LAYER
        self.decision = fusion.decide_fusion(
            group, self.dtype, self._get_unsupported_reason, self._run_self_test
        )
        fusion.report_fusion("attention", self.layer.layer_idx, self.decision, group)
        if self.decision.is_fused:
            self.core.fused_block = self
            register_attention(*self.get_shapes())

    def get_max_tokens(self) -> int:
        """The largest batch that is fused. 0 if none is."""
        is_disabled = fusion.get_disabled_reason(KernelGroup.FUSED_LAYER)
        if is_disabled or not self.decision.is_fused:
            return 0
        return fusion.get_max_fused_tokens()

    def supports_step(self, num_tokens: int) -> bool:
        if not (self.decision.is_fused and 0 < num_tokens <= self.get_max_tokens()):
            return False
        step = get_forward_context() if is_forward_context_available() else None
        if not (step and step.attn_metadata):  # memory is being profiled
            return False
        # Microbatches must take the same path, whatever their sizes.
        if step.ubatch_slices or step.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            return False
        metadata, *_ = get_attention_context(self.core.layer_name)
        if not isinstance(metadata, TokenContextMetadata):
            return False
        return metadata.is_for_full_graph or not self._is_piecewise_warmup(num_tokens)

    def _is_piecewise_warmup(self, num_tokens: int) -> bool:
        """An eager step of a captured size must run the kernels that are captured."""
        config = self.vllm_config.compilation_config
        sizes = config.prefill_cudagraph_capture_token_sizes or ()
        return config.cudagraph_mode.has_piecewise_cudagraphs() and num_tokens in sizes

    def _get_step(self, positions: torch.Tensor, has_indexer: bool) -> Step:
        core = self.core
        metadata, _, rows, slots = get_attention_context(core.layer_name)
        context = _get_local_context(metadata)
        latents = Cache(checked_cache(rows, LATENT, ROPE), context, slots)
        shard = metadata.divided.shard if metadata.divided else None
        keys = None
        if has_indexer:
            metadata, _, rows, _ = get_attention_context(core.indexer.k_cache.prefix)
            slots = metadata.slot_mapping[: metadata.num_actual_tokens]
            keys = Cache(rows, _get_local_context(metadata), slots)
        selected = core.get_topk_indices(len(positions))
        return Step(positions, selected, latents, keys, shard)

    def run(
        self, positions: torch.Tensor, stream: Stream, prefetch_weights: Sequence[Any]
    ) -> Stream:
        """The new update is this rank's partial sum."""
        weights = get_attention_weights(self.layer)
        step = self._get_step(positions, weights.indexer is not None)
        return attention(stream, weights, step, prefetch_weights).stream

    def reserve_scratch(self, max_batch_tokens: int) -> None:
        """For memory profiling, before a KV cache exists.

        Runs the largest fused batch, sized for the longest context, as padding only.
        """
        if not (num_tokens := min(max_batch_tokens, self.get_max_tokens())):
            return
        weights, (_, shape) = get_attention_weights(self.layer), self.get_shapes()
        max_length = cdiv(self.vllm_config.model_config.max_model_len, shape.ranks)
        with weights.cos_sin.device:
            zeros = torch.zeros(num_tokens, dtype=torch.int32)
            table = zeros.new_zeros(1, cdiv(max_length, shape.block_size))
            hidden_size = self.layer.config.hidden_size
            hidden_states = torch.zeros(num_tokens, hidden_size, dtype=self.dtype)

        def make_cache(head_size: int) -> Cache:
            rows = hidden_states.new_zeros(1, shape.block_size, head_size)
            return Cache(rows, Context(zeros, zeros, table, max_length), None)

        step = Step(
            zeros.long(),
            self.core.get_topk_indices(num_tokens),
            make_cache(LATENT + ROPE),
            make_cache(self.core.indexer.head_dim) if weights.indexer else None,
            echoed(shape.rank, shape.ranks, num_tokens) if shape.ranks > 1 else None,
        )
        attention(Stream(hidden_states, hidden_states), weights, step)
