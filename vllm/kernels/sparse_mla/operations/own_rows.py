# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The part of a top-k that one rank holds, of a cache that ranks divide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet, imported_later
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import Case, Cost, Operation, Results, Use, declare
from vllm.kernels.sparse_mla.calls import to_the_front


def own_rows(
    selected: torch.Tensor,
    rank: int,
    ranks: int,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rank's rows among `selected`, padded with -1, and how many each token has.

    They keep their order. Both results are int32 and contiguous.
    """
    out = out or (selected.new_empty(selected.shape), selected.new_empty(len(selected)))
    if len(selected):
        OwnRows.kernels.choose(selected.device)(selected, rank, ranks, *out)
    return out


def _in_torch(
    selected: torch.Tensor,
    rank: int,
    ranks: int,
    rows: torch.Tensor,
    counts: torch.Tensor,
) -> None:
    is_own = (selected >= 0) & (selected % ranks == rank)
    rows.copy_(to_the_front(selected // ranks, is_own))
    counts.copy_(is_own.sum(1))


@declare
@dataclass(frozen=True)
class OwnRows(Operation):
    rank: int
    ranks: int
    top_k: int

    name = "own_rows"
    kernels = Kernels(
        cpp=_in_torch,
        triton=imported_later("vllm.kernels.sparse_mla.triton_ranks", "own_rows"),
    )
    per_token = ("selected",)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(rank=2, ranks=3, top_k=7), batches=(cls.kinds,))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        if model.context_ranks > 1:
            yield Use(
                "own rows", model.layers, cls(0, model.context_ranks, model.top_k)
            )

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        return dict.fromkeys((self.kinds, 1 << 20), batches)

    def operands(self, batch: Batch) -> Operands:
        shape = batch.tokens, self.top_k

        def positions() -> torch.Tensor:
            lengths = batch.lengths()[:, None]
            chosen = torch.randint(1 << 30, shape) % lengths
            return chosen.masked_fill(torch.arange(self.top_k) >= lengths, -1)

        return Operands(selected=batch.computed(shape, torch.int32, positions))

    def run(self, given: Operands) -> Results:
        return own_rows(given.selected, self.rank, self.ranks)

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        rows = torch.full_like(given.selected, -1)
        for token, positions in enumerate(given.selected):
            own = positions[(positions >= 0) & (positions % self.ranks == self.rank)]
            rows[token, : len(own)] = own // self.ranks
        return rows, (rows >= 0).sum(1).int()

    def cost(self, batch: Batch) -> Cost:
        return Cost(batch.tokens * 2 * self.top_k * 4)
