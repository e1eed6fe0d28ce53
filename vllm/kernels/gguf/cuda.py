# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bindings to the CUDA kernels for a few tokens.

`x` is float16 or bfloat16, and `out` may also be float32. Their last axes are dense.
`vllm/kernels/fused` makes whole halves of a layer from the same kernels.
"""

from collections.abc import Sequence

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.cuda_library import LIBRARY, LaunchError, library, stream_of
from vllm.kernels.gguf import cuda_moe
from vllm.kernels.gguf.cuda_gemm import GemmPart, add_gemm, add_norm
from vllm.kernels.gguf.cuda_plan import Plan
from vllm.kernels.gguf.cuda_structs import MAX_EXPERTS
from vllm.kernels.gguf.panels import PackedWeight, label
from vllm.utils.gguf_formats import FLOAT_BLOCK

__all__ = ["LIBRARY", "LaunchError", "library", "matmul", "moe", "serves", "stream_of"]


def is_readable(weight: PackedWeight) -> bool:
    """F8_E4M3 has a path that rounds nothing. Wider floats are left to Triton."""
    if weight.format.name == "F8_E4M3":
        return weight.columns % FLOAT_BLOCK == 0
    return not weight.format.is_float


def serves(x: torch.Tensor, weights: Sequence[PackedWeight]) -> bool:
    """Whether these kernels can multiply `x` by the weights."""
    if KernelGroup.DECODE_GEMM in STATUS.disabled:
        return False
    if any(w.data.ndim == 3 and len(w.data) > MAX_EXPERTS for w in weights):
        return False
    return cuda_library.takes(x) and all(map(is_readable, weights))


def _plan_for(x: torch.Tensor, weights: Sequence[PackedWeight]) -> Plan:
    if x.element_size() != 2 or not all(map(is_readable, weights)):
        raise LaunchError(f"no kernel takes {label(x, weights)} (invalid argument)")
    return Plan(x)


def matmul(
    x: torch.Tensor,  # [num_tokens, columns]
    weights: Sequence[PackedWeight],  # each [its own rows, columns]
    out: torch.Tensor,  # [num_tokens, the rows of all weights]
) -> None:
    plan = _plan_for(x, weights)
    outputs = out.split([weight.rows for weight in weights], dim=1)
    pairs = zip(weights, outputs, strict=True)
    parts = [GemmPart(weight, output) for weight, output in pairs if weight.rows]
    add_gemm(plan, add_norm(plan, x, weights), parts)
    plan.run()


def moe(
    x: torch.Tensor,  # [num_tokens, hidden_size]
    gate: PackedWeight,  # [num_experts, intermediate_size, hidden_size]
    up: PackedWeight,  # as gate
    down: PackedWeight,  # [num_experts, hidden_size, intermediate_size]
    ids: torch.Tensor,  # int32 [num_tokens, top_k]: experts, or -1 for none
    scales: torch.Tensor,  # float32 [num_tokens, top_k]
    out: torch.Tensor,  # [num_tokens, hidden_size]
) -> None:
    experts, top_k = cuda_moe.Mlp(gate, up, down), ids.shape[1]
    plan = _plan_for(x, experts)
    quantized = add_norm(plan, x, (gate, up))
    routes = cuda_moe.Routes(ids, scales)
    groups = cuda_moe.add_route(plan, routes, num_local_experts=len(gate.data))
    silu = cuda_moe.Activation()
    cuda_moe.add_experts(plan, quantized, experts, groups, top_k, silu, out)
    plan.run()
