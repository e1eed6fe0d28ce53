# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer and attention over a cache that ranks divide, which no row leaves.

Of W ranks, rank r holds the positions r, r + W, r + 2W and so on, as its rows 0, 1, 2.
Each rank has its own heads, and all have the same queries of the indexer.
docs/context.md explains the exchanges.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.context import Context

EXCHANGED_TOKENS = 512
"""The most at a time, which bounds the memory of all ranks' queries and results."""

Collective = Callable[[torch.Tensor, torch.Tensor], None]
"""Takes its output and its input, both contiguous."""


def _parts(tokens: int) -> Iterator[slice]:
    for first in range(0, tokens, EXCHANGED_TOKENS):
        yield slice(first, first + EXCHANGED_TOKENS)


class Shard(NamedTuple):
    """A `context` below is the rank's own: its lengths count its rows."""

    rank: int
    ranks: int
    all_gather: Collective
    """From [...] to [ranks, ...]."""
    all_to_all: Collective
    """Rank r gets entry r of each rank's [ranks, ...]."""

    def gathered(self, mine: torch.Tensor) -> torch.Tensor:
        everyone = mine.new_empty((self.ranks, *mine.shape))
        self.all_gather(everyone, mine)
        return everyone

    def select(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        context: Context,
        selected: torch.Tensor,
    ) -> None:
        """`ops.select` of the whole context, in another order. All ranks get the same.

        Whatever is among the best of all is among the best of its own rank.
        """
        for part in _parts(len(q)):
            rows = selected.new_empty(selected[part].shape)
            best = torch.empty_like(rows, dtype=torch.float32)
            ops.select(
                q[part], weights[part], cache, context.of_tokens(part), rows, best
            )
            mine = torch.stack([rows, best.view(torch.int32)], dim=1)
            ops.merge_top_k(self.gathered(mine).transpose(0, 1), selected[part])

    def attend_to_own(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: torch.Tensor,
        context: Context,
        selected: torch.Tensor,
        scale: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Over this rank's part of the top-k: the result, and its log-sums."""
        rows, _ = ops.own_rows(selected, self.rank, self.ranks)
        log_sums = q_rope.new_empty(q_rope.shape[:2], dtype=torch.float32)
        out = ops.attend(
            q_latent, q_rope, cache, context, rows, scale, log_sums=log_sums
        )
        return out, log_sums

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: torch.Tensor,
        context: Context,
        selected: torch.Tensor,
        scale: float,
        out: torch.Tensor,
    ) -> None:
        """`ops.attend` over the whole context, for this rank's heads."""
        widths = q_latent.shape[2], q_rope.shape[2]
        for part in _parts(len(out)):
            q = self.gathered(torch.cat([q_latent[part], q_rope[part]], dim=2))
            latent, rope = q.transpose(0, 1).flatten(1, 2).split(widths, dim=2)
            own = cache, context.of_tokens(part), selected[part], scale
            out[part] = self._merged(*self.attend_to_own(latent, rope, *own))

    def _merged(self, results: torch.Tensor, log_sums: torch.Tensor) -> torch.Tensor:
        """Each head's results go to its rank, which weighs them by their sums."""
        pieces = results.view(torch.uint8), log_sums[..., None].view(torch.uint8)
        by_rank = (x.unflatten(1, (self.ranks, -1)).transpose(0, 1) for x in pieces)
        sent = torch.cat(list(by_rank), dim=3).contiguous()
        self.all_to_all(received := torch.empty_like(sent), sent)
        log_sums = received[..., -4:].view(torch.float32)
        shares = (log_sums * math.log(2)).softmax(0)
        return (received[..., :-4].view(results.dtype) * shares).sum(0)
