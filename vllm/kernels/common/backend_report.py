# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Records dispatch's choices in `STATUS`, with the reason for each slower backend."""

from collections.abc import Iterable

import torch

from vllm.kernels.common import cuda_library, kernel_set, native
from vllm.kernels.common.backend_status import STATUS, BackendRecord
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import Operation

_TRITON = "triton"


def explain_cuda_unavailable(dtype: torch.dtype) -> tuple[str, bool] | None:
    """Why no CUDA kernel can serve `dtype`, and whether that is a fallback."""
    if kernel_set.choice() == _TRITON:
        return f"{kernel_set.SETTING} is {_TRITON}", False
    if cuda_library.library() is None:
        return "this build has no CUDA kernels; build it again with nvcc 12.8", True
    if dtype.itemsize != 2:
        return f"the CUDA kernels need 16-bit activations, not {dtype}", False
    return None


def _build_cpp_record(operator: str) -> BackendRecord:
    level = native.level()
    is_best = level == native.supported_levels()[-1]
    reason = "" if is_best else f"{native.SETTING} is {level}"
    return BackendRecord(operator, f"cpp_{level}", reason)


def report_cpu_backends(operators: Iterable[str]) -> None:
    """On a CPU, one backend serves every shape. Raises if that backend cannot run."""
    kernel_set.describe(device := torch.device("cpu"))
    for operator in operators:
        if kernel_set.uses_triton(device):
            reason = f"{kernel_set.SETTING} is {_TRITON}"
            STATUS.report(BackendRecord(operator, "triton_interpreter", reason))
        else:
            STATUS.report(_build_cpp_record(operator))


def report_choice(
    operation: Operation,
    chosen: KernelSet,
    dtype: torch.dtype,
    device: torch.device,
    num_tokens: int,
) -> None:
    """`chosen` has served `operation` for a batch of `num_tokens` tokens."""
    kernels = operation.kernels
    if chosen is KernelSet.CPP:
        STATUS.report(_build_cpp_record(operation.name))
        return
    if not kernels.fast_paths():
        STATUS.report(BackendRecord(operation.name, _TRITON))
        return
    is_decode = num_tokens <= cuda_library.get_max_decode_tokens(device)
    path = kernels.cuda if is_decode else kernels.cuda_prefill
    backend, reason, is_fallback = _TRITON, "", False
    if chosen is not KernelSet.TRITON:
        backend, path = "cuda", kernels.fast_paths()[chosen]
    elif path and (unavailable := explain_cuda_unavailable(dtype)):
        reason, is_fallback = unavailable
    elif path and not path.is_deterministic and kernel_set.choice() == "repeatable":
        reason = f"{kernel_set.SETTING} is repeatable"
    elif path:
        reason = f"unsupported by CUDA, or tuned to Triton: {operation.label()}"
    phase = "decode" if is_decode else "prefill"
    record = BackendRecord(operation.name, backend, reason, is_fallback, phase)
    STATUS.report(record, (path.group,) if path else (), _TRITON)
