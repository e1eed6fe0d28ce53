# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The top-k of a context that ranks divide, from each rank's own top-k."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet, imported_later
from vllm.kernels.common.model_shape import ModelShape
from vllm.kernels.common.operation import Case, Cost, Operation, Results, Use, declare
from vllm.kernels.sparse_mla import reference
from vllm.kernels.sparse_mla.calls import to_the_front


def merge_top_k(candidates: torch.Tensor, selected: torch.Tensor) -> None:
    """Fills `selected`, int32 [tokens, top_k], with the positions of the best.

    `candidates` is int32 [tokens, ranks, 2, top_k], with the last two axes dense: a
    rank's own rows, padded with -1, and the bits of their float32 scores. The earliest
    position wins a tie. The result is ordered by rank, and padded with -1.
    """
    if len(selected):
        MergeTopK.kernels.choose(selected.device)(candidates, selected)


def _in_torch(candidates: torch.Tensor, selected: torch.Tensor) -> None:
    (rows, bits), (_, ranks, _, top_k) = candidates.unbind(2), candidates.shape
    owners = torch.arange(ranks, dtype=rows.dtype, device=rows.device)[:, None]
    positions = (rows * ranks + owners).masked_fill(rows < 0, -1).flatten(1)
    # Integers that sort by the score, with -0 equal to 0, and then by earliness.
    bits = bits.flatten(1).long()
    keys = (torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) << 32) - positions
    keys.masked_fill_(positions < 0, torch.iinfo(keys.dtype).min)
    lowest = keys.topk(top_k, sorted=False).values.amin(1, keepdim=True)
    is_taken = (keys >= lowest) & (positions >= 0)
    selected.copy_(to_the_front(positions, is_taken)[:, :top_k])


@declare
@dataclass(frozen=True)
class MergeTopK(Operation):
    ranks: int
    top_k: int

    name = "merge_top_k"
    kernels = Kernels(
        cpp=_in_torch,
        triton=imported_later("vllm.kernels.sparse_mla.triton_ranks", "merge_top_k"),
    )
    per_token = ("candidates", "selected")

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(ranks=3, top_k=7), batches=(cls.kinds,))
        yield Case(cls(ranks=8, top_k=32), batches=(cls.kinds,))

    @classmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]:
        if model.context_ranks > 1:
            yield Use(
                "merged top-k", model.layers, cls(model.context_ranks, model.top_k)
            )

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        """Ranks without a row, contexts around the top-k, and full lists."""
        lengths = self.kinds, self.top_k + self.kinds // 2, 2 * self.ranks * self.top_k
        return dict.fromkeys(lengths, batches)

    def operands(self, batch: Batch) -> Operands:
        shape = batch.tokens, self.ranks, 2, self.top_k

        def candidates() -> torch.Tensor:
            """Every other token's scores are few, so that they tie."""
            most = -(-batch.length // self.ranks)
            steps = torch.randint(
                1, max(1, most // self.top_k) + 1, shape[:2] + shape[3:]
            )
            rows = steps.cumsum(2) - 1
            positions = rows * self.ranks + torch.arange(self.ranks)[:, None]
            rows[positions >= batch.lengths()[:, None, None]] = -1
            scores = torch.randn(rows.shape)
            scores[::2].round_()
            return torch.stack([rows.int(), scores.view(torch.int32)], dim=2)

        return Operands(
            candidates=batch.computed(shape, torch.int32, candidates),
            selected=batch.zeros(batch.tokens, self.top_k, dtype=torch.int32),
        )

    def run(self, given: Operands) -> Results:
        merge_top_k(given.candidates, given.selected)
        return given.selected

    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        return torch.stack([reference.best_of_ranks(one) for one in given.candidates])

    def cost(self, batch: Batch) -> Cost:
        return Cost(batch.tokens * (2 * self.ranks + 1) * self.top_k * 4)
