# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fused MoE decoder layers with random weights, and the bytes each kernel reads."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.kernels.cases import Rank
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.fused.attention import attention
from vllm.kernels.fused.moe import MoeWeights, RoutingConfig, fused_add_norm_moe
from vllm.kernels.fused.moe_self_test import MoeShape
from vllm.kernels.fused.samples import AttentionShape, Drawn
from vllm.kernels.fused.stream import RmsNorm
from vllm.kernels.fused.weights import Attention, Cache, Step
from vllm.kernels.gguf.samples import Shape
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.fp8_row import Fp8Row

_BF16_BYTES = 2


class LayerKernel(NamedTuple):
    name: str
    """As in csrc/cuda. A GEMM's full name also has its format and batch size."""
    role: str
    num_bytes: float
    """The weights and KV cache rows that it must read."""


class Layer(NamedTuple):
    attention: Attention
    moe_norm: RmsNorm
    moe: MoeWeights
    step: Step


def get_attention_shape(model: ModelShape) -> AttentionShape:
    sizes = (
        (model.q_lora, model.hidden),
        (model.heads * (model.nope + model.rope), model.q_lora),
        (model.latent + model.rope, model.hidden),
        (model.latent, model.nope),
        (model.value, model.latent),
        (model.hidden, model.heads * model.value),
    )
    weights = tuple(Shape.of(model.dense, *size) for size in sizes)
    indexer = (
        Shape.of(model.dense, model.index_heads * model.index_width, model.q_lora),
        (model.index_width, model.hidden),
        (model.index_heads, model.hidden),
    )
    return AttentionShape(model.heads, weights, indexer)


def get_moe_shape(model: ModelShape) -> MoeShape:
    def get_mlp_shapes(gate_up_type: str, down_type: str) -> tuple[Shape, ...]:
        gate = Shape.of(gate_up_type, model.expert_width, model.hidden)
        return gate, gate, Shape.of(down_type, model.hidden, model.expert_width)

    return MoeShape(
        shared=get_mlp_shapes(model.dense, model.dense),
        routed=get_mlp_shapes(model.inward, model.outward),
        num_experts=model.experts,
        num_local_experts=model.experts,
        routing=RoutingConfig(model.routes, 1, 1, "sigmoid", True, 2.5),
    )


def _get_kv_row_bytes(model: ModelShape) -> int:
    if model.fp8_cache:
        return Fp8Row(model.latent, model.rope).nbytes
    return _BF16_BYTES * (model.latent + model.rope)


def list_layer_kernels(
    model: ModelShape, num_tokens: int, context: int
) -> list[LayerKernel]:
    """In launch order, for one request per token and uniform routing."""
    attention_shape, moe = get_attention_shape(model), get_moe_shape(model)
    q_a, q_b, kv_a, k_b, v_b, o_proj = (s.nbytes for s in attention_shape.weights)
    indexer_k = _BF16_BYTES * (model.index_width + model.index_heads) * model.hidden
    indexer_q = indexer_keys = 0
    if context > model.top_k:  # otherwise the indexer selects every position
        assert isinstance(queries := attention_shape.indexer[0], Shape)
        indexer_q = queries.nbytes
        indexer_keys = num_tokens * context * model.index_width * _BF16_BYTES
    kv_rows = num_tokens * min(context, model.top_k) * _get_kv_row_bytes(model)
    hit_rate = 1 - (1 - model.routes / model.experts) ** num_tokens
    gate, up, down = (hit_rate * model.experts * s.nbytes for s in moe.routed)
    shared_gate, shared_up, shared_down = (s.nbytes for s in moe.shared)
    router = _BF16_BYTES * model.experts * model.hidden
    return [
        LayerKernel("add_norm", "input RMSNorm", 0),
        LayerKernel("gemm", "q_a, kv_a, indexer k", q_a + kv_a + indexer_k),
        LayerKernel("gemm", "q_b, indexer q", q_b + indexer_q),
        LayerKernel("score", "indexer logits", indexer_keys),
        LayerKernel("select_absorb", "top-k, k_b", model.heads * k_b),
        LayerKernel("attend", "sparse MLA", kv_rows),
        LayerKernel("merge", "attention splits", 0),
        LayerKernel("gemm", "v_b", model.heads * v_b),
        LayerKernel("gemm", "o_proj", o_proj),
        LayerKernel("add_norm", "post-attention RMSNorm", 0),
        LayerKernel(
            "gemm", "router, shared gate and up", router + shared_gate + shared_up
        ),
        LayerKernel("moe_route", "top-k, grouping", 0),
        LayerKernel("moe_gemm", "gate and up", gate + up),
        LayerKernel("gemm", "shared down, activation", shared_down),
        LayerKernel("moe_gemm", "down", down),
    ]


