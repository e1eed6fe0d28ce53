# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the fastest tile settings for this GPU, one setting at a time."""

from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.kernels.cases import Case
from benchmarks.kernels.timing import seconds_each
from vllm.kernels.common import tuning
from vllm.kernels.common.autotune_search import find_failure
from vllm.kernels.common.self_check import LIMIT

# A smaller gain could be noise.
_GAIN = 0.97


def _seconds(case: Case, expected: torch.Tensor, device: torch.device) -> float | None:
    """None if the settings in force do not fit the GPU, or change the result."""
    try:
        # One setting may round its inputs to int8, and the other not.
        failure = find_failure(lambda: [case.calls[0]()], [expected], 2 * LIMIT)
    except OutOfResources:
        return None
    if failure:
        print(f"  dropped a setting of {case.name}: {failure}")
        return None
    return seconds_each(case.calls, device)


def tune(case: Case, device: torch.device) -> dict[str, Any]:
    """The best option for each setting that the case asks for."""
    best: dict[str, Any] = {}
    with tuning.trying({}):
        expected = case.calls[0]().to("cpu", torch.float32, copy=True)
        first = fastest = seconds_each(case.calls, device)
    while True:
        # One choice, such as Triton instead of CUDA, can raise further ones.
        with tuning.trying(best) as asked:
            case.calls[0]()
        if (name := next((name for name in asked if name not in best), None)) is None:
            break
        best[name], *others = asked[name]
        for option in others:
            with tuning.trying(best | {name: option}):
                seconds = _seconds(case, expected, device)
            if seconds is not None and seconds < _GAIN * fastest:
                best[name], fastest = option, seconds
    print(f"{case.name}: {first * 1e6:.1f} µs, tuned {fastest * 1e6:.1f}", flush=True)
    return best
