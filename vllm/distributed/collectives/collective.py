# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One way to sum a [tokens, hidden] tensor over the ranks, as one rank sees it."""

import contextlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vllm.distributed.collectives.results import DECODE_TOKENS, TOKENS, Group
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator


class Rank(NamedTuple):
    group: Group
    peers: ProcessGroup
    """The same ranks over gloo, through which libraries exchange their handles."""
    device: torch.device
    folder: Path
    """For a tuner's files. It is the same on all ranks."""

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.group.dtype)

    def zeros(self, *tokens: int) -> torch.Tensor:
        shape = *tokens, self.group.hidden_size
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


class Collective(ABC):
    """All ranks make the same calls in the same order, and one at a time.

    None is ever closed. Closing waits for all ranks, of which one may have died, and
    the end of the process frees the buffers anyway.
    """

    sizes: ClassVar[range]
    """The token counts that its kernels support. See also `get_sizes`."""
    start_seconds: ClassVar[float] = 150
    """A longer start counts as a hang. This leaves time to compile."""
    size_seconds: ClassVar[float] = 20
    """The same for checking and timing one size."""
    tuning: Any = None

    @abstractmethod
    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        """Given the `tuning` of an earlier instance, it does not tune again."""

    @classmethod
    def fits(cls, group: Group) -> bool:
        return True

    @classmethod
    def get_sizes(cls, group: Group) -> range:
        """The token counts at which all ranks of `group` should get the same sums.

        Only these are checked, timed and served.
        """
        return cls.sizes

    @classmethod
    def loads_from_peers(cls, group: Group) -> bool:
        """Whether its kernels load from peer memory, which can require ForceP2P."""
        return False

    @abstractmethod
    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Returns a new tensor, and leaves `x` as it is."""

    def capture(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the capture of a graph."""
        return contextlib.nullcontext()


class Nccl(Collective):
    sizes = range(1, TOKENS[-1] + 1)
    start_seconds = 40

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        self._nccl = PyNcclCommunicator(rank.peers, rank.device)
        if self._nccl.disabled:
            raise RuntimeError("NCCL's library is missing, or turned off")

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self._nccl.all_reduce(x)


class VllmCustom(Collective):
    """What stock vLLM takes for two GPUs on PCIe, so the others have it to beat."""

    sizes = range(1, DECODE_TOKENS[-1] + 1)
    start_seconds = 40

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        from vllm.distributed.device_communicators import custom_all_reduce

        self._custom = custom_all_reduce.CustomAllreduce(
            rank.peers, rank.device, max_size=self.sizes.stop * rank.zeros(1).nbytes
        )
        if self._custom.disabled:
            raise RuntimeError("vLLM turned it off, as it does without peer access")

    @classmethod
    def fits(cls, group: Group) -> bool:
        return len(group.devices) == 2

    @classmethod
    def loads_from_peers(cls, group: Group) -> bool:
        return True

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        total = self._custom.custom_all_reduce(x)
        assert total is not None
        return total

    def capture(self) -> contextlib.AbstractContextManager[Any]:
        return self._custom.capture()
