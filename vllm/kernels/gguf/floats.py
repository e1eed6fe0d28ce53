# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Float tensors as packed weights, for the few matrices that are dequantized."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from vllm.kernels.gguf import cpu
from vllm.kernels.gguf.panels import PackedWeight, pack
from vllm.utils.gguf_formats import BY_NAME, Format

_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_transposes: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def float_format(dtype: torch.dtype) -> Format:
    return BY_NAME[_NAMES[dtype]]


def float_dtype(format: Format) -> torch.dtype:
    return next(dtype for dtype, name in _NAMES.items() if name == format.name)


def pack_floats(weight: torch.Tensor) -> PackedWeight:
    """Packs a matrix, or a stack of them, in its own precision."""
    raw = weight.detach().contiguous().view(torch.uint8)
    return pack(raw, float_format(weight.dtype))


def batched_matmul(
    x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """`torch.bmm` on a CPU. The weight is packed once, so it must not change."""
    if weight not in _transposes:
        _transposes[weight] = pack_floats(weight.transpose(1, 2))
    cpu.matmul(x.transpose(0, 1), [_transposes[weight]], out.transpose(0, 1))
    return out


def forget_packed_copies() -> None:
    """For after the weights of `batched_matmul` have changed."""
    _transposes.clear()
