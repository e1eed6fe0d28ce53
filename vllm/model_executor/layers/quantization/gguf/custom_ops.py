# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The kernels as custom ops, which torch.compile calls without tracing them."""

import torch

from vllm.kernels.gguf import ops
from vllm.kernels.gguf.panels import PackedWeight
from vllm.utils.gguf_formats import FORMATS
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op


def _with_factors(
    weights: list[PackedWeight], factors: torch.Tensor | None
) -> list[PackedWeight]:
    """`factors` is float32 [weights, the matrices of each]."""
    if factors is None:
        return weights
    return [w.with_factors(row) for w, row in zip(weights, factors, strict=True)]


def _matmul(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    formats: list[int],
    rows: list[int],
    factors: torch.Tensor | None = None,
) -> torch.Tensor:
    packed = [
        PackedWeight(data, FORMATS[format], count, x.shape[1])
        for data, format, count in zip(weights, formats, rows, strict=True)
    ]
    return ops.matmul(x, _with_factors(packed, factors))


def _matmul_fake(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    formats: list[int],
    rows: list[int],
    factors: torch.Tensor | None = None,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], sum(rows)))


def _lookup(
    ids: torch.Tensor,
    weight: torch.Tensor,
    format: int,
    shape: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return ops.lookup(ids, PackedWeight(weight, FORMATS[format], *shape), dtype)


def _lookup_fake(
    ids: torch.Tensor,
    weight: torch.Tensor,
    format: int,
    shape: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return ids.new_empty((ids.shape[0], shape[1]), dtype=dtype)


def _moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    scales: torch.Tensor,
    weights: list[torch.Tensor],
    formats: list[int],
    width: int,
    factors: torch.Tensor | None = None,
) -> torch.Tensor:
    inward, outward = (width, x.shape[1]), (x.shape[1], width)
    packed = [
        PackedWeight(data, FORMATS[format], *shape)
        for data, format, shape in zip(
            weights, formats, (inward, inward, outward), strict=True
        )
    ]
    gate, up, down = _with_factors(packed, factors)
    return ops.moe(x, gate, up, down, ids, scales)


def _moe_fake(x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)


direct_register_custom_op("gguf_moe", _moe, fake_impl=_moe_fake)
direct_register_custom_op("gguf_matmul", _matmul, fake_impl=_matmul_fake)
direct_register_custom_op("gguf_lookup", _lookup, fake_impl=_lookup_fake)

matmul = torch.ops.vllm.gguf_matmul.default
lookup = torch.ops.vllm.gguf_lookup.default
moe = torch.ops.vllm.gguf_moe.default
# A step has hundreds of these, and outside torch.compile they need no dispatcher.
direct_matmul = eager_bypass_custom_op("gguf_matmul", _matmul)
