# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Norms, RoPE and the activation, which a compiled model leaves to Inductor."""

import torch
import torch.nn.functional as F


def rms_norm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> None:
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(out.dtype)
    out.copy_(normed if weight is None else normed * weight)


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> None:
    rms_norm(x, residual.add_(x), weight, eps)


def silu_and_mul(out: torch.Tensor, x: torch.Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin: torch.Tensor,
    is_neox: bool,
    first: int = 0,
    inverse: bool = False,
) -> None:
    cos, sin = cos_sin[positions.flatten(), None].float().chunk(2, dim=-1)
    sin = -sin if inverse else sin
    for x in (query,) if key is None else (query, key):
        part = x.view(len(cos), -1, head_size).narrow(2, first, cos_sin.shape[1])
        a, b = part.chunk(2, dim=2) if is_neox else (part[..., ::2], part[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
