# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""CUDA streams and events.

While a `LaunchQueue` is active on a thread, its launches go into that queue, and events
add dependencies between them. Otherwise a launch runs at once, and streams are idle.
"""

import abc
import contextlib
import itertools
import threading
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tools.check.rehearsal.schedule import Kernel, Launch

Frontier = tuple[Launch, ...]
"""The launches that a stream's next launch depends on."""

_handle_counter = itertools.count()
_streams: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()


def find_call_site() -> str:
    """Returns the innermost of vLLM's lines, or else the outermost of all."""
    for frame, line in traceback.walk_stack(None):
        call_site = f"{frame.f_code.co_filename}:{line}"
        if frame.f_globals.get("__name__", "").startswith("vllm."):
            break
    return call_site


class LaunchQueue(abc.ABC):
    """Launches that have been issued and have not run, and the memory they use."""

    def __init__(self) -> None:
        self.launches: set[Launch] = set()
        self.frontiers: dict[Stream, Frontier] = {}

    def add(self, kernel: Kernel, stream: "Stream") -> None:
        dependencies = self.frontiers.get(stream, ())
        self.launches.add(new := Launch(kernel, stream, dependencies, find_call_site()))
        self.frontiers[stream] = (new,)

    def wait(self, stream: "Stream", frontier: Frontier | None) -> None:
        """`frontier` is an event's, or None if it was recorded outside this queue."""
        if frontier is not None:
            merged = dict.fromkeys(self.frontiers.get(stream, ()) + frontier)
            self.frontiers[stream] = tuple(merged)

    def get_frontier(self, stream: "Stream") -> Frontier | None:
        return self.frontiers.get(stream, ())

    @abc.abstractmethod
    def synchronize(self, targets: Iterable[Launch], operation: str) -> None:
        """The host waits for `targets`. `operation` names the cause, for errors."""

    @abc.abstractmethod
    def allocate(self, size: int, stream: "Stream") -> torch.types.Storage:
        """Once the result is freed, only `stream` may reuse its memory."""

    @abc.abstractmethod
    def initialize(self, tensor: torch.Tensor) -> None:
        """Gives the result of `torch.empty` values that no correct kernel reads."""

    @abc.abstractmethod
    def exclude_from_reuse(self, address: int) -> None:
        """The effect of `Tensor.record_stream` on the allocation at `address`."""

    @abc.abstractmethod
    def borrow(self, tensor: torch.Tensor) -> None:
        """A launch is about to take the address of `tensor`."""


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time: float | None = None
        self._queue: weakref.ref[LaunchQueue] | None = None
        self._frontier: Frontier | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._time, self._queue, self._frontier = time.perf_counter(), None, None
        if (queue := _thread.queue) is not None:
            self._queue = weakref.ref(queue)
            self._frontier = queue.get_frontier(stream or _thread.stream)

    def _get_frontier(self, queue: LaunchQueue) -> Frontier | None:
        return self._frontier if self._queue and self._queue() is queue else None

    def wait(self, stream: "Stream | None" = None) -> None:
        """As in CUDA, waiting for an event that was never recorded has no effect."""
        if (queue := _thread.queue) is not None and self._time is not None:
            queue.wait(stream or _thread.stream, self._get_frontier(queue))

    def query(self) -> bool:
        """Completes the event, since a polling loop would otherwise never end."""
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if (queue := _thread.queue) is not None:
            queue.synchronize(self._get_frontier(queue) or (), "waiting for an event")

    def elapsed_time(self, end: "Event") -> float:
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before elapsed_time.")
        return 1e3 * (end._time - self._time)


class Stream:
    device = torch.device("cpu")

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = self.native_handle = next(_handle_counter)
        self._contexts: list[contextlib.AbstractContextManager[None]] = []
        _streams[self.native_handle] = self

    def __enter__(self) -> "Stream":
        self._contexts.append(use_stream(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.pop().__exit__(*exception)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        self.record_event().synchronize()


DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    stream = DEFAULT_STREAM
    queue: LaunchQueue | None = None


_thread = _ThreadState()


def get_current_stream() -> Stream:
    return _thread.stream


def set_current_stream(stream: Stream) -> None:
    _thread.stream = stream


def get_stream(handle: int) -> Stream:
    return _streams[handle]


@contextlib.contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    """`torch.cuda.stream`. vLLM tracks the current stream by wrapping `set_stream`."""
    is_installed = torch.cuda.Stream is Stream  # type: ignore[comparison-overlap]
    set_stream: Any = torch.cuda.set_stream if is_installed else set_current_stream
    previous = _thread.stream
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def get_queue() -> LaunchQueue | None:
    return _thread.queue


@contextlib.contextmanager
def use_queue(queue: LaunchQueue | None) -> Iterator[None]:
    previous, _thread.queue = _thread.queue, queue
    try:
        yield
    finally:
        _thread.queue = previous


@contextlib.contextmanager
def run_immediately() -> Iterator[None]:
    """Launches and torch operations within it bypass the active queue."""
    with use_queue(None), _disable_current_modes():
        yield


def launch(kernel: Kernel, stream: Stream | None = None) -> None:
    """Issues a kernel whose arguments are fixed, by default on the current stream."""
    if _thread.queue is None:
        kernel()
    else:
        _thread.queue.add(kernel, stream or _thread.stream)


def synchronize_device() -> None:
    if (queue := _thread.queue) is not None:
        queue.synchronize(queue.launches, "waiting for the device")


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if _thread.queue is not None:
        _thread.queue.exclude_from_reuse(tensor.untyped_storage().data_ptr())
