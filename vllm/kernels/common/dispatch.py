# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An operation's kernel in each kernel set, and the choice among them."""

import enum
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.kernel_set import choice, uses_triton

Kernel = Callable[..., Any]

_module = functools.cache(importlib.import_module)


class KernelSet(enum.Enum):
    CUDA = "CUDA"
    CUDA_PREFILL = "CUDA for prefill"
    TRITON = "Triton"
    CPP = "C++"


def imported_later(module: str, name: str) -> Kernel:
    """A function of a module that imports Triton, for which a CPU should not wait."""
    return lambda *arguments, **named: getattr(_module(module), name)(
        *arguments, **named
    )


class FastPath(NamedTuple):
    """A CUDA kernel, which takes some calls from the Triton one."""

    kernel: Kernel
    serves: Callable[..., bool]
    """Whether it takes a call, given the operands that were passed to `choose`."""
    group: KernelGroup
    is_deterministic: bool = True
    """Whether its sums have a fixed order."""

    def is_enabled(self) -> bool:
        is_allowed = self.is_deterministic or choice() != "repeatable"
        return is_allowed and self.group not in STATUS.disabled


@dataclass
class Kernels:
    """Functions that take the same arguments and do the same work."""

    cpp: Kernel
    triton: Kernel | None
    """None where a GPU runs upstream's kernel, and never calls this operation."""
    cuda: FastPath | None = None
    cuda_prefill: FastPath | None = None
    last_choice: KernelSet | None = None
    """For the checks, since kernel sets round differently."""

    def choose(self, device: torch.device, *operands: Any) -> Kernel:
        if self.triton is None and not self.run_on(device):
            raise ValueError(f"This operation has no kernel for {device}.")
        if self.triton is None or not uses_triton(device):
            self.last_choice = KernelSet.CPP
            return self.cpp
        for kernel_set, fast in self.fast_paths().items():
            if fast.is_enabled() and fast.serves(*operands):
                self.last_choice = kernel_set
                return fast.kernel
        self.last_choice = KernelSet.TRITON
        return self.triton

    def fast_paths(self) -> dict[KernelSet, FastPath]:
        paths = {KernelSet.CUDA: self.cuda, KernelSet.CUDA_PREFILL: self.cuda_prefill}
        return {kernel_set: path for kernel_set, path in paths.items() if path}

    def run_on(self, device: torch.device) -> bool:
        return self.triton is not None or device.type == "cpu"
