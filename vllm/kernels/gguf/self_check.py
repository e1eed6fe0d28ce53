# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The start-up check of an operation on packed weights, before they are read."""

import torch

from vllm.kernels.common.operation import Operation
from vllm.kernels.common.self_check import batch_sizes, check
from vllm.kernels.gguf import grids
from vllm.kernels.gguf.operations.lookup import Lookup
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import Shape

# Token counts for a check that is not told the largest batch.
TOKENS = (1, 3, 16, 64, 160)


def check_packed(
    operation: Operation,
    dtype: torch.dtype,
    device: torch.device,
    most_tokens: int | None = None,
) -> None:
    check(operation, dtype, device, batch_sizes(most_tokens) if most_tokens else TOKENS)
    # The memory of a model being built is discarded when vLLM sleeps deeply.
    grids.grid_of.cache_clear()


def check_matmul(
    shapes: tuple[Shape, ...], dtype: torch.dtype, device: torch.device
) -> None:
    check_packed(Matmul(shapes), dtype, device)


def check_lookup(shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    check_packed(Lookup(shape), dtype, device)


def check_moe(
    shapes: tuple[Shape, ...],
    experts: int,
    top_k: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    gate, up, down = shapes
    check_packed(Moe(gate, up, down, experts, routes=top_k), dtype, device)
