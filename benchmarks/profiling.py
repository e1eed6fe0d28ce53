# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Per-kernel times from torch's profiler, with overlapping time counted once.

Under programmatic dependent launch (PDL), a kernel starts early and waits for its
predecessor. Its duration includes that wait, so durations must not be summed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_MAX_KERNEL_ROWS = 16
_MAX_NAME_LENGTH = 70


class KernelEvent(NamedTuple):
    name: str
    start_us: float
    end_us: float


class KernelTime(NamedTuple):
    name: str
    exclusive_us: float
    """From its start or the previous kernel's end, whichever is later, to its end."""
    idle_us: float
    """The gap before it, in which no kernel ran."""


def attribute_time(events: Iterable[KernelEvent]) -> list[KernelTime]:
    """Partitions the interval that `events` cover, in order of end time."""
    ordered = sorted(events, key=lambda event: event.end_us)
    # A kernel of another stream can start before those that end earlier.
    busy_from = [event.start_us for event in ordered]
    for index in reversed(range(len(ordered) - 1)):
        busy_from[index] = min(busy_from[index], busy_from[index + 1])
    times: list[KernelTime] = []
    for index, event in enumerate(ordered):
        previous_end = ordered[index - 1].end_us if index else busy_from[0]
        start = max(busy_from[index], previous_end)
        times.append(KernelTime(event.name, event.end_us - start, start - previous_end))
    return times


def profile_kernels(run: Callable[[], object]) -> list[KernelTime]:
    """Profiles one call of `run`. The GPU simulator has no device events."""
    if not torch.cuda.is_available():
        run()
        return []
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    return attribute_time(
        KernelEvent(event.name, event.time_range.start, event.time_range.end)
        for event in profiler.events() or ()
        if event.device_type == DeviceType.CUDA
    )


def format_step_profile(times: Sequence[KernelTime], num_steps: int) -> str:
    """A Markdown table of the mean over `num_steps` steps, by kernel name."""
    if not times:
        return "The profiler recorded no GPU kernel."
    launches = Counter(time.name for time in times)
    totals_us: dict[str, float] = defaultdict(float)
    for time in times:
        totals_us[time.name] += time.exclusive_us
    names = sorted(totals_us, key=lambda name: -totals_us[name])
    groups = [(name[:_MAX_NAME_LENGTH], [name]) for name in names[:_MAX_KERNEL_ROWS]]
    groups += [("Other kernels", names[_MAX_KERNEL_ROWS:]), ("All kernels", names)]
    lines = ["| Kernel | Launches per step | ms per step |", "| --- | --- | --- |"]
    for label, group in groups:
        count = sum(launches[name] for name in group) / num_steps
        milliseconds = sum(totals_us[name] for name in group) / num_steps / 1e3
        lines.append(f"| {label} | {count:.0f} | {milliseconds:.2f} |")
    idle_ms = sum(time.idle_us for time in times) / num_steps / 1e3
    return "\n".join([*lines, f"| GPU idle, while profiled | | {idle_ms:.2f} |"])
