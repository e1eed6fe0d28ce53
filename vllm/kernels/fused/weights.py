# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the attention half of a layer is given: one rank's weights, and its caches."""

from typing import NamedTuple

import torch

from vllm.kernels.fused.stream import RmsNorm, is_readable
from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_plan import Weight, rows_of
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.cuda import INDEX_WIDTH, LATENT, MAX_INDEX_HEADS, ROPE
from vllm.kernels.sparse_mla.shard import Shard


class Indexer(NamedTuple):
    queries: Weight
    key: Weight
    head_weights: Weight
    key_gain: torch.Tensor
    """float32 [width], as is `key_bias`."""
    key_bias: torch.Tensor
    eps: float
    cos_sin: torch.Tensor
    interleaved: bool


class Attention(NamedTuple):
    norm: RmsNorm
    q_a: PackedWeight | None
    """None without a query LoRA, as is `q_norm`. `q_b` then takes the normed input."""
    q_norm: RmsNorm | None
    q_b: PackedWeight
    kv_a: PackedWeight
    kv_norm: RmsNorm
    k_b: PackedWeight
    """[heads, latent, nope]."""
    v_b: PackedWeight
    """[heads, value, latent]."""
    o: PackedWeight
    cos_sin: torch.Tensor
    scale: float
    """On the scores."""
    stream_scale: float
    """On the update, and on a stream that starts here."""
    indexer: Indexer | None
    """None for dense attention, and where the layer reuses an earlier top-k."""

    @property
    def heads(self) -> int:
        return len(self.k_b.data)

    def from_stream(self) -> list[Weight]:
        """The weights that multiply the normed input."""
        weights: list[Weight] = [self.q_a or self.q_b, self.kv_a]
        if self.indexer:
            weights += [self.indexer.key, self.indexer.head_weights]
        return weights

    def read_first(self) -> list[Weight]:
        norms = filter(None, (self.norm, self.q_norm, self.kv_norm))
        weights = [*(norm.gain for norm in norms), *self.from_stream()]
        return [*weights, self.q_b] if self.q_a else weights

    def obstacle(self) -> str | None:
        """Why the kernels do not support these weights, if so."""
        weights = [*self.from_stream(), self.q_b, self.k_b, self.v_b, self.o]
        weights += [self.indexer.queries] if self.indexer else []
        if not all(is_readable(weight, self.norm.gain.dtype) for weight in weights):
            return "an attention weight has an unsupported type or column count"
        if self.indexer and not self.q_a:
            return "the indexer needs a query LoRA"
        if (self.k_b.rows, self.kv_a.rows) != (LATENT, LATENT + ROPE):
            return f"the latent and its RoPE key are not {LATENT} and {ROPE} wide"
        if self.v_b.rows % c.CHUNK or self.o.columns != self.heads * self.v_b.rows:
            return "the heads' values are not whole blocks"
        if self.indexer:
            width, heads = rows_of(self.indexer.key), rows_of(self.indexer.head_weights)
            widths = range(ROPE, INDEX_WIDTH + 1, c.CHUNK)
            if width not in widths or heads > MAX_INDEX_HEADS:
                return f"the indexer has {heads} heads of {width}"
        return None


class Cache(NamedTuple):
    rows: torch.Tensor
    """[blocks, block_size, width]. Bytes, if the rows are fp8."""
    context: Context
    slots: torch.Tensor | None
    """int64: the row that each token writes, or -1. None if no token does."""


class Step(NamedTuple):
    """Tokens beyond those of a context pad a graph's batch."""

    positions: torch.Tensor
    selected: torch.Tensor | None
    """int32 [at least tokens, top_k], which an indexer writes. None if dense."""
    latents: Cache
    keys: Cache | None
    """The indexer's."""
    shard: Shard | None = None
    """If ranks divide the caches. Their contexts are then this rank's own."""

    @property
    def top_k(self) -> int:
        """0 for dense attention."""
        return 0 if self.selected is None else self.selected.shape[1]

    @property
    def scored_beyond(self) -> int:
        """A token that sees no more keys here has all of its context selected."""
        top_k = self.top_k
        return max(0, top_k // self.shard.ranks - 1) if self.shard else top_k
