# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The operations on packed weights, on whichever kernel set is in use."""

import torch

from vllm.kernels.common import cuda_library, kernel_set
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.operations.lookup import lookup
from vllm.kernels.gguf.operations.matmul import matmul
from vllm.kernels.gguf.operations.matmul_by_head import matmul_by_head
from vllm.kernels.gguf.operations.moe import moe

__all__ = ["CUDA_TOKENS", "describe", "lookup", "matmul", "matmul_by_head", "moe"]

# A released name. New code calls `get_max_decode_tokens`.
CUDA_TOKENS = cuda_library.DEFAULT_DECODE_TOKENS


def describe(device: torch.device) -> str:
    """Names the kernel set for the log. Raises if it cannot run on the device."""
    name = kernel_set.describe(device)
    if cuda.serves(torch.empty(0, dtype=torch.float16, device=device), ()):
        return f"CUDA, with {name} behind it"
    return name
