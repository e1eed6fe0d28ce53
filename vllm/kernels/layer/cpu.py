# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bindings to the C++ norm, RoPE and routing. A GPU runs upstream's own.

csrc/cpu/api.h says what each computes, and gives the order of its arguments. A tensor
without a stated type is float32, float16 or bfloat16. Last axes are dense.
"""

import ctypes
from ctypes import c_double, c_int64

import torch

from vllm.kernels.common.native import array, call, pointer


class Routing(ctypes.Structure):
    """How a router picks a token's experts. csrc/cpu/api.h explains each field."""

    __slots__ = ()
    _fields_ = [
        ("top_k", c_int64),
        ("groups", c_int64),
        ("groups_used", c_int64),
        ("sigmoid", c_int64),
        ("renormalize", c_int64),
        ("scale", c_double),
    ]


def rms_norm(
    x: torch.Tensor,  # [num_tokens, width] or [num_tokens, num_heads, width]
    weight: torch.Tensor,  # [width]
    eps: float,
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    call(
        "rms_norm",
        array(x),
        None,  # no residual
        array(weight[None]),
        float(eps),
        array(out),
        None,  # and so no sum
        torch.get_num_threads(),
    )
    return out


def add_rms_norm(
    x: torch.Tensor,  # [num_tokens, width] or [num_tokens, num_heads, width]
    residual: torch.Tensor,  # as x
    weight: torch.Tensor,  # [width]
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of x + residual, and that sum."""
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    call(
        "rms_norm",
        array(x),
        array(residual),
        array(weight[None]),
        float(eps),
        array(out),
        array(total),
        torch.get_num_threads(),
    )
    return out, total


def rope(
    x: torch.Tensor,  # [num_tokens, num_heads, width]
    positions: torch.Tensor,  # int64 [num_tokens]
    cos_sin: torch.Tensor,  # [max_positions, rope_width]: the cosines, then the sines
    interleaved: bool,
) -> torch.Tensor:
    """A copy of x, with RoPE applied to each head's first `rope_width` columns."""
    out, positions = x.new_empty(x.shape), positions.contiguous()
    call(
        "rope",
        array(x),
        pointer(positions, torch.int64),
        array(cos_sin),
        interleaved,
        array(out),
        torch.get_num_threads(),
    )
    return out


def route(
    logits: torch.Tensor,  # [num_tokens, num_experts]
    bias: torch.Tensor | None,  # float32 [num_experts]
    how: Routing,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's float32 weights and int32 experts, both [num_tokens, top_k].

    The bias changes which experts are picked, but not their weights.
    """
    weights = logits.new_empty((len(logits), how.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    call(
        "route",
        array(logits),
        None if bias is None else pointer(bias, torch.float32),
        how,
        pointer(ids, torch.int32),
        pointer(weights, torch.float32),
    )
    return weights, ids
