# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps down the variants of a Triton kernel, so that none compiles in mid-service.

Triton compiles a kernel again for each pattern of addresses and integers that are
multiples of 16. The start-up check launches every tile on new tensors. So a launcher
passes each operand through `like_new`, or its kernel does not specialize on it.
"""

import math

import torch


def like_new(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if Triton would tell it from a new tensor of its shape."""
    dense = (math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    if x.data_ptr() % 16 == 0 and all(
        (mine == 1, mine % 16 == 0) == (new == 1, new % 16 == 0)
        for mine, new in zip(x.stride(), dense, strict=True)
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)