def _make_step(rank: Rank, num_tokens: int) -> Step:
    """One request per token, each with its own KV cache blocks."""
    model, device = rank.model, rank.device
    blocks_per_request = -(-rank.context // model.block_size)
    block_table = torch.randperm(num_tokens * blocks_per_request, device=device)
    block_table = block_table.view(num_tokens, blocks_per_request)
    requests = torch.arange(num_tokens, device=device, dtype=torch.int32)
    seq_lens = torch.full_like(requests, rank.context)
    context = Context(requests, seq_lens, block_table.int(), model.max_length)
    block_offset = (rank.context - 1) % model.block_size
    slots = block_table[:, -1] * model.block_size + block_offset
    shape = block_table.numel(), model.block_size
    keys = torch.randn(*shape, model.index_width, dtype=torch.bfloat16, device=device)
    kv_cache = keys.new_zeros(*shape, _get_kv_row_bytes(model), dtype=torch.uint8)
    if not model.fp8_cache:
        kv_cache = kv_cache.view(torch.bfloat16)
    return Step(
        positions=torch.zeros_like(requests, dtype=torch.int64),
        selected=requests.new_zeros(num_tokens, model.top_k),
        latents=Cache(kv_cache, context, slots),
        keys=Cache(keys, context, slots),
    )


class LayerStack:
    """Enough layers that one pass reads `rank.cold_bytes`, so L2 stays cold."""

    def __init__(self, rank: Rank, num_tokens: int) -> None:
        model, drawn = rank.model, Drawn(torch.bfloat16, rank.device)
        self.kernels = list_layer_kernels(model, num_tokens, rank.context)
        layer_bytes = int(sum(kernel.num_bytes for kernel in self.kernels))
        self.layers = [
            Layer(
                get_attention_shape(model).draw(drawn),
                drawn.norm(model.hidden),
                get_moe_shape(model).draw(drawn),
                _make_step(rank, num_tokens),
            )
            for _ in range(max(2, -(-rank.cold_bytes // layer_bytes)))
        ]
        for layer in self.layers:
            assert layer.moe.router and layer.moe.router.bias is not None
            layer.moe.router.bias.zero_()  # for uniform routing
        self._inputs = drawn.stream(num_tokens, model.hidden)

    def run(
        self, num_passes: int = 1, all_reduce: Callable[[], object] = lambda: None
    ) -> torch.Tensor:
        """Calls `all_reduce` after each attention and MoE block. Returns the output."""
        stream = self._inputs
        pairs = list(itertools.pairwise([*self.layers, self.layers[0]]))
        for layer, next_layer in pairs * num_passes:
            prefetched = layer.moe.list_prefetch_weights()
            stream = attention(stream, layer.attention, layer.step, prefetched).stream
            all_reduce()
            prefetched = next_layer.attention.read_first()
            moe = layer.moe_norm, layer.moe
            stream = fused_add_norm_moe(stream, *moe, ahead=prefetched).stream
            all_reduce()
        return stream.update
