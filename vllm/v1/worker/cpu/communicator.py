# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The collectives by which data-parallel ranks exchange tokens, over gloo.

Each rank has its own number of tokens, but gloo gathers only equal sizes.
"""

from collections.abc import Sequence

import torch

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class CpuOnlyCommunicator(CpuCommunicator):
    def _joined(
        self, mine: torch.Tensor, dim: int, sizes: Sequence[int] | None
    ) -> torch.Tensor:
        mine = mine.movedim(dim, 0)
        sizes = sizes or [len(mine)] * self.world_size
        padded = mine.new_zeros((max(sizes), *mine.shape[1:]))
        padded[: sizes[self.rank_in_group]] = mine
        shares = self.all_gather(padded, dim=0).view(self.world_size, *padded.shape)
        filled = [share[:size] for share, size in zip(shares, sizes, strict=True)]
        return torch.cat(filled).movedim(0, dim)

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        """Joins the ranks' tensors, whose lengths along `dim` are `sizes`."""
        if isinstance(input_, torch.Tensor):
            return self._joined(input_, dim, sizes)
        return [self._joined(tensor, dim, sizes) for tensor in input_]

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        """This rank's share of the sum over all ranks."""
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        shares = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return shares[self.rank_in_group].contiguous()
