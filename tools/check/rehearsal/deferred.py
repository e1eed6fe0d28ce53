# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Asynchronous execution outside graphs: a launch runs only when the host waits for it.

It covers the model's forward pass. Elsewhere vLLM writes staging buffers through NumPy,
and the simulator cannot tell those from device tensors, so launches run at once.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from tools.check.rehearsal import recorder, streams
from tools.check.rehearsal.schedule import Kernel, Launch, Priority, order_launches
from tools.check.rehearsal.streams import Stream

_CPU = torch.device("cpu")
# Pending launches keep freed memory alive. Beyond this, the queue runs them all.
_MAX_RETAINED_BYTES = 1 << 30

# Each side stream's priority in the last queue that used it.
_last_priorities = weakref.WeakKeyDictionary[Stream, Priority]()


def _poison_blocks(blocks: list[Any]) -> None:
    for block in blocks:
        block.fill_(0xFF)  # NaN in every float type


class _DeferredQueue(streams.LaunchQueue):
    """Models the worst case of torch's caching allocator.

    The next allocation on a stream may get any block that was allocated on that stream
    and has been freed. So the launch that follows it first overwrites all such blocks.
    """

    def __init__(self, main_stream: Stream) -> None:
        super().__init__()
        self._priorities: dict[Hashable, Priority] = {main_stream: Priority.MAIN}
        # The stream that may reuse each live allocation, by address.
        self._owners: dict[int, Stream | None] = {}
        self._freed = defaultdict[Stream, list[torch.UntypedStorage]](list)
        self._reused = defaultdict[Stream, list[torch.UntypedStorage]](list)
        self._retained: list[torch.UntypedStorage] = []
        self._retained_bytes = 0
        self._borrowed: dict[int, torch.UntypedStorage] = {}

    def add(self, kernel: Kernel, stream: Stream) -> None:
        if stream not in self._priorities:
            was_late = _last_priorities.get(stream) is Priority.LATE
            priority = Priority.EARLY if was_late else Priority.LATE
            self._priorities[stream] = _last_priorities[stream] = priority
        if blocks := self._reused.pop(stream, None):
            super().add(functools.partial(_poison_blocks, blocks), stream)
        super().add(kernel, stream)

    def synchronize(self, targets: Iterable[Launch], operation: str) -> None:
        order = order_launches(self.launches, targets, self._priorities)
        with streams.run_immediately(), torch.inference_mode():
            for launch in order:
                self.launches.remove(launch)
                launch.run()
                launch.release()
        if not self.launches:
            self._retained, self._retained_bytes = [], 0

    def allocate(self, size: int, stream: Stream) -> torch.types.Storage:
        if self._retained_bytes > _MAX_RETAINED_BYTES:
            self.synchronize(self.launches, "allocating")
        self._reused[stream] += self._freed.pop(stream, ())
        block = torch.UntypedStorage(max(size, 1))
        self._owners[address := block.data_ptr()] = stream
        storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
        weakref.finalize(storage, _free_block, weakref.ref(self), block).atexit = False  # type: ignore[misc]
        return storage

    def free(self, block: torch.UntypedStorage) -> None:
        self._retained.append(block)
        self._retained_bytes += block.nbytes()
        if (stream := self._owners.pop(block.data_ptr())) is not None:
            self._freed[stream].append(block)

    def initialize(self, tensor: torch.Tensor) -> None:
        """Every block is new, and the simulator's allocator has filled it with NaNs."""

    def exclude_from_reuse(self, address: int) -> None:
        if address in self._owners:
            self._owners[address] = None

    def borrow(self, tensor: torch.Tensor) -> None:
        """Memory from outside this queue stays alive for as long as the queue."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._owners:
            self._borrowed[id(storage)] = storage


def _free_block(
    reference: weakref.ref[_DeferredQueue], block: torch.UntypedStorage
) -> None:
    if (queue := reference()) is not None:
        queue.free(block)


@contextlib.contextmanager
def defer_launches() -> Iterator[None]:
    """Launches run when the host waits for them, or else at the end of the context.

    The current stream is the main one. Any other runs as late as its waits allow in the
    first context that uses it, as early as they allow in the next, and so on in turn.
    """
    if streams.get_queue() is not None:
        yield
        return
    queue = _DeferredQueue(streams.get_current_stream())
    try:
        with recorder.record_launches(queue):
            yield
    finally:
        queue.synchronize(queue.launches, "leaving the context")
