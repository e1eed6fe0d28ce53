# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps other programs out of a timing.

An engine's threads wait for each other, so one busy core slows it several times.
"""

import contextlib
import time
from collections.abc import Callable

import psutil

_MOST_CORES = 0.1  # that other programs may use, on average
_PAUSE = 1.0  # seconds


def seconds_of_others() -> float:
    """Processor time so far, less that of this process and its descendants."""
    machine, this = psutil.cpu_times(), psutil.Process()
    seconds = machine.user + machine.nice + machine.system
    for process in (this, *this.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds -= sum(process.cpu_times()[:4])  # with its ended children's
    return seconds


def _watched[Result](run: Callable[[], Result]) -> tuple[Result, bool]:
    """Its result, and whether it had the machine to itself."""
    start, before = time.monotonic(), seconds_of_others()
    result = run()
    allowed = _MOST_CORES * max(_PAUSE, time.monotonic() - start)
    return result, seconds_of_others() - before <= allowed


def undisturbed[Result](run: Callable[[], Result], patience: float) -> Result:
    """Calls `run` on an idle machine, and again if another program got in its way.

    Exits after `patience` seconds without such a run. With 0, it only calls `run`.
    """
    if not patience:
        return run()
    deadline = time.monotonic() + patience
    while True:
        if _watched(lambda: time.sleep(_PAUSE))[1]:
            result, was_alone = _watched(run)
            if was_alone:
                return result
        if time.monotonic() > deadline:
            raise SystemExit(
                f"Other programs kept the machine busy for {patience:g} s. "
                "Stop them, or raise --wait-for-idle."
            )
