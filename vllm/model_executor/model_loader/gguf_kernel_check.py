# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Has the kernels of each packed layer checked, before any weight is read.

The check takes every batch size that the scheduler allows, so it also compiles all
that serving will launch.
"""

import time

import torch
from torch import nn

from vllm.distributed import get_tp_group
from vllm.kernels.common.backend_report import report_cpu_backends
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.self_check import disable_group, recheck_batches
from vllm.kernels.gguf import grids
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.platforms import current_platform
from vllm.utils import gguf_progress

logger = init_logger(__name__)


def _fall_back_together() -> None:
    """Ranks on different paths would round differently, and pick other experts."""
    is_disabled = [group in STATUS.disabled for group in KernelGroup]
    failure_counts = torch.tensor(is_disabled, device="cpu").int()
    torch.distributed.all_reduce(failure_counts, group=get_tp_group().cpu_group)
    for group, count in zip(KernelGroup, failure_counts.tolist(), strict=True):
        if count and group not in STATUS.disabled:
            disable_group(group, "another rank failed its self-test")
            grids.grid_of.cache_clear()  # as after any check


def check_kernels(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    logger.info_once("Checking each kernel against its reference.")
    start = time.monotonic()
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod):
            method.check_kernels(dtype, device)
        gguf_progress.note()
    if current_platform.is_cuda() and get_tp_group().world_size > 1:
        _fall_back_together()
    logger.info("The kernel self-test took %.1f s.", time.monotonic() - start)


def recheck_kernels(token_counts: range) -> None:
    """Repeats the self-test for `token_counts`, once the crossover has moved."""
    start = time.monotonic()
    recheck_batches(token_counts)
    if get_tp_group().world_size > 1:
        _fall_back_together()
    line = "The kernel self-test for %d to %d tokens took %.1f s."
    logger.info(line, token_counts[0], token_counts[-1], time.monotonic() - start)


def report_layer_backends(model: nn.Module) -> None:
    """For a CPU, which runs no self-test that would report them."""
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod):
            report_cpu_backends(each.name for each in method.get_operations())
