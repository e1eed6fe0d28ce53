# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The attention block of a decoder layer: sparse or dense MLA, in up to nine launches.

1. `add_norm`
2. `gemm`: q_a and kv_a, and the indexer's key and head weights
3. `gemm`: q_b and the indexer's queries, beside the stores to both KV caches
4. `score`, with an indexer
5. `select_absorb`: the top-k beside k_b. Without an indexer, `gemm`: k_b
6. `attend`
7. `merge`
8. `gemm`: v_b
9. `gemm`: o

With DCP, a collective precedes launch 6 and another follows it. `attend` reads the KV
cache before its PDL wait, so a launch must separate it from the stores.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.fused.exchange import Message
from vllm.kernels.fused.indexer import (
    COUNTERS_PER_TOKEN,
    Indexed,
    add_scores,
    describe_key_store,
    describe_rope,
    get_store_fields,
)
from vllm.kernels.fused.split_kv import add_split_kv_attention
from vllm.kernels.fused.stream import Stream, enter
from vllm.kernels.fused.weights import Attention, Step
from vllm.kernels.gguf.cuda_gemm import GemmPart, add_gemm, add_select_absorb
from vllm.kernels.gguf.cuda_plan import Plan, Weight, array, rows_of
from vllm.kernels.gguf.cuda_structs import LatentStore


class QuantizedInputs(NamedTuple):
    """Each GEMM's int8 input, as in `Plan.quantized`. None where it has none."""

    kv_a: torch.Tensor | None
    q_b: torch.Tensor | None
    k_b: torch.Tensor | None
    v_b: torch.Tensor | None
    o: torch.Tensor | None


class Attended(NamedTuple):
    """The result, and the intermediate tensors that the self-test reads."""

    stream: Stream
    message: Message
    indexed: Indexed | None
    quantized: QuantizedInputs


def _add_projections(
    plan: Plan, x: Any, queries: torch.Tensor, w: Attention, step: Step
) -> tuple[Any, Any, Indexed | None]:
    """Launches 2 and 3. Returns q_b's and k_b's inputs, and the indexer's results."""
    compressed_kv = plan.empty(plan.tokens, w.kv_a.rows)
    first_parts = [GemmPart(w.kv_a, compressed_kv)]
    options: dict[str, Any] = {}
    q_b_input = x
    if w.q_a and w.q_norm:
        consumers = [w.q_b, w.indexer.queries] if w.indexer else [w.q_b]
        q_b_input = plan.activations(w.q_a.rows, consumers, has_norm=True)
        q_a = GemmPart(w.q_a, next_input=q_b_input, norm_weight=w.q_norm.gain)
        first_parts.insert(0, q_a)
        options["eps"] = w.q_norm.eps
    k_b_input = plan.activations(w.q_b.rows, [w.k_b], head_dim=w.q_b.rows // w.heads)
    second_parts = [GemmPart(w.q_b, queries, next_input=k_b_input)]
    latent_store = LatentStore(
        gain=array(w.kv_norm.gain),
        rope=describe_rope(step.positions, w.cos_sin, is_interleaved=True),
        eps=w.kv_norm.eps,
        **get_store_fields(step.latents, compressed_kv),
    )
    indexed = None
    if (indexer := w.indexer) and step.keys:
        weights = indexer.queries, indexer.key, indexer.head_weights
        indexed = Indexed(*(plan.empty(plan.tokens, rows_of(w)) for w in weights))
        first_parts.append(GemmPart(indexer.key, indexed.key))
        first_parts.append(GemmPart(indexer.head_weights, indexed.head_weights))
        second_parts.append(
            GemmPart(indexer.queries, indexed.queries, min_seq_len=step.scored_beyond)
        )
        options["key_store"] = describe_key_store(indexer, indexed, step)
        options["seq_lens"] = step.keys.context.lengths
    add_gemm(plan, x, first_parts)
    add_gemm(plan, q_b_input, second_parts, latent_store=latent_store, **options)
    return q_b_input, k_b_input, indexed


def _add_topk_and_absorb(
    plan: Plan,
    k_b_input: Any,
    indexed: Indexed | None,
    message: Message,
    w: Attention,
    step: Step,
) -> None:
    """Launches 4 and 5."""
    k_b: GemmPart | None = GemmPart(w.k_b, message.absorbed)
    if w.indexer and indexed:
        for topk in add_scores(plan, w.indexer, indexed, step, message.candidates):
            num_blocks = topk.num_tokens * topk.blocks_per_token
            add_select_absorb(plan, topk, num_blocks, k_b_input, k_b)
            k_b = None
    if k_b:
        add_gemm(plan, k_b_input, [k_b])


def attention(
    stream: Stream, w: Attention, step: Step, ahead: Sequence[Weight] = ()
) -> Attended:
    """The returned update is this rank's partial sum.

    If the tuner has enabled L2 prefetch and `ahead` is not empty, it prefetches `ahead`
    for the next block, and its own k_b, v_b and o.
    """
    for cache in filter(None, (step.latents, step.keys)):
        if cache.rows.dtype not in (torch.uint8, stream.update.dtype):
            raise TypeError(
                f"KV cache dtype {cache.rows.dtype} must be uint8 or the model dtype "
                f"{stream.update.dtype}."
            )
    num_counters = len(stream.update) * COUNTERS_PER_TOKEN if w.indexer else 0
    plan = Plan(stream.update, more_counters=num_counters)
    step = step._replace(positions=plan.hold(step.positions.contiguous()))
    x, residual = enter(
        plan,
        stream,
        w.norm,
        w.from_stream(),
        scale=w.stream_scale if stream.residual is None else 1.0,
        ahead=[w.k_b, w.v_b, w.o] if ahead else [],
    )
    message = Message.allocate(plan, w, step)
    q_b_input, k_b_input, indexed = _add_projections(plan, x, message.queries, w, step)
    _add_topk_and_absorb(plan, k_b_input, indexed, message, w, step)
    v_b_input = add_split_kv_attention(plan, message, w, step)
    o_input = plan.activations(w.o.columns, [w.o])
    v_b = GemmPart(w.v_b, next_input=o_input)
    add_gemm(plan, v_b_input, [v_b], launches_dependents_early=True)
    output = plan.empty(*residual.shape)
    o = GemmPart(w.o, output, scale=w.stream_scale)
    add_gemm(plan, o_input, [o], prefetch=ahead)
    plan.run()
    by_address = {tensor.data_ptr(): tensor for tensor in plan.quantized}
    inputs = x, q_b_input, k_b_input, v_b_input, o_input
    quantized = QuantizedInputs(*(by_address.get(each.quantized) for each in inputs))
    return Attended(Stream(output, residual), message, indexed, quantized)
