# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the engine needs to run with an older torch, and without NVIDIA's packages."""

import inspect
import os
from typing import Any

from tools.check.stand_ins.imports import after_import

REHEARSAL = "GPU_KIT_REHEARSAL"
_SETTINGS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "HF_HUB_OFFLINE": "1",
}
_SHIMS = {
    "torch.accelerator": "host_cache",
    "torch.fx.passes.split_module": "split_into_tuples",
    "vllm.distributed.device_communicators.pynccl_wrapper": "drop_nccl_suspend",
    "vllm.model_executor.warmup.qwen_vl_triton_warmup": "without_vision",
}


def split_into_tuples(module: Any) -> None:
    """torch 2.11 has no `tuple_return`. Without it, a lone result comes back bare."""
    split = module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        module.split_module = lambda *args, tuple_return=False, **options: split(
            *args, **options
        )


def host_cache(accelerator: Any) -> None:
    """Nor can it free its pinned memory, which vLLM does as it shuts down."""
    vars(accelerator).setdefault("empty_host_cache", lambda: None)


def drop_nccl_suspend(wrapper: Any) -> None:
    """torch 2.11 brings NCCL 2.28, which lacks two functions that only sleep calls.

    vLLM would catch the missing symbol and disable its communicator without a message.
    """
    library = wrapper.NCCLLibrary
    library.exported_functions = [
        function
        for function in library.exported_functions
        if function.name not in ("ncclCommSuspend", "ncclCommResume")
    ]


def without_vision(warm_up: Any) -> None:
    """For every model, it would import another that needs torchvision."""
    warm_up._warm_vision = lambda model, device: None


def install() -> None:
    os.environ.update(_SETTINGS)
    after_import({module: f"{__name__}:{shim}" for module, shim in _SHIMS.items()})
