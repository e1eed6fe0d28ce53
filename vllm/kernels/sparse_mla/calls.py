# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the operations of sparse attention share: their inputs and GPU kernels."""

import torch

from vllm.kernels.common.dispatch import Kernel, imported_later
from vllm.kernels.sparse_mla.fp8_row import Fp8Row


def dense(x: torch.Tensor) -> torch.Tensor:
    """With no gaps along its last axis."""
    return x if x.stride(-1) == 1 else x.contiguous()


def checked_cache(cache: torch.Tensor, *widths: int) -> torch.Tensor:
    """The cache, as bytes if it is fp8."""
    is_fp8 = cache.element_size() == 1
    if is_fp8 and len(widths) == 2 and Fp8Row(*widths).nbytes <= cache.shape[2]:
        return cache.view(torch.uint8)
    if is_fp8 or sum(widths) != cache.shape[2]:
        raise ValueError(
            f"Parts of {widths} values do not fill a cache row of {cache.shape[2]}."
        )
    return cache


def to_the_front(values: torch.Tensor, is_kept: torch.Tensor) -> torch.Tensor:
    """Each row's kept values in their order, and then -1."""
    order = is_kept.to(torch.int8).argsort(dim=1, descending=True, stable=True)
    return values.masked_fill(~is_kept, -1).gather(1, order)


def in_triton(launcher: str) -> Kernel:
    return imported_later("vllm.kernels.sparse_mla.triton_launch", launcher)
