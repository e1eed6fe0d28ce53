# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times GPU work in CUDA graphs."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

ALL_REDUCE_US = 15
"""The duration of the spin kernel that simulates an all-reduce."""

_WARM_REPLAYS = 7
_MIN_COLD_REPLAYS, _MAX_COLD_REPLAYS = 5, 15
# A slow graph gets fewer replays, so that they take about this long.
_COLD_REPLAYS_SECONDS = 0.02
# About 150 µs, in which the host queues the replay. Its latency is then not timed.
_HOST_LEAD_CYCLES = 300_000
_CALIBRATION_CYCLES = 1_000_000
_SIMULATED_L2_BYTES = 1 << 20

_EventPair = tuple[torch.cuda.Event, torch.cuda.Event]


class Timing(NamedTuple):
    median_us: float
    noise_us: float
    """The interquartile range."""


def get_l2_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _SIMULATED_L2_BYTES
    return torch.cuda.get_device_properties(device).L2_cache_size


def capture_graph(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Captures `run`, and replays it once as a warm-up."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    graph.replay()
    return graph


def _queue_replay(graph: torch.cuda.CUDAGraph) -> _EventPair:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    return start, end


def _wait_for_seconds(events: _EventPair) -> float:
    start, end = events
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def time_graph(graph: torch.cuda.CUDAGraph) -> float:
    """The median seconds of a replay."""
    replays = (_queue_replay(graph) for _ in range(_WARM_REPLAYS))
    return statistics.median(map(_wait_for_seconds, replays))


def time_with_cold_l2(
    runs: Sequence[Callable[[], object]], device: torch.device
) -> list[Timing]:
    """Times each of `runs` as a graph, and flushes L2 before every replay.

    The graphs' replays are interleaved, so that a drifting clock rate affects all.
    """
    graphs = [capture_graph(run) for run in runs]
    flush_buffer = torch.zeros(2 * get_l2_bytes(device) // 4, device=device)

    def queue_cold_replay(graph: torch.cuda.CUDAGraph) -> _EventPair:
        if device.type == "cuda":
            torch.cuda._sleep(_HOST_LEAD_CYCLES)
        flush_buffer.sum()  # a read, which leaves no dirty lines to write back
        return _queue_replay(graph)

    seconds = max(_wait_for_seconds(queue_cold_replay(graphs[0])), 1e-6)
    num_rounds = int(_COLD_REPLAYS_SECONDS / seconds)
    num_rounds = min(max(num_rounds, _MIN_COLD_REPLAYS), _MAX_COLD_REPLAYS)
    rounds = [list(map(queue_cold_replay, graphs)) for _ in range(num_rounds)]
    timings = []
    for replays in zip(*rounds, strict=True):
        samples_us = [1e6 * _wait_for_seconds(events) for events in replays]
        lower, median, upper = statistics.quantiles(samples_us, method="inclusive")
        timings.append(Timing(median, upper - lower))
    return timings


@functools.cache
def make_simulated_all_reduce(device: torch.device) -> Callable[[], object]:
    """Returns a function that launches a kernel which spins for ALL_REDUCE_US."""
    if device.type != "cuda":
        return lambda: None
    spin = functools.partial(torch.cuda._sleep, _CALIBRATION_CYCLES)
    spin()
    cycles_per_us = _CALIBRATION_CYCLES / (time_graph(capture_graph(spin)) * 1e6)
    return functools.partial(torch.cuda._sleep, round(ALL_REDUCE_US * cycles_per_us))
