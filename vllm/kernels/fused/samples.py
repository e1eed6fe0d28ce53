# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Random weights and steps at a layer's true shapes, for checks and benchmarks."""

from typing import Any, NamedTuple, TypeAlias

import torch

from vllm.kernels.common.batch import Batch
from vllm.kernels.fused.stream import RmsNorm, Stream
from vllm.kernels.fused.weights import Attention, Cache, Indexer, Step
from vllm.kernels.gguf.cuda_plan import Weight, rows_of
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import RandomWeight, Shape, give_factors
from vllm.kernels.sparse_mla import reference
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.cuda import LATENT, ROPE
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.shard import Shard

AnyShape: TypeAlias = Shape | tuple[int, int]
"""A pair is the rows and columns of a plain matrix."""

_POSITIONS = 64
_DENSE_DISTINCT_ROWS = 1024
_EPS = 1e-5


def get_packed_shape(weight: PackedWeight) -> Shape:
    return Shape(weight.format, weight.rows, weight.columns)


def _shape(weight: Weight) -> AnyShape:
    if isinstance(weight, PackedWeight):
        return get_packed_shape(weight)
    return len(weight), weight.shape[1]


class Drawn:
    """Draws weights, and can multiply by them on the host."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._random: dict[int, RandomWeight] = {}

    def weight(self, shape: AnyShape, *stack: int, has_factors: bool = False) -> Any:
        """`stack` is as for RandomWeight."""
        if not isinstance(shape, Shape):
            return (torch.randn(shape) * shape[1] ** -0.5).to(self.device, self.dtype)
        weight = RandomWeight(shape, self.device, *stack)
        if has_factors:
            give_factors([weight])
        self._random[id(weight.packed)] = weight
        return weight.packed

    def norm(self, width: int) -> RmsNorm:
        return RmsNorm((0.5 + torch.rand(width)).to(self.device, self.dtype), _EPS)

    def cos_sin(self) -> torch.Tensor:
        angles = 7 * torch.rand(_POSITIONS, ROPE // 2)
        return torch.cat([angles.cos(), angles.sin()], 1).to(self.device, self.dtype)

    def stream(self, tokens: int, hidden: int, starts: bool = False) -> Stream:
        """Tokens differ in size, so that each needs its own norm."""
        both = torch.randn(2, tokens, hidden) * (0.5 + 3 * torch.rand(tokens, 1))
        update, residual = both.to(self.device, self.dtype)
        return Stream(update, None if starts else residual)

    def times(self, x: torch.Tensor, weight: Weight) -> torch.Tensor:
        """`x` times the transpose, of each distinct matrix if the weight is a stack."""
        if isinstance(weight, PackedWeight):
            return self._random[id(weight)].times(x)
        return x @ weight.cpu().float().T


class AttentionShape(NamedTuple):
    heads: int
    weights: tuple[Shape, ...]
    """q_a if there is a query LoRA, then q_b, kv_a, k_b, v_b and o."""
    indexer: tuple[AnyShape, ...]
    """Its queries, key and head weights. Or empty."""
    interleaved: bool = True

    @classmethod
    def of(cls, w: Attention) -> "AttentionShape":
        packed = filter(None, (w.q_a, w.q_b, w.kv_a, w.k_b, w.v_b, w.o))
        weights = tuple(map(get_packed_shape, packed))
        if w.indexer is None:
            return cls(w.heads, weights, ())
        i = w.indexer
        indexer = tuple(map(_shape, (i.queries, i.key, i.head_weights)))
        return cls(w.heads, weights, indexer, i.interleaved)

    def draw(self, drawn: Drawn) -> Attention:
        q_b, kv_a, k_b, v_b, o = self.weights[-5:]
        q_a = self.weights[0] if len(self.weights) > 5 else None
        indexer = None
        if self.indexer:
            queries, key, head_weights = map(drawn.weight, self.indexer)
            gain, bias = (0.5 + torch.rand(2, rows_of(key))).to(drawn.device)
            turning = drawn.cos_sin(), self.interleaved
            indexer = Indexer(
                queries, key, head_weights, gain, bias - 1, _EPS, *turning
            )
        return Attention(
            norm=drawn.norm(kv_a.columns),
            q_a=drawn.weight(q_a) if q_a else None,
            q_norm=drawn.norm(q_a.rows) if q_a else None,
            q_b=drawn.weight(q_b),
            kv_a=drawn.weight(kv_a),
            kv_norm=drawn.norm(LATENT),
            k_b=drawn.weight(k_b, self.heads),
            v_b=drawn.weight(v_b, self.heads),
            o=drawn.weight(o),
            cos_sin=drawn.cos_sin(),
            scale=2 * (LATENT + ROPE) ** -0.5,
            stream_scale=0.4,
            indexer=indexer,
        )


class CacheShape(NamedTuple):
    top_k: int
    """0 for dense attention."""
    block_size: int
    is_fp8: bool
    rank: int = 0
    ranks: int = 1
    """Those that divide the cache."""


def echoed(rank: int, ranks: int, tokens: int) -> Shard:
    """Other ranks that need not exist. Each sends this rank's message, with its first
    `tokens` rolled by the distance between the two, and returns what it was sent.
    """

    def all_gather(everyone: torch.Tensor, mine: torch.Tensor) -> None:
        everyone[:] = mine
        for other, theirs in enumerate(everyone):
            theirs[:tokens] = mine[:tokens].roll(other - rank, 0)

    def all_to_all(received: torch.Tensor, sent: torch.Tensor) -> None:
        received.copy_(sent)

    return Shard(rank, ranks, all_gather, all_to_all)


def _cache(
    batch: Batch, lengths: torch.Tensor, rows: torch.Tensor, block_size: int
) -> Cache:
    """Each token has a request. They see the same blocks, in different orders."""
    tokens, count = len(lengths), -(-int(lengths.max()) // block_size)
    table = torch.stack([torch.randperm(max(count, tokens)) for _ in range(tokens)])
    slots = torch.arange(tokens) * block_size + torch.arange(tokens) % block_size
    slots[lengths == 0] = -1
    picks = torch.randint(len(rows), (table.shape[1], block_size))
    on_device = (t.to(batch.device) for t in (torch.arange(tokens), lengths, table))
    requests, lengths_there, table = (tensor.int() for tensor in on_device)
    return Cache(
        rows.to(batch.device)[picks.to(batch.device)],
        Context(requests, lengths_there, table, int(lengths.max())),
        slots.to(batch.device),
    )


def random_step(
    batch: Batch, lengths: torch.Tensor, shape: CacheShape, w: Attention
) -> Step:
    """`lengths` may be fewer than the batch's tokens. Rows repeat, so scores tie."""
    rows = torch.randn(4 * shape.top_k or _DENSE_DISTINCT_ROWS, LATENT + ROPE).to(
        batch.dtype
    )
    if shape.is_fp8:
        layout = Fp8Row(LATENT, ROPE)
        rows = reference.to_fp8_rows(rows, layout, layout.nbytes)
    keys = None
    if w.indexer:
        drawn = torch.randn(len(rows), rows_of(w.indexer.key)).to(batch.dtype)
        keys = _cache(batch, lengths, drawn, shape.block_size)
    # A layer without an indexer reads these, and one with it must overwrite them.
    selected = torch.full((batch.tokens, shape.top_k), -1, dtype=torch.int32)
    for token, length in enumerate(lengths.tolist()):
        earlier = torch.randperm(max(0, length - 1) * shape.ranks)[: shape.top_k]
        selected[token, : len(earlier)] = earlier
    return Step(
        positions=torch.randint(_POSITIONS, (batch.tokens,)).to(batch.device),
        selected=selected.to(batch.device) if shape.top_k else None,
        latents=_cache(batch, lengths, rows, shape.block_size),
        keys=keys,
        shard=echoed(shape.rank, shape.ranks, len(lengths))
        if shape.ranks > 1
        else None,
    )
