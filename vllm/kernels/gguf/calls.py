# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the operations on packed weights share: their input, and their GPU kernels."""

from collections.abc import Sequence

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.common.cuda_library import get_max_decode_tokens
from vllm.kernels.common.dispatch import FastPath, Kernel, imported_later
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.panels import PackedWeight, label

# In Triton, up to this many take `matvec`, which dequantizes the weight again for each.
# That costs less than padding them to the 16 that `tiled_matmul` needs.
FEW_TOKENS = 4


def checked_input(x: torch.Tensor, weights: Sequence[PackedWeight]) -> torch.Tensor:
    for weight in weights:
        if weight.columns != x.shape[-1]:
            raise ValueError(
                f"The input has {x.shape[-1]} columns, and the weight {weight.columns}."
            )
    return x if x.stride(-1) == 1 else x.contiguous()


def _are_few(x: torch.Tensor, weights: Sequence[PackedWeight]) -> bool:
    if len(x) > get_max_decode_tokens(x.device) or not cuda.serves(x, weights):
        return False
    return cuda_library.beats_triton(x.device, label(x, weights))


def _are_many(x: torch.Tensor, weights: Sequence[PackedWeight]) -> bool:
    if len(x) <= get_max_decode_tokens(x.device) or not cuda_library.takes(x):
        return False
    if not all(map(cuda.is_readable, weights)):
        return False
    return cuda_library.beats_triton(x.device, label(x, weights))


def for_few_tokens(cuda_kernel: Kernel) -> FastPath:
    return FastPath(cuda_kernel, _are_few, KernelGroup.DECODE_GEMM)


def for_many_tokens(cuda_kernel: Kernel, repeats_exactly: bool = True) -> FastPath:
    return FastPath(cuda_kernel, _are_many, KernelGroup.PREFILL_GEMM, repeats_exactly)


def in_triton(launcher: str) -> Kernel:
    return imported_later("vllm.kernels.gguf.triton_launch", launcher)
