# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs a layer's attention block beside plain torch, stage by stage.

Each stage of the reference starts from what the kernels gave for the one before. From
end to end, rounding to int8 and near ties in the two choices would blur any fault.
"""

import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch

from vllm.kernels.common.self_check import KernelMismatch
from vllm.kernels.fused.attention import attention
from vllm.kernels.fused.exchange import Message
from vllm.kernels.fused.indexer import Indexed
from vllm.kernels.fused.samples import Drawn
from vllm.kernels.fused.stream import RmsNorm, Stream
from vllm.kernels.fused.weights import Attention, Cache, Indexer, Step
from vllm.kernels.gguf.cuda_plan import Weight, is_quantized
from vllm.kernels.gguf.cuda_structs import CHUNK
from vllm.kernels.gguf.reference import decode_q8, round_to_int8
from vllm.kernels.layer import reference as layer
from vllm.kernels.sparse_mla import reference as sparse
from vllm.kernels.sparse_mla.cuda import LATENT, ROPE
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.key_transform import KeyTransform

# The effect of an input's last bit on a score, relative to the scores' spread.
_SCORE_NOISE = 5e-3
_QUEUEING_CYCLES = 20_000_000


class Stage(NamedTuple):
    name: str
    actual: torch.Tensor
    expected: torch.Tensor


def _rounded_stage(
    name: str, actual: torch.Tensor, expected: torch.Tensor, step: torch.Tensor
) -> Stage:
    """Each value may be off by half of its `step`, which is no error."""
    return Stage(name, actual, actual.clamp(expected - step / 2, expected + step / 2))


def make_int8_stage(
    name: str, tiles: torch.Tensor, expected: torch.Tensor, head_dim: int | None = None
) -> Stage:
    """`tiles` is a tensor of csrc/cuda/activations.h's Q8Tile."""
    actual = decode_q8(tiles.cpu(), expected.shape[1], head_dim)[: len(expected)]
    step = expected.unflatten(1, (-1, CHUNK)).abs().amax(2) / 127
    return _rounded_stage(name, actual, expected, step.repeat_interleave(CHUNK, 1))


class GemmInput(NamedTuple):
    """An activation in the two forms that GEMMs read, both as float32."""

    quantized: torch.Tensor | None
    unquantized: torch.Tensor

    def get_for(self, weight: Weight) -> torch.Tensor:
        if not is_quantized(weight):
            return self.unquantized
        assert self.quantized is not None
        return self.quantized


def _check_gemm_input(
    name: str,
    tiles: torch.Tensor | None,
    expected: torch.Tensor,
    head_dim: int | None = None,
) -> Generator[Stage, None, GemmInput]:
    """A 16-bit input has no stage. It is checked through the GEMM's result."""
    if tiles is None:
        return GemmInput(None, expected)
    yield (stage := make_int8_stage(name, tiles, expected, head_dim))
    return GemmInput(stage.actual, expected)


