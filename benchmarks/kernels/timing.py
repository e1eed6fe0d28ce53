# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Timing calls whose operands are in no cache, and the limits of the device."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm.kernels.common.operation import Call
from vllm.kernels.common.timing import capture_graph, get_l2_bytes, time_graph


def cold_bytes(device: torch.device) -> int:
    """After reading this much, none of it is left in a cache."""
    if device.type == "cuda":
        return 4 * get_l2_bytes(device)
    return 256 << 20


def _on_the_host(calls: Sequence[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def seconds_each(calls: Sequence[Call], device: torch.device) -> float:
    """The median of several rounds. On a GPU, a round is one CUDA graph."""
    calls[0]()  # compiles
    if device.type != "cuda":
        return statistics.median(_on_the_host(calls) for _ in range(3)) / len(calls)

    def run_calls() -> None:
        for call in calls:
            call()

    return time_graph(capture_graph(run_calls)) / len(calls)


class Limits(NamedTuple):
    bytes_per_second: float
    """Of a copy, counting what it reads and what it writes."""
    flops: float
    """Of a large bfloat16 matmul."""

    @classmethod
    def measure(cls, device: torch.device, nbytes: int) -> "Limits":
        source, target = torch.ones(2, nbytes, dtype=torch.uint8, device=device)
        copy = seconds_each([lambda: target.copy_(source)] * 4, device)
        side = min(8192 if device.type == "cuda" else 512, math.isqrt(nbytes))
        a = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        return cls(
            2 * nbytes / copy, 2 * side**3 / seconds_each([lambda: a @ a.T], device)
        )
