# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How each half of a layer starts: it adds to the residual stream, and norms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.gguf.cuda_gemm import add_norm
from vllm.kernels.gguf.cuda_plan import Plan, Weight, address, array
from vllm.kernels.gguf.cuda_structs import CHUNK
from vllm.kernels.gguf.panels import PackedWeight


class RmsNorm(NamedTuple):
    gain: torch.Tensor
    """[width], in the model's dtype."""
    eps: float


class Stream(NamedTuple):
    """Both tensors are [tokens, hidden], in float16 or bfloat16."""

    update: torch.Tensor
    residual: torch.Tensor | None
    """The stream without the update. None where the stream starts."""


def enter(
    plan: Plan,
    stream: Stream,
    norm: RmsNorm,
    readers: Sequence[Weight],
    *,
    scale: float = 1.0,
    ahead: Sequence[Weight] = (),
) -> tuple[Any, torch.Tensor]:
    """The readers' input, and the stream with its update, times `scale`."""
    total = plan.empty(*stream.update.shape)
    normed = add_norm(
        plan,
        stream.update,
        readers,
        residual=stream.residual,
        residual_output=array(total),
        residual_scale=scale,
        weight=address(norm.gain, plan.dtype),
        eps=norm.eps,
        prefetch=plan.ahead(ahead),
    )
    return normed, total


def is_readable(weight: Weight, dtype: torch.dtype) -> bool:
    if isinstance(weight, PackedWeight):
        has_kernel = weight.format.name != "F32" and weight.columns % CHUNK == 0
        return has_kernel and weight.data.numel() > 0
    is_whole = weight.shape[1] % CHUNK == 0 and weight.is_contiguous()
    return weight.dtype == dtype and is_whole
