# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The collectives of vLLM's group for decode context parallelism, as a `Shard`.

In a step that is split for overlap, they run on the stream of the all-reduces.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from vllm.distributed import get_dcp_group
from vllm.kernels.sparse_mla.shard import Shard
from vllm.v1.worker import ubatching

_SCHEDULE = "all-reduce-overlap"


@contextlib.contextmanager
def on_the_links(hands_off: bool = False) -> Iterator[None]:
    """With `hands_off`, the other half of a split step computes in the meantime.

    Both halves must hand off equally often: see docs/overlap.md.
    """
    ubatching.dbo_switch_to_comm_sync(_SCHEDULE)
    yield
    if hands_off:
        ubatching.dbo_yield_and_switch_from_comm_to_compute(_SCHEDULE)
    elif ubatching.dbo_enabled(_SCHEDULE):
        ubatching.dbo_switch_to_compute_sync()


def _nccl() -> Any:
    """Upstream's communicator, if there is one. A graph can capture its calls."""
    nccl = getattr(get_dcp_group().device_communicator, "pynccl_comm", None)
    return None if nccl is None or nccl.disabled else nccl


def _all_gather(everyone: torch.Tensor, mine: torch.Tensor) -> None:
    everyone, mine = (x.view(-1).view(torch.uint8) for x in (everyone, mine))
    if nccl := _nccl():
        nccl.all_gather(everyone, mine)
    else:
        dist.all_gather_into_tensor(everyone, mine, get_dcp_group().device_group)


def all_gather(
    everyone: torch.Tensor, mine: torch.Tensor, hands_off: bool = False
) -> None:
    with on_the_links(hands_off):
        if mine.numel():
            _all_gather(everyone, mine)


def all_to_all(received: torch.Tensor, sent: torch.Tensor) -> None:
    with on_the_links():
        if nccl := _nccl():
            nccl.all_to_all_single(received, sent, [1] * len(sent), [1] * len(sent))
        else:
            dist.all_to_all_single(received, sent, group=get_dcp_group().device_group)


def own_shard() -> Shard:
    group = get_dcp_group()
    return Shard(group.rank_in_group, group.world_size, all_gather, all_to_all)
