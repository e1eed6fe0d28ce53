# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The floor of a memory-bound kernel: one launch, plus its bytes at the read rate."""

from typing import NamedTuple

import torch

from benchmarks.kernels.timing import seconds_each

_CHAIN_LENGTH = 500


class Floor(NamedTuple):
    launch_us: float
    """Per kernel, in a CUDA graph of dependent one-element kernels without PDL."""
    read_bytes_per_second: float
    """Of a sum over a buffer that is far larger than L2."""

    @classmethod
    def measure(cls, device: torch.device, buffer_bytes: int) -> "Floor":
        counter = torch.zeros(1, device=device)
        launch_seconds = seconds_each([lambda: counter.add_(1)] * _CHAIN_LENGTH, device)
        buffer = torch.rand(buffer_bytes // 4, device=device)
        read_seconds = seconds_each([buffer.sum] * 4, device)
        return cls(launch_seconds * 1e6, buffer.nbytes / read_seconds)

    def compute_us(self, num_bytes: float) -> float:
        return self.launch_us + num_bytes / self.read_bytes_per_second * 1e6
