# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The worker of the CPU-only platform."""

import os
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import host_memory
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import startup_omp_num_threads
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu import (
    cpu_only_runner,
    fused_layers,
    resident_memory,
    runner_ops,
)
from vllm.v1.worker.cpu.decode_replay import DecodeReplay
from vllm.v1.worker.cpu.dense_layers import use_packed_kernels
from vllm.v1.worker.cpu_worker import CPUWorker

logger = init_logger(__name__)

_CACHE_SHARE = 0.05


class CpuOnlyWorker(CPUWorker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        runner_ops.register()
        fused_layers.register()
        cpu_only_runner.register()
        # Upstream would read the places that Ray assigned as NUMA nodes.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            ranks = vllm_config.parallel_config.local_world_size
            threads = min(threads, startup_omp_num_threads(ranks))
        # After a fork, torch rebuilds its thread pool at first use, without a lock. Set
        # the count here, or the loader's threads would all rebuild it at once.
        torch.set_num_threads(threads)
        super().__init__(vllm_config, *args, **kwargs)

    @property
    def replay(self) -> DecodeReplay | None:
        return getattr(self.model_runner, "replay", None)

    def reload_weights(self, *args: Any, **options: Any) -> None:
        super().reload_weights(*args, **options)
        use_packed_kernels(self.get_model())

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        output = super().execute_model(scheduler_output)
        resident_memory.after_step(scheduler_output.total_num_scheduled_tokens)
        return output

    def determine_available_memory(self) -> int:
        """The cache's size. Unlike a GPU's memory, the machine's is not ours alone."""
        if self.cache_config.kv_cache_memory_bytes is not None:
            return super().determine_available_memory()
        layers = self.get_kv_cache_layer_configs().values()
        longest = sum(
            layer.max_memory_usage_bytes(self.vllm_config) for layer in layers
        )
        longest += sum(layer.spec.page_size_bytes for layer in layers)  # the null block
        total, available = host_memory.total_and_available()
        ranks = self.parallel_config.local_world_size
        wanted = max(longest, _CACHE_SHARE * total / ranks)
        usable = available * self.cache_config.resolved_gpu_memory_utilization
        size = int(
            min(wanted, longest * self.scheduler_config.max_num_seqs, usable / ranks)
        )
        logger.info(
            "The KV cache takes %s GiB. --kv-cache-memory-bytes sets another size.",
            format_gib(size),
        )
        return size
