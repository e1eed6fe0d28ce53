# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides whether one block of one layer is fused, the same on all TP ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm.distributed import get_tp_group
from vllm.kernels.common import cuda_library
from vllm.kernels.common.backend_report import explain_cuda_unavailable
from vllm.kernels.common.backend_status import STATUS, BackendRecord, KernelGroup
from vllm.platforms import current_platform

FUSED_BACKEND, UNFUSED_BACKEND = "cuda_fused", "unfused"


class FusionDecision(NamedTuple):
    is_fused: bool
    reason: str = ""
    """Why the block, or a part of a fused block, runs as separate operations."""
    is_fallback: bool = False


def get_device() -> torch.device:
    return torch.device(current_platform.device_type)


def has_cuda_stream() -> bool:
    """False on a CPU, where no block is fused and none reports a backend."""
    return cuda_library.stream_of(get_device()) is not None


def is_gpu() -> bool:
    """Whether layers are built with the modules that can select a fused block."""
    return current_platform.is_cuda() or has_cuda_stream()


def get_max_fused_tokens() -> int:
    """The autotuner sets this after the model is built, so callers must not keep it."""
    return cuda_library.get_max_decode_tokens(get_device())


def get_disabled_reason(group: KernelGroup) -> str | None:
    """Both fused blocks also launch the kernels of `DECODE_GEMM`."""
    return STATUS.disabled.get(KernelGroup.DECODE_GEMM) or STATUS.disabled.get(group)


def _decide_on_this_rank(
    group: KernelGroup,
    dtype: torch.dtype,
    get_unsupported_reason: Callable[[], str | None],
    run_self_test: Callable[[], bool],
) -> FusionDecision:
    if unavailable := explain_cuda_unavailable(dtype):
        return FusionDecision(False, *unavailable)
    if reason := get_unsupported_reason():
        return FusionDecision(False, reason)
    if get_disabled_reason(group) or not run_self_test():
        reason = get_disabled_reason(group) or "the self-test failed"
        return FusionDecision(False, reason, is_fallback=True)
    return FusionDecision(True)


def _gather_from_ranks(
    local: tuple[FusionDecision, str | None],
) -> list[tuple[FusionDecision, str | None]]:
    tp_group = get_tp_group()
    if not current_platform.is_cuda() or tp_group.world_size == 1:
        return [local]
    gathered = [local] * tp_group.world_size
    with torch.device("cpu"):
        torch.distributed.all_gather_object(gathered, local, group=tp_group.cpu_group)
    return gathered


def decide_fusion(
    group: KernelGroup,
    dtype: torch.dtype,
    get_unsupported_reason: Callable[[], str | None],
    run_self_test: Callable[[], bool],
) -> FusionDecision:
    """A collective: the block is fused only if every TP rank can fuse it.

    The two paths round differently, so ranks on different paths could select different
    experts. They also use different collectives for a DCP-sharded KV cache.
    """
    local = _decide_on_this_rank(group, dtype, get_unsupported_reason, run_self_test)
    gathered = _gather_from_ranks((local, STATUS.disabled.get(group)))
    for _, disabled_reason in gathered:
        if disabled_reason:  # this also affects the layers that are already fused
            STATUS.disable(group, disabled_reason)
    decisions = (decision for decision, _ in gathered)
    return min(decisions, key=lambda each: (each.is_fused, not each.is_fallback))


def report_fusion(
    operator: str, layer_index: int, decision: FusionDecision, *groups: KernelGroup
) -> None:
    """The record becomes `unfused` if one of `groups` is disabled later."""
    backend = FUSED_BACKEND if decision.is_fused else UNFUSED_BACKEND
    record = BackendRecord(
        operator, backend, decision.reason, decision.is_fallback, "decode"
    )
    requires = (KernelGroup.DECODE_GEMM, *groups) if decision.is_fused else ()
    STATUS.report(record, requires, UNFUSED_BACKEND, layer_index)
