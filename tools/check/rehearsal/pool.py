# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The memory of graphs. As on a GPU, graphs that share a pool reuse each other's."""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Hashable

import torch

_CPU = torch.device("cpu")


class Pool:
    def __init__(self) -> None:
        self._blocks: dict[int, torch.UntypedStorage] = {}
        # For each stream, the (capacity, address) of its free blocks, sorted.
        self._free = defaultdict[Hashable, list[tuple[int, int]]](list)
        self._excluded: set[int] = set()

    def allocate(self, size: int, stream: Hashable) -> torch.types.Storage:
        """Once it is freed, a later allocation on `stream` may get the same memory."""
        free = self._free[stream]
        if (best := bisect.bisect(free, (size, 0))) < len(free):
            capacity, address = free.pop(best)
        else:
            block = torch.UntypedStorage(capacity := max(size, 1))
            self._blocks[address := block.data_ptr()] = block
        storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
        weakref.finalize(storage, self._release, stream, capacity, address)
        return storage

    def exclude_from_reuse(self, address: int) -> None:
        self._excluded.add(address)

    def _release(self, stream: Hashable, capacity: int, address: int) -> None:
        if address not in self._excluded:
            bisect.insort(self._free[stream], (capacity, address))

    def __contains__(self, address: int) -> bool:
        return address in self._blocks
