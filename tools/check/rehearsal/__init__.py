# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Eight faked sm_120 cards, for `tools/rehearse`. docs/gpu.md says what is faked.

The cards' tensors are CPU tensors. Everything above the device is upstream's and ours,
unchanged: the CUDA platform, worker, runner, compiler, graph managers and sampler.
"""

import os
from pathlib import Path

from tools.check.stand_ins.imports import after_import

# Each of upstream's modules, and the function that fakes its device.
_FAKES = {
    "torch": "runtime:install",
    "torch._inductor.config": "inductor:configure",
    "torch._inductor.runtime.triton_heuristics": "inductor:skip_tuning",
    "torch._inductor.codegen.cpu_device_op_overrides": "inductor:guard_nothing",
    "triton": "host_triton.backend:install",
    "flashinfer.rope": "engine:patch_flashinfer_rope",
    "vllm.third_party.pynvml": "card:answer_nvml",
    "vllm.platforms.cuda": "engine:platform",
    "vllm.config.device": "engine:device_config",
    "vllm.forward_context": "engine:patch_forward_context",
    "vllm.distributed.parallel_state": "engine:on_the_host",
    "vllm.v1.worker.gpu_worker": "engine:patch_worker",
    "vllm.v1.worker.ubatching": "forward_pass:patch_microbatch_context",
    "vllm.v1.worker.gpu.buffer_utils": "engine:on_the_host",
    "vllm.v1.worker.gpu.async_utils": "engine:on_the_host",
    "vllm.lora.ops.triton_ops.lora_kernel_metadata": "recorder:mark_lora_flags",
    "vllm.v1.sample.ops.topk_topp_triton": "engine:disable_cooperative_sampler",
    "vllm.utils.deep_gemm": "engine:deep_gemm",
    "vllm.utils.platform_utils": "engine:unified_addresses",
    "vllm.model_executor.offloader.uva": "engine:offloader",
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16": "engine:unavailable",
    "vllm.utils.vmm_driver": "memory:virtual_memory",
    "vllm.utils.extensible_tensor": "memory:extensible_tensor",
    "vllm.utils.host_memory": "memory:pinning",
    "vllm.device_allocator": "memory:sleep",
    "vllm.distributed.device_communicators.custom_all_reduce": "nccl:only",
    "vllm.distributed.device_communicators.pynccl": "engine:on_the_host",
    "vllm.distributed.device_communicators.pynccl_wrapper": "nccl:install",
    "vllm.kernels.common.dispatch": "kernels:dispatch",
    "vllm.kernels.common.kernel_set": "kernels:kernel_set",
    "vllm.kernels.common.native": "kernels:record",
    "vllm.kernels.common.cuda_library": "kernels:cuda",
}
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",  # a real card stays out of it
    "TRITON_INTERPRET": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # These need a CUDA compiler, or memory that cards share.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}


def install() -> None:
    """Fakes the cards for this process. It must not have imported torch yet."""
    # What is compiled here must never be found by a run on real cards.
    home = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.getenv("VLLM_CACHE_ROOT") or home / "vllm")
    cache = cache if cache.name == "rehearsal" else cache / "rehearsal"
    os.environ.update(_SETTINGS)
    for variable in ("VLLM_GGUF_ALL_REDUCE", "VLLM_GGUF_AUTOTUNE"):
        os.environ.setdefault(variable, "off")  # times would mean nothing
    os.environ["VLLM_CACHE_ROOT"] = os.environ["FLASHINFER_WORKSPACE_BASE"] = str(cache)
    after_import({module: f"{__name__}.{fake}" for module, fake in _FAKES.items()})
