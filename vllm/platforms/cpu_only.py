# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the CUDA wheel on a machine without a GPU, with the kernels in `csrc/`.

Upstream's CPU platform expects its own compiled extension, which this wheel lacks.
"""

import mmap
import multiprocessing
import os
from typing import TYPE_CHECKING

import torch

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform
from vllm.transformers_utils.gguf import is_gguf_model
from vllm.utils.idle_warnings import lower_warning
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(__name__)


# Set for the processes of an engine that speculates. See `_choose_runner`.
_INTERPRETING = "_VLLM_CPU_INTERPRETS_RUNNER"


def fallback_platform() -> str:
    # Without a GPU driver, vLLM disables Triton unless CUDA_VISIBLE_DEVICES is empty.
    # Only the interpreted runner wants Triton, so only it gets an empty value.
    if _INTERPRETING in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # Not compiling is our default here, and the advice is for upstream's CPU kernels.
    lower_warning("vllm.config.vllm", "Inductor compilation was disabled")
    lower_warning("vllm.v1.worker.cpu_worker", "in LD_PRELOAD")
    # Upstream's executor asks for one thread, and its CPU worker rightly declines.
    lower_warning("vllm.v1.worker.cpu_worker", "after the thread binding")
    return f"{__name__}.{CpuOnlyPlatform.__name__}"


def _choose_runner(vllm_config: "VllmConfig") -> None:
    """The standalone runner cannot speculate. The GPU's runner can, if interpreted."""
    if vllm_config.speculative_config is not None:
        logger.warning_once(
            "Speculative decoding on a CPU runs vLLM's own small kernels in Triton's "
            "interpreter. It shows that drafts are right, and is slower than without."
        )
        os.environ.setdefault(_INTERPRETING, os.environ.get("TRITON_INTERPRET", "0"))
        os.environ["TRITON_INTERPRET"] = "1"
        if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:  # Triton is imported here already
            parallel = vllm_config.parallel_config
            if parallel.distributed_executor_backend == "uni":
                parallel.distributed_executor_backend = "mp"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    elif _INTERPRETING in os.environ and multiprocessing.parent_process() is None:
        os.environ["TRITON_INTERPRET"] = os.environ.pop(_INTERPRETING)


class CpuOnlyPlatform(CpuPlatform):
    simple_compile_backend = "eager"
    # Ray's resources are logical: `ray start --num-gpus N` offers N places for workers.
    ray_device_key = "GPU"
    cpu_linear_factory = "vllm.v1.worker.cpu.dense_layers.packed_linear"

    @classmethod
    def import_kernels(cls) -> None:
        """Ours are loaded on first use, and the worker registers the runner's ops."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return _INTERPRETING not in os.environ

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Upstream's are tuned for compiling to a CPU, and slow the interpreter."""

    @classmethod
    def zeroed_bytes(cls, size: int, device: torch.device) -> torch.Tensor:
        """Fresh pages, which are zero already and take no memory until they are used.

        torch would write its zeros, which takes a second for each GB.
        """
        if not size:
            return super().zeroed_bytes(size, device)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=torch.int8)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.v1.worker.cpu.communicator.CpuOnlyCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.v1.worker.cpu.punica.CpuOnlyPunica"

    @staticmethod
    def bmm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
        from vllm.kernels.gguf.floats import batched_matmul

        return batched_matmul(a, b, out)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        backend = AttentionBackendEnum.GENERIC_MLA
        if attn_selector_config.use_sparse:
            backend = AttentionBackendEnum.TRITON_MLA_SPARSE
        elif not attn_selector_config.use_mla:
            backend = AttentionBackendEnum.CPU_ONLY_ATTN
        if selected_backend not in (None, backend):
            raise ValueError(
                f"On a CPU, this model's attention backend is {backend.name}. "
                "Drop --attention-backend."
            )
        return backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        model_config = vllm_config.model_config
        if model_config is not None and not is_gguf_model(model_config):
            logger.warning_once("No GPU was found. This CPU serves only GGUF models.")
        if vllm_config.parallel_config.worker_cls == "auto":
            worker = "vllm.v1.worker.cpu.cpu_only_worker.CpuOnlyWorker"
            vllm_config.parallel_config.worker_cls = worker
        vllm_config.parallel_config.enable_dbo = False
        vllm_config.kernel_config.enable_jit_warmup = False
        # Nothing overlaps on a CPU. But only that scheduler waits for drafts to come
        # round a pipeline.
        is_pipeline = vllm_config.parallel_config.pipeline_parallel_size > 1
        if not (is_pipeline and vllm_config.speculative_config):
            vllm_config.scheduler_config.async_scheduling = False
        if space := envs.VLLM_CPU_KVCACHE_SPACE:
            vllm_config.cache_config.kv_cache_memory_bytes = space << 30

        vllm_config.compilation_config.cudagraph_capture_sizes = []

        _choose_runner(vllm_config)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default

        # Compiling costs minutes at each start, and the time is spent in our kernels.
        compilation = vllm_config.compilation_config
        if is_runtime_default(compilation.mode):
            compilation.mode = CompilationMode.NONE
        compilation.compile_sizes = compilation.compile_sizes or []
        compilation.custom_ops = ["none"]

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The kernels take any block size, so the default stands."""
