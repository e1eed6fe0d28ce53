# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the few dequantized matrices on the C++ kernels too.

On most processors, torch multiplies 16-bit floats many times slower than float32.
Each such layer keeps a copy of its weight in the kernels' layout.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm.kernels.gguf import cpu
from vllm.kernels.gguf.floats import batched_matmul as batched_matmul
from vllm.kernels.gguf.floats import forget_packed_copies, pack_floats
from vllm.kernels.gguf.panels import PackedWeight
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.utils.gguf_formats import FORMATS
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op


def _matmul(
    x: torch.Tensor, data: torch.Tensor, format: int, rows: int, dtype: torch.dtype
) -> torch.Tensor:
    out = _matmul_fake(x, data, format, rows, dtype)
    cpu.matmul(x, [PackedWeight(data, FORMATS[format], rows, x.shape[1])], out)
    return out


def _matmul_fake(
    x: torch.Tensor, data: torch.Tensor, format: int, rows: int, dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty((x.shape[0], rows), dtype=dtype)


direct_register_custom_op("cpu_dense_matmul", _matmul, fake_impl=_matmul_fake)
_direct_matmul = eager_bypass_custom_op("cpu_dense_matmul", _matmul)


def _linear(
    packed: PackedWeight,
    dtype: torch.dtype,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    data, format, rows, _ = packed
    out = _direct_matmul(x, data, format.id, rows, dtype)
    return out if bias is None else out + bias


def packed_linear(layer: Any) -> Callable[..., torch.Tensor]:
    """The kernel for a linear layer's present weight. The platform names this."""
    # Rounding a router's logits would flip some of its choices.
    dtype = torch.float32 if isinstance(layer, GateLinear) else layer.weight.dtype
    return functools.partial(_linear, pack_floats(layer.weight), dtype)


def use_packed_kernels(model: nn.Module, plan: object = None) -> None:
    """Packs the weights again, after they have changed. `plan` is not used."""
    forget_packed_copies()
    for layer in model.modules():
        if hasattr(layer, "cpu_linear") and not hasattr(layer, "is_mla_kv_b_proj"):
            dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
