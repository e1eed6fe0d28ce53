# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A card's memory: the cache's pages, which fault while unmapped, and sleep."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import torch

# What the engine finds free. Only the cache counts against it.
_BYTES = 2 << 30
_PROT_NONE, _MAP_NORESERVE = 0, 0x4000
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _VirtualMemory:
    """The calls of upstream's `VmmDriver`. A handle is the size of its memory."""

    dlpack_device_type = 1  # the CPU

    def __init__(self) -> None:
        self.ranges: dict[int, mmap.mmap] = {}
        self.in_use = 0

    def ensure_context(self, device: int) -> None:
        pass

    def uint8_tensor(self, address: int, size: int, device: int) -> None:
        """None makes the caller wrap the address through DLPack."""

    def granularity(self, *_: int) -> int:
        return mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.ranges[address] = pages
        _mprotect(address, size, _PROT_NONE)
        return address

    def free_reserved(self, address: int, size: int) -> None:
        self.ranges.pop(address).close()

    def create(self, size: int, *_: int) -> int:
        self.in_use += size
        return size

    def release(self, handle: int) -> None:
        self.in_use -= handle

    def map(self, address: int, size: int, handle: int) -> None:
        pass

    def set_access(self, address: int, size: int, device: int) -> None:
        _mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        start = max(start for start in self.ranges if start <= address)
        self.ranges[start].madvise(mmap.MADV_DONTNEED, address - start, size)
        _mprotect(address, size, _PROT_NONE)


_DRIVER = _VirtualMemory()


def is_paged(address: int) -> bool:
    ranges = _DRIVER.ranges.items()
    return any(0 <= address - start < len(pages) for start, pages in ranges)


def free_and_total(device: Any = None) -> tuple[int, int]:
    return _BYTES - _DRIVER.in_use, _BYTES


def virtual_memory(module: ModuleType) -> None:
    vars(module).update(
        get_vmm_driver=lambda: _DRIVER, vmm_unavailable_reason=lambda *_: None
    )


def extensible_tensor(module: Any) -> None:
    class OnTheHost(module.ExtensibleTensor):
        device = torch.device("cpu")

        def __init__(self, size: int, device: Any = None, **options: Any) -> None:
            super().__init__(size, torch.device("cuda", 0), **options)

        def resize_segments_(
            self, sizes: Sequence[int], zero_new: bool = False
        ) -> None:
            super().resize_segments_(sizes)  # new pages are zeros, and take no room

    module.ExtensibleTensor = OnTheHost


def pinning(module: ModuleType) -> None:
    """All of the host's memory is as good as pinned."""
    vars(module).update(
        register_host_range=lambda *_: 0, unregister_host_range=lambda _: 0
    )


class _Sleeper:
    """The calls of upstream's `MemAllocator`. Sleep destroys what it may discard."""

    def use_memory_pool(self, tag: str | None = None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def sleep(self, kept_tags: Any = None, discardable: Collection[int] = ()) -> None:
        gc.unfreeze()  # or the search would skip the model
        for found in gc.get_objects():
            if issubclass(type(found), torch.nn.Parameter) and found.is_cpu:
                storage = found.untyped_storage()
                if storage.data_ptr() in discardable:
                    storage.fill_(0xFF)

    def wake_up(self, tags: list[str] | None = None) -> None:
        pass

    def get_current_usage(self) -> int:
        return 0


def sleep(module: Any) -> None:
    module.get_mem_allocator_instance = _Sleeper
