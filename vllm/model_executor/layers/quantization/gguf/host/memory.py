# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The host's memory for experts: in huge pages, on their team's node, and pinned."""

import math
import mmap
import os
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import regex as re
import torch

from vllm.kernels.gguf.cpu import prefer_huge_pages
from vllm.kernels.gguf.hand_over import Team
from vllm.logger import init_logger
from vllm.utils import gguf_progress, host_memory

logger = init_logger(__name__)

_TOUCHED_AT_ONCE = 64 << 20
_MOST_TOUCHING_THREADS = 16
_LEAST_SHARE_ON_ITS_NODE = 0.9
_NUMA_MAPS = Path("/proc/self/numa_maps")


def _touch(pages: np.ndarray) -> None:
    pages[:: mmap.PAGESIZE] = 0


def _release(address: int, pages: mmap.mmap) -> None:
    """Holds the pages until they are no longer pinned."""
    host_memory.unregister_host_range(address)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, team: Team) -> torch.Tensor:
    """Pinned memory from torch would be rounded up to a power of two.

    Linux puts a page on the node of the thread that first writes it. Unlike a memory
    policy, that needs no privilege in a container.
    """
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages at once
    whole = np.frombuffer(pages, np.uint8)
    tensor = torch.from_numpy(whole)
    prefer_huge_pages(tensor)
    pieces = np.split(whole, range(_TOUCHED_AT_ONCE, size, _TOUCHED_AT_ONCE))
    with team.pool(min(team.threads, _MOST_TOUCHING_THREADS)) as pool:
        list(pool.map(_touch, pieces))
    if error := host_memory.register_host_range(tensor.data_ptr(), size):
        logger.warning_once(
            "cudaHostRegister failed: %s. Expert weights stay in pageable memory, so "
            "their uploads are slower.",
            host_memory.host_error_text(error),
        )
    else:
        release = weakref.finalize(whole, _release, tensor.data_ptr(), pages)
        release.atexit = False  # type: ignore[misc]
    gguf_progress.note()
    return tensor.view(dtype).view(shape)


def drop_cached(paths: Iterable[str]) -> None:
    """Where cached files fill a node, Linux would rather take pages from another."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warn_if_misplaced(wanted: Mapping[int, int]) -> None:
    """`wanted` is the bytes that this process should have on each node."""
    found = Counter[int]()
    for line in _NUMA_MAPS.read_text().splitlines():
        if page := re.search(r" anon=.* kernelpagesize_kB=(\d+)", line):
            for node, count in re.findall(r" N(\d+)=(\d+)", line):
                found[int(node)] += int(count) * int(page[1]) << 10
    for node, nbytes in wanted.items():
        if found[node] < _LEAST_SHARE_ON_ITS_NODE * nbytes:
            logger.warning(
                "Only %.0f%% of NUMA node %d's experts lie in its own memory, so "
                "decode is slower. Free that node's memory and page cache, and start "
                "again.",
                100 * found[node] / nbytes,
                node,
            )