def copy_to_host(value: Any) -> Any:
    """A tensor, or a named tuple of them, however nested."""
    if isinstance(value, tuple):
        return type(value)(*map(copy_to_host, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def delay_stream(device: torch.device) -> None:
    """Lets the next launches queue up, so that they overlap as they do in a graph."""
    if device.type == "cuda":
        torch.cuda._sleep(_QUEUEING_CYCLES)


def multiply_rounded(drawn: Drawn, x: torch.Tensor, weight: Weight) -> torch.Tensor:
    x = round_to_int8(x.float()) if is_quantized(weight) else x.to(drawn.dtype).float()
    return drawn.times(x, weight)


def _by_head(drawn: Drawn, x: torch.Tensor, weight: Weight) -> torch.Tensor:
    return drawn.times(x.float().transpose(0, 1), weight).transpose(0, 1).flatten(1)


def apply_rms_norm(x: torch.Tensor, norm: RmsNorm) -> torch.Tensor:
    return layer.rms_norm(x, norm.gain.cpu(), norm.eps)


def add_residual(stream: Stream) -> torch.Tensor:
    update, residual = copy_to_host(stream)
    return update.float() + (0 if residual is None else residual.float())


def _as_floats(rows: torch.Tensor) -> torch.Tensor:
    if rows.dtype == torch.uint8:
        return sparse.from_fp8_rows(rows, Fp8Row(LATENT, ROPE))
    return rows.float()


def _rows_at(cache: Cache, token: int, positions: torch.Tensor) -> torch.Tensor:
    size, context = cache.rows.shape[1], cache.context
    blocks = context.block_table[context.requests[token], positions // size]
    return _as_floats(cache.rows[blocks, positions % size])


def _written(name: str, cache: Cache, expected: torch.Tensor) -> Stage:
    assert cache.slots is not None
    (tokens,) = (cache.slots >= 0).nonzero(as_tuple=True)
    rows = _as_floats(cache.rows.flatten(0, 1)[cache.slots[tokens]])
    step = 2**-3 if cache.rows.dtype == torch.uint8 else 0  # of three bits of mantissa
    return _rounded_stage(name, rows, expected[tokens], expected[tokens].abs() * step)


def _check_top_k(
    dots: torch.Tensor,
    weights: torch.Tensor,
    selected: torch.Tensor,
    best: torch.Tensor | None,
) -> None:
    """`dots` is [length, heads], after the relu. `best` has the selected's scores."""
    scores = dots @ weights
    count = min(len(scores), len(selected))
    chosen = selected[:count].long()
    is_sound = (selected[count:] == -1).all() and (chosen.diff() > 0).all()
    if count and is_sound:
        is_sound = chosen[0] >= 0 and chosen[-1] < len(scores)
    if is_sound and count < len(scores):
        best_left = scores.index_fill(0, chosen, -torch.inf).max()
        noise = _SCORE_NOISE * (dots @ weights.abs()).std()
        is_sound = best_left - scores[chosen].min() <= noise
    if is_sound and count and best is not None:
        noise = _SCORE_NOISE * (dots @ weights.abs()).max()
        is_sound = (best[:count] - scores[chosen]).abs().max() <= noise
    if not is_sound:
        raise KernelMismatch(f"top-k of {len(scores)} scores is not the best")


def _indexer_stages(
    drawn: Drawn,
    x: torch.Tensor,
    q_input: torch.Tensor,
    w: Indexer,
    got: Indexed,
    candidates: torch.Tensor | None,
    step: Step,
) -> Iterator[Stage]:
    assert step.keys and step.selected is not None
    lengths, beyond = step.keys.context.lengths, step.scored_beyond
    yield Stage("indexer's key", got.key, multiply_rounded(drawn, x, w.key))
    yield Stage(
        "indexer's weights",
        got.head_weights,
        multiply_rounded(drawn, x, w.head_weights),
    )
    if len(scored := (lengths > beyond).nonzero()[:, 0]):
        expected = drawn.times(q_input[scored], w.queries)
        yield Stage("indexer's queries", got.queries[scored], expected)
    norm = w.cos_sin.cpu(), w.key_gain.cpu(), w.key_bias.cpu(), w.eps, w.interleaved
    queries = got.queries.unflatten(1, (-1, got.key.shape[1]))
    queries, keys = sparse.transform(
        queries, got.key, KeyTransform(step.positions, *norm)
    )
    yield _written("indexer's cache", step.keys, keys)
    for token, length in enumerate(lengths.tolist()):
        dots = _rows_at(step.keys, token, torch.arange(length))
        dots = dots @ queries[token].to(drawn.dtype).float().T
        selected, best = step.selected[token], None
        if candidates is not None:
            selected, bits = candidates[token]
            best = bits.view(torch.float32) if length > beyond else None
        _check_top_k(dots.relu(), got.head_weights[token].float(), selected, best)


def _of_all_ranks(mine: torch.Tensor, step: Step) -> torch.Tensor:
    """[tokens, ranks, ...], by a shard that `samples.echoed` has made."""
    everyone = step.shard.gathered(mine) if step.shard else mine[None]
    return everyone.transpose(0, 1)


def _check_merged_top_k(candidates: torch.Tensor, step: Step) -> None:
    assert step.selected is not None
    everyone = _of_all_ranks(candidates, step)
    for token in range(len(step.latents.context.lengths)):
        if not torch.equal(step.selected[token], sparse.best_of_ranks(everyone[token])):
            raise KernelMismatch("top-k of all ranks is not the best of theirs")


def compute_attention(got: Message, w: Attention, step: Step) -> torch.Tensor:
    """float32 [tokens, heads, latent], from tensors on the host.

    With DCP, it merges this rank's results for all ranks, as `samples.echoed` does.
    """
    rank, ranks = step.shard[:2] if step.shard else (0, 1)
    absorbed, queries = (
        _of_all_ranks(x, step).flatten(1).unflatten(1, (ranks * w.heads, -1))
        for x in (got.absorbed, got.queries)
    )
    turned = layer.rope(queries[..., -ROPE:], step.positions, w.cos_sin.cpu(), True)
    queries = torch.cat([absorbed, turned], dim=2).unflatten(1, (ranks, -1))
    mixed = torch.zeros(len(queries), w.heads, LATENT)
    for token, seq_len in enumerate(step.latents.context.lengths.tolist()):
        if step.selected is None:
            own = torch.arange(seq_len)
        else:
            selected = step.selected[token].long()
            own = selected[(selected >= 0) & (selected % ranks == rank)] // ranks
        if len(rows := _rows_at(step.latents, token, own)):
            log_sums = sparse.log_sums(queries[token], rows, w.scale)
            shares = (log_sums * math.log(2)).softmax(0)[..., None]
            results = sparse.attend(queries[token], rows, LATENT, w.scale)
            mixed[token] = (results * shares).sum(0)
    return mixed


def attention_stages(
    drawn: Drawn, stream: Stream, w: Attention, step: Step
) -> Iterator[Stage]:
    delay_stream(drawn.device)
    got = copy_to_host(attention(stream, w, step, ahead=w.read_first()))
    total, step, cos_sin = add_residual(stream), copy_to_host(step), w.cos_sin.cpu()
    scale = w.stream_scale if stream.residual is None else 1
    yield Stage("stream", got.stream.residual, total * scale)

    x = apply_rms_norm(total, w.norm)
    normed = yield from _check_gemm_input("norm", got.quantized.kv_a, x)
    compressed_kv = drawn.times(normed.get_for(w.kv_a), w.kv_a)
    latent, key = compressed_kv.split([LATENT, ROPE], dim=1)
    key = layer.rope(key[:, None], step.positions, cos_sin, interleaved=True)[:, 0]
    rows = torch.cat([apply_rms_norm(latent, w.kv_norm), key], dim=1)
    yield _written("latent cache", step.latents, rows)

    q_input = normed
    if w.q_a and w.q_norm:
        q_a = drawn.times(normed.get_for(w.q_a), w.q_a)
        weighted = q_a * w.q_norm.gain.cpu()
        yield (stage := make_int8_stage("q_a", got.quantized.q_b, weighted))
        inverse_rms = (q_a.square().mean(1, keepdim=True) + w.q_norm.eps) ** -0.5
        q_input = GemmInput(stage.actual * inverse_rms, weighted * inverse_rms)
    _, absorbed, queries, candidates = got.message
    yield Stage("q_b", queries, drawn.times(q_input.get_for(w.q_b), w.q_b))
    if w.indexer:
        inputs = x, q_input.get_for(w.indexer.queries)
        indexed = got.indexed, candidates
        yield from _indexer_stages(drawn, *inputs, w.indexer, *indexed, step)
    if candidates is not None:
        _check_merged_top_k(candidates, step)
    k_b_input = yield from _check_gemm_input(
        "quantized q_b", got.quantized.k_b, queries.float(), w.q_b.rows // w.heads
    )
    q_nope = k_b_input.get_for(w.k_b).unflatten(1, (w.heads, -1))[..., :-ROPE]
    yield Stage("k_b", absorbed, _by_head(drawn, q_nope, w.k_b))

    expected = compute_attention(got.message, w, step).flatten(1)
    v_b_input = yield from _check_gemm_input("attention", got.quantized.v_b, expected)
    latents = v_b_input.get_for(w.v_b).unflatten(1, (w.heads, LATENT))
    expected = _by_head(drawn, latents, w.v_b)
    o_input = yield from _check_gemm_input("v_b", got.quantized.o, expected)
    expected = drawn.times(o_input.get_for(w.o), w.o) * w.stream_scale
    yield Stage("o", got.stream.update, expected)
