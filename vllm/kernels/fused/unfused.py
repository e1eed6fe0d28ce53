# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused blocks' work as separate operations, to time the decode crossover.

The model's own layer needs the engine. These leave out its RoPE on attention's queries
and keys, and route by a plain top-k, so their outputs are not the fused blocks'.
"""

import torch
import torch.nn.functional as F

from vllm.kernels.fused.moe import MoeWeights
from vllm.kernels.fused.stream import RmsNorm, Stream
from vllm.kernels.fused.weights import Attention, Step
from vllm.kernels.gguf import ops as gguf_ops
from vllm.kernels.gguf.cuda_plan import Weight
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.sparse_mla import ops as mla_ops
from vllm.kernels.sparse_mla.cuda import LATENT, ROPE
from vllm.kernels.sparse_mla.key_transform import KeyTransform


def _apply_norm(x: torch.Tensor, norm: RmsNorm) -> torch.Tensor:
    return F.rms_norm(x, norm.gain.shape, norm.gain, norm.eps)


def _project(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    if isinstance(weight, PackedWeight):
        return gguf_ops.matmul(x, [weight])
    return F.linear(x, weight)


def _run_indexer(
    x: torch.Tensor, q_c: torch.Tensor, weights: Attention, step: Step
) -> None:
    indexer, keys = weights.indexer, step.keys
    assert indexer and keys and keys.slots is not None and step.selected is not None
    key = _project(x, indexer.key)
    q = _project(q_c, indexer.queries).unflatten(1, (-1, key.shape[1]))
    transform = KeyTransform(
        step.positions,
        indexer.cos_sin,
        indexer.key_gain,
        indexer.key_bias,
        indexer.eps,
        indexer.interleaved,
    )
    q = mla_ops.store_keys(keys.rows, keys.slots, q, key, transform)
    head_weights = _project(x, indexer.head_weights)
    mla_ops.select(q, head_weights, keys.rows, keys.context, step.selected)


def run_unfused_attention(
    stream: Stream, weights: Attention, step: Step
) -> torch.Tensor:
    cache = step.latents
    assert stream.residual is not None and cache.slots is not None
    x = _apply_norm(stream.update + stream.residual, weights.norm)
    compressed = gguf_ops.matmul(x, [weights.q_a or weights.q_b, weights.kv_a])
    q_c, kv_c, k_pe = compressed.tensor_split([-LATENT - ROPE, -ROPE], dim=1)
    q = q_c
    if weights.q_norm:
        q = _project(q_c := _apply_norm(q_c, weights.q_norm), weights.q_b)
    q = q.unflatten(1, (weights.heads, -1))
    mla_ops.store(cache.rows, cache.slots, _apply_norm(kv_c, weights.kv_norm), k_pe)
    if weights.indexer:
        _run_indexer(x, q_c, weights, step)
    q_latent = gguf_ops.matmul_by_head(q[..., :-ROPE], weights.k_b)
    attended = mla_ops.attend(
        q_latent,
        q[..., -ROPE:],
        cache.rows,
        cache.context,
        step.selected,
        weights.scale,
    )
    values = gguf_ops.matmul_by_head(attended, weights.v_b)
    return _project(values.flatten(1), weights.o)


def run_unfused_moe(stream: Stream, norm: RmsNorm, weights: MoeWeights) -> torch.Tensor:
    assert stream.residual is not None
    x = output = _apply_norm(stream.update + stream.residual, norm)
    if shared := weights.shared:
        gate, up = gguf_ops.matmul(x, shared[:2]).chunk(2, dim=1)
        output = _project(F.silu(gate) * up, shared.down)
    if (router := weights.router) and weights.routed:
        assert router.weight is not None
        logits = F.linear(x, router.weight)
        topk_weights, topk_ids = logits.topk(router.config.top_k, sorted=False)
        if router.expert_map is not None:
            topk_ids = router.expert_map[topk_ids]
        routed = gguf_ops.moe(x, *weights.routed, topk_ids, topk_weights)
        output = routed + output if shared else routed
    return output
