# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One step over a cache that ranks divide. docs/context.md gives the reasons.

A few tokens on a long context leave its rows in place, and `Shard` exchanges their
queries. For a prompt it is cheaper to gather the rows, and to go on as with a whole
cache. Every rank must choose alike, so the choice reads only the scheduler's lengths.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.calls import checked_cache
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.shard import Shard
from vllm.utils import kernel_scratch
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import context_links

_CANDIDATE_BYTES = 8  # a row and its score


def gathered_bytes(config: VllmConfig) -> int:
    tokens = config.scheduler_config.max_num_seqs * config.model_config.max_model_len
    return kernel_scratch.gathered_bytes(tokens)


def scratch_bytes(config: VllmConfig) -> int:
    """What attention or the indexer may take for a divided cache."""
    if (ranks := config.parallel_config.decode_context_parallel_size) == 1:
        return 0
    return kernel_scratch.divided_cache_bytes(gathered_bytes(config), ranks)


def first_to_gather(exchanged: np.ndarray, gathered: np.ndarray, room: int) -> int:
    """The request from which on to gather, given each one's bytes either way.

    Decode comes first in a batch. The result sends the least that fits the `room`.
    """
    before = np.concatenate([[0], exchanged.cumsum()])
    after = np.concatenate([gathered[::-1].cumsum()[::-1], [0]])
    return int(np.where(after <= room, before + after, np.inf).argmin())


class Split(NamedTuple):
    first: int
    """The first token whose rows are gathered. Those before it exchange."""
    blocks: torch.Tensor
    """This rank's blocks of those tokens' requests, one request after another."""
    context: Context
    """Of those tokens, in the gathered cache."""


@dataclass
class DividedCache:
    shard: Shard
    own: Context
    """Its lengths count this rank's rows."""
    whole: Context
    """Its lengths count all ranks' rows, which its blocks do not hold."""
    prompts: CommonAttentionMetadata | None
    """The batch, unless it is of decode. The host need not know those lengths."""
    room: int
    """The most bytes of rows to gather."""
    _splits: dict[tuple[int, ...], Split] = field(default_factory=dict)

    def split(self, cache: torch.Tensor, token_bytes: int) -> Split:
        """`token_bytes` are what exchanging brings to a rank for each token."""
        sizes = cache.shape[1], cache[0].nbytes, token_bytes
        if sizes not in self._splits:  # all layers share it
            self._splits[sizes] = self._split(*sizes)
        return self._splits[sizes]

    def _split(self, block_size: int, block_bytes: int, token_bytes: int) -> Split:
        batch, whole, ranks = self.prompts, self.whole, self.shard.ranks
        count, table = len(whole.lengths), whole.block_table
        nothing = Split(count, whole.requests[:0], whole.of_tokens(slice(0)))
        if batch is None:
            return nothing
        starts = (
            batch.query_start_loc_cpu[: batch.num_reqs + 1].numpy().astype(np.int64)
        )
        assert batch.seq_lens_cpu_upper_bound is not None
        lengths = (
            batch.seq_lens_cpu_upper_bound[: batch.num_reqs].numpy().astype(np.int64)
        )
        blocks = np.minimum(cdiv(lengths, block_size * ranks), table.shape[1])
        request = first_to_gather(
            np.diff(starts) * token_bytes, blocks * ranks * block_bytes, self.room
        )
        if not blocks[request:].any():
            return nothing
        first, counts = int(starts[request]), blocks[request:].tolist()
        mine = torch.cat(
            [row[:n] for row, n in zip(table[request:], counts, strict=False)]
        )
        # Each of those blocks becomes `ranks` blocks of the gathered cache.
        ends = [0, *itertools.accumulate(counts[:-1])]
        firsts = ranks * async_tensor_h2d(ends, table.device, torch.int32)
        steps = torch.arange(
            ranks * max(counts), dtype=torch.int32, device=table.device
        )
        context = whole._replace(
            requests=whole.requests[first:] - request,
            lengths=whole.lengths[first:],
            block_table=(firsts[:, None] + steps).clamp_(max=ranks * len(mine) - 1),
            max_length=min(whole.max_length, int(lengths[request:].max())),
        )
        return Split(first, mine, context)

    def split_for_keys(self, cache: torch.Tensor, top_k: int) -> Split:
        if self.whole.max_length <= top_k:  # all is selected, and no key is read
            return Split(0, self.whole.requests[:0], self.whole)
        return self.split(cache, self.shard.ranks * top_k * _CANDIDATE_BYTES)

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: torch.Tensor,
        selected: torch.Tensor,
        scale: float,
        out: torch.Tensor,
    ) -> None:
        """`ops.attend` over the whole context."""
        cache = checked_cache(cache, q_latent.shape[2], q_rope.shape[2])
        token_bytes = self.shard.ranks * (2 * q_latent[0].nbytes + q_rope[0].nbytes)
        first, _, context = split = self.split(cache, token_bytes)
        early, late = slice(first), slice(first, len(out))
        own = cache, self.own.of_tokens(early), selected[early], scale
        self.shard.attend(q_latent[early], q_rope[early], *own, out[early])
        whole = self.gathered(cache, split), context, selected[late], scale
        ops.attend(q_latent[late], q_rope[late], *whole, out[late])

    def gathered(self, cache: torch.Tensor, split: Split) -> torch.Tensor:
        """The cache of `split.context`. This hands off once, even with no rows."""
        mine = cache.index_select(0, split.blocks)
        everyone = mine.new_empty((self.shard.ranks, *mine.shape))
        context_links.all_gather(everyone, mine, hands_off=True)
        if not len(mine):
            return cache
        return everyone.permute(1, 2, 0, 3).reshape(-1, *mine.shape[1:])
