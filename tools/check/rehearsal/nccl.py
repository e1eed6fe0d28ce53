# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""NCCL's library, over gloo. vLLM's own communicators stay above it."""

import ctypes
import functools
import os
import tempfile
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import FileStore, ProcessGroupGloo

from tools.check.rehearsal import streams

# By NCCL's numbers.
_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.uint8),
)
_REDUCTIONS = (torch.sum, torch.prod, torch.amax, torch.amin, torch.mean)


def _buffer(address: Any, count: int, dtype: int) -> torch.Tensor:
    """As bytes, which is all that gloo has to move."""
    size = count * _DTYPES[dtype].itemsize
    storage = torch._C._construct_storage_from_data_pointer(
        address.value or 0, torch.device("cpu"), size
    )
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _gathered(mine: torch.Tensor, group: Any) -> torch.Tensor:
    everyone = mine.new_empty((group.size(), len(mine)))
    group.allgather([list(everyone)], [mine]).wait()
    return everyone


def _reduced(sent: Any, count: int, dtype: int, op: int, group: Any) -> torch.Tensor:
    parts = _gathered(_buffer(sent, count, dtype), group).view(_DTYPES[dtype])
    return _REDUCTIONS[op](parts, 0).to(parts.dtype).view(torch.uint8)  # type: ignore[operator]


class _Transfer(NamedTuple):
    sends: bool
    address: Any
    values: int
    dtype: int
    peer: int
    group: Any
    stream: ctypes.c_void_p


def _transfer(together: list[_Transfer]) -> None:
    """None waits for another. A rank may send to itself, which gloo does not allow."""
    pending, own = [], {}
    for sends, address, values, dtype, peer, group, _ in together:
        buffer = _buffer(address, values, dtype)
        if peer == group.rank():
            own[sends] = buffer
        else:
            pending.append((group.send if sends else group.recv)([buffer], peer, 0))
    if own:
        own[False].copy_(own[True])
    for work in pending:
        work.wait()


def _get_stream(handle: ctypes.c_void_p) -> streams.Stream:
    return streams.get_stream(handle.value or 0)


def _launch_transfers(transfers: list[_Transfer]) -> None:
    """vLLM issues all transfers of a group on one stream."""
    kernel = functools.partial(_transfer, transfers)
    streams.launch(kernel, _get_stream(transfers[0].stream))


def _kernel(collective: Callable[..., None]) -> Callable[..., None]:
    """Makes it a launch on a stream, which is NCCL's last argument."""

    def launch(*arguments: Any) -> None:
        kernel = functools.partial(collective, *arguments[:-1])
        streams.launch(kernel, _get_stream(arguments[-1]))

    return staticmethod(launch)  # type: ignore[return-value]


class _Library:
    """The methods of upstream's `NCCLLibrary`. A communicator is a gloo group."""

    unique_id: Any
    _grouped: list[_Transfer] | None = None

    def __init__(self, path: str | None = None) -> None:
        pass

    def ncclGetRawVersion(self) -> int:
        return 22_800

    def ncclGetVersion(self) -> str:
        return "gloo"

    def ncclGetUniqueId(self) -> Any:
        return self.unique_id.from_buffer_copy(
            uuid.uuid4().bytes.ljust(ctypes.sizeof(self.unique_id), b"\0")
        )

    def ncclCommInitRank(self, size: int, unique_id: Any, rank: int) -> Any:
        name = f"rehearsal-{bytes(unique_id)[:16].hex()}"
        store = FileStore(os.path.join(tempfile.gettempdir(), name), size)
        return ProcessGroupGloo(store, rank, size)

    def _nothing(self, *_: Any) -> None:
        pass

    ncclCommAbort = ncclCommDestroy = _nothing
    ncclCommSuspend = ncclCommResume = _nothing

    @_kernel
    def ncclAllReduce(
        sent: Any, target: Any, count: int, dtype: int, op: int, group: Any
    ) -> None:
        _buffer(target, count, dtype).copy_(_reduced(sent, count, dtype, op, group))

    @_kernel
    def ncclReduce(
        sent: Any, target: Any, count: int, dtype: int, op: int, root: int, group: Any
    ) -> None:
        total = _reduced(sent, count, dtype, op, group)
        if group.rank() == root:
            _buffer(target, count, dtype).copy_(total)

    @_kernel
    def ncclReduceScatter(
        sent: Any, target: Any, count: int, dtype: int, op: int, group: Any
    ) -> None:
        total = _reduced(sent, count * group.size(), dtype, op, group)
        _buffer(target, count, dtype).copy_(total.chunk(group.size())[group.rank()])

    @_kernel
    def ncclAllGather(
        sent: Any, target: Any, count: int, dtype: int, group: Any
    ) -> None:
        everyone = _gathered(_buffer(sent, count, dtype), group).flatten()
        _buffer(target, count * group.size(), dtype).copy_(everyone)

    @_kernel
    def ncclBroadcast(
        sent: Any, target: Any, count: int, dtype: int, root: int, group: Any
    ) -> None:
        received = _buffer(target, count, dtype)
        if group.rank() == root:
            received.copy_(_buffer(sent, count, dtype))
        group.broadcast(received, root).wait()

    def ncclGroupStart(self) -> None:
        self._grouped = []

    def ncclGroupEnd(self) -> None:
        if transfers := self._grouped:
            _launch_transfers(transfers)
        self._grouped = None

    def _add(self, transfer: _Transfer) -> None:
        if self._grouped is None:
            _launch_transfers([transfer])
        else:
            self._grouped.append(transfer)

    def ncclSend(self, *arguments: Any) -> None:
        self._add(_Transfer(True, *arguments))

    def ncclRecv(self, *arguments: Any) -> None:
        self._add(_Transfer(False, *arguments))


def install(module: Any) -> None:
    _Library.unique_id = module.ncclUniqueId
    module.NCCLLibrary = _Library


def only(custom_all_reduce: Any) -> None:
    """vLLM's own all-reduce needs memory that cards share. PCIe allows it for two."""
    custom_all_reduce.custom_ar = False
