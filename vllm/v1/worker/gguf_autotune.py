# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Autotunes a GGUF model's kernels in each GPU worker.

It runs after the model and its drafter have loaded, and before memory is profiled. So
the KV cache has not taken the memory for the random weights, and no graph is captured.
"""

import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.config.gguf_autotune import get_autotune_mode
from vllm.distributed import get_tp_group, get_world_group
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf import is_gguf_model

logger = init_logger(__name__)


def all_gather_object(local: Any, group: GroupCoordinator) -> list[Any]:
    gathered = [local] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, local, group=group.cpu_group)
    return gathered


def autotune_gguf_kernels(
    get_model: Callable[[], nn.Module], vllm_config: VllmConfig
) -> None:
    """A collective of all workers. It does nothing for other formats."""
    if not (is_gguf_model(vllm_config.model_config) and current_platform.is_cuda()):
        return
    # Workers that elastic EP adds later load without the others.
    is_elastic = vllm_config.parallel_config.enable_elastic_ep
    group = get_tp_group() if is_elastic else get_world_group()
    # Each node has its own environment.
    modes = all_gather_object(get_autotune_mode(), group)
    if "off" not in modes:
        _autotune(get_model(), vllm_config, group, read_cache="measure" not in modes)
        gc.collect()
        torch.accelerator.empty_cache()


def _autotune(
    model: nn.Module, vllm_config: VllmConfig, group: GroupCoordinator, read_cache: bool
) -> None:
    # Other formats must not import the kernels.
    from vllm.kernels.common import cuda_library
    from vllm.kernels.common.autotune import autotune
    from vllm.kernels.common.autotune_search import Instruments
    from vllm.kernels.common.autotune_workload import Deployment
    from vllm.kernels.common.batch import Batch
    from vllm.kernels.fused import autotune as fused_autotune
    from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
    from vllm.model_executor.model_loader.gguf_kernel_check import recheck_kernels

    config, device = (
        vllm_config.model_config,
        torch.device(current_platform.device_type),
    )
    deployment = Deployment(
        config.dtype,
        device,
        min(config.max_model_len, fused_autotune.MAX_CONTEXT_LENGTH),
        has_all_reduce=get_tp_group().world_size > 1,
    )
    operations = Counter(
        operation
        for layer in model.modules()
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod)
        for operation in method.get_operations()
    )
    blocks = fused_autotune.pop_registered_blocks()
    workloads = fused_autotune.make_workloads(blocks, operations, deployment)
    previous = cuda_library.get_max_decode_tokens(device)
    report = autotune(
        workloads,
        device,
        vllm_config.scheduler_config.max_num_batched_tokens,
        read_cache=read_cache,
        instruments=Instruments(lambda local: all_gather_object(local, group)),
    )
    if group.is_first_rank and report.results.measurements:
        logger.info("%s", report.format())
    crossover = cuda_library.get_max_decode_tokens(device)
    if crossover > previous:
        # The smallest batch that takes the same launch configurations as the largest.
        batch = Batch(crossover // 2 + 1, config.dtype, device)
        fused_autotune.run_self_tests(blocks, batch)
    if crossover != previous:
        recheck_kernels(
            range(min(previous, crossover) + 1, max(previous, crossover) + 1)
        )
