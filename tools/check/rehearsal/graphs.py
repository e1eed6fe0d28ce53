# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""CUDA graphs on the host.

Capture runs nothing. It notes each launch with its addresses and scalars, and a replay
repeats those, without the Python that made them. Streams that wait for a captured event
become branches of the graph. Replays alternate between running those late and early.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from tools.check.rehearsal import memory, recorder, streams
from tools.check.rehearsal.pool import Pool
from tools.check.rehearsal.schedule import (
    Kernel,
    Launch,
    Priority,
    find_required,
    order_launches,
)
from tools.check.rehearsal.streams import Frontier, Stream
from tools.check.stand_ins.addresses import weak_ref_tensor


class CaptureError(RuntimeError):
    """What CUDA would reject, or what would read stray memory."""


_pools: "weakref.WeakValueDictionary[Any, Pool]" = weakref.WeakValueDictionary()
_pool_numbers = itertools.count(1)
_DEFAULT_CAPTURE_STREAM = Stream()


class _Capture(streams.LaunchQueue):
    """A stream is capturing if it has an entry in `frontiers`."""

    def __init__(self, origin: Stream, pool: Pool) -> None:
        super().__init__()
        self.origin, self.pool = origin, pool
        self.frontiers[origin] = ()
        self.borrowed: dict[int, tuple[weakref.ref[torch.UntypedStorage], str]] = {}

    def add(self, kernel: Kernel, stream: Stream) -> None:
        if stream not in self.frontiers:
            raise CaptureError(
                f"Stream {stream.native_handle} has not waited for a captured event, "
                "so CUDA would leave its launch out of the graph."
            )
        super().add(kernel, stream)

    def wait(self, stream: Stream, frontier: Frontier | None) -> None:
        if frontier is None and stream in self.frontiers:
            raise CaptureError(
                "CUDA does not allow a capturing stream to wait for an event that was "
                "recorded outside the capture."
            )
        super().wait(stream, frontier)

    def get_frontier(self, stream: Stream) -> Frontier | None:
        return self.frontiers.get(stream)

    def synchronize(self, targets: Iterable[Launch], operation: str) -> None:
        raise CaptureError(
            f"CUDA does not allow {operation} while a graph is captured."
        )

    def allocate(self, size: int, stream: Stream) -> torch.types.Storage:
        return self.pool.allocate(size, stream)

    def initialize(self, tensor: torch.Tensor) -> None:
        """At each replay: bytes that make NaNs, or integers far out of any range."""
        poison = 0xFF if tensor.is_floating_point() else 0x7F
        storage: Any = weak_ref_tensor(tensor).untyped_storage()
        streams.launch(functools.partial(storage.fill_, poison))

    def exclude_from_reuse(self, address: int) -> None:
        self.pool.exclude_from_reuse(address)

    def borrow(self, tensor: torch.Tensor) -> None:
        """A graph keeps an address, but does not keep its memory alive."""
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        # The cache's pages outlive their tensors, and fault once they are unmapped.
        is_safe = address in self.pool or memory.is_paged(address)
        if tensor.numel() and not (is_safe or address in self.borrowed):
            call_site = streams.find_call_site()
            use = f"{tensor.dtype} {list(tensor.shape)}, used at {call_site}"
            self.borrowed[address] = weakref.ref(storage), use

    def check_joined(self) -> None:
        joined = find_required(self.frontiers[self.origin], self.launches)
        if unjoined := self.launches - joined:
            raise CaptureError(
                "The capture ended before its stream waited for the launch at "
                f"{min(each.call_site for each in unjoined)}."
            )

    def get_order(self, side_priority: Priority) -> list[Launch]:
        priorities: dict[Hashable, Priority]
        priorities = dict.fromkeys(self.frontiers, side_priority)
        priorities[self.origin] = Priority.MAIN
        return order_launches(self.launches, self.launches, priorities)


def _run_launches(order: list[Launch], buffers: object) -> None:
    """`buffers` stay alive until the launches have run."""
    with torch.inference_mode():
        for each in order:
            each.run()


class Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.reset()

    def reset(self) -> None:
        self.instantiate(_Capture(_DEFAULT_CAPTURE_STREAM, Pool()))

    def instantiate(self, captured: _Capture) -> None:
        self._captured = captured
        priorities = Priority.LATE, Priority.EARLY
        self._orders = itertools.cycle([captured.get_order(p) for p in priorities])

    def replay(self) -> None:
        buffers: list[object] = [self._captured.pool]
        for address, (reference, use) in self._captured.borrowed.items():
            if (storage := reference()) is None or storage.data_ptr() != address:
                raise CaptureError(f"A graph's buffer was freed after capture: {use}.")
            buffers.append(storage)
        streams.launch(functools.partial(_run_launches, next(self._orders), buffers))


def is_capturing() -> bool:
    """Whether the current stream is."""
    queue = streams.get_queue()
    stream = streams.get_current_stream()
    return isinstance(queue, _Capture) and stream in queue.frontiers


def new_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


@contextlib.contextmanager
def capture(
    graph: Graph, pool: Any = None, stream: Stream | None = None, *_: Any, **__: Any
) -> Iterator[None]:
    streams.synchronize_device()  # as torch does; an error within another capture
    graph_memory = Pool() if pool is None else _pools.setdefault(pool, Pool())
    captured = _Capture(stream or _DEFAULT_CAPTURE_STREAM, graph_memory)
    with streams.use_stream(captured.origin), recorder.record_launches(captured):
        yield
    captured.check_joined()
    graph.instantiate(captured)
