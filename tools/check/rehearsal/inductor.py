# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Has Inductor write Triton, as it does for a GPU, although the tensors are a CPU's."""

from typing import Any

import torch


def configure(config: Any) -> None:
    config.cpu_backend = "triton"
    config.cpp.enable_concat_linear = False
    # Inductor's own allocator would pass by a graph's recorder.
    torch._C._dynamo.guards._empty_strided_cpu = (  # type: ignore[attr-defined]
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype)
    )


def skip_tuning(heuristics: Any) -> None:
    """The host's times say nothing about a GPU's, so each kernel gets one setting."""
    unique = heuristics.unique_configs
    heuristics.unique_configs = lambda configs: unique(configs)[:1]


def guard_nothing(overrides: Any) -> None:
    """torch 2.11 would write `with pass:` around a kernel."""
    guard = "torch._ops.contextlib.nullcontext()"
    overrides.CpuDeviceOpOverrides.device_guard = lambda self, index: guard
