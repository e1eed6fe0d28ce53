# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The places where vLLM names the device, or asks whether a tensor is on the host."""

import importlib
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from tools.check.rehearsal import card, forward_pass, streams

_CPU = torch.device("cpu")


class _Devices(type):
    def __call__(cls, *arguments: Any) -> torch.device:
        return _CPU

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __or__(cls, other: Any) -> Any:
        return torch.device | other

    __ror__ = __or__


class _TorchOnTheHost:
    """torch, for a module that spells out "cuda:0" or pins its memory."""

    Stream = streams.Stream

    class device(metaclass=_Devices):
        pass

    @staticmethod
    def zeros(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def on_the_host(module: Any) -> None:
    module.torch = _TorchOnTheHost()


def patch_worker(module: Any) -> None:
    on_the_host(module)
    forward_pass.patch_worker(module)


def platform(module: Any) -> None:
    base = module.CudaPlatformBase
    base.device_type, base.dispatch_key, base.dist_backend = "cpu", "CPU", "gloo"
    base.device_count = classmethod(lambda cls: card.COUNT)
    base.__getattr__ = lambda platform, name: getattr(torch.cuda, name)
    base.is_pin_memory_available = classmethod(lambda cls: False)
    for library in ("_moe_C_stable_libtorch", "vllm_flash_attn"):
        importlib.import_module(f"vllm.{library}")
    from tools.check.stand_ins import attention, registry

    for name, stand_in in registry.STAND_INS.items():
        torch.library.impl(name, "CPU", stand_in)
    torch.library.impl("_vllm_fa2_C::varlen_fwd", "Meta", attention.varlen_results)
    view = "_C::get_cuda_view_from_cpu_tensor"
    torch.library.impl(view, "CPU", torch.Tensor.detach)


def device_config(module: Any) -> None:
    """The worker wants to be told "cuda", and the tensors' device stays the CPU."""
    settle = module.DeviceConfig.__post_init__

    def as_cuda(config: Any) -> None:
        settle(config)
        config.device_type = "cuda"

    module.DeviceConfig.__post_init__ = as_cuda


def patch_forward_context(module: Any) -> None:
    forward_pass.patch_forward_context(module)
    # Each rank's token count, for data parallelism, is in a tensor on the host.
    unseen = streams.run_immediately()
    module._compute_sp_num_tokens = unseen(module._compute_sp_num_tokens)
    module.DPMetadata.make = staticmethod(unseen(module.DPMetadata.make))


def unified_addresses(module: Any) -> None:
    module.is_uva_available = lambda: True


def offloader(module: Any) -> None:
    """It would skip every parameter, as being on the host already."""
    offload = module.UVAOffloader._maybe_offload_to_cpu

    def from_the_card(*args: Any, **kwargs: Any) -> torch.nn.Module:
        with mock.patch.object(torch.nn.Parameter, "device", torch.device("cuda", 0)):
            return offload(*args, **kwargs)

    module.UVAOffloader._maybe_offload_to_cpu = from_the_card


def deep_gemm(module: ModuleType) -> None:
    """No model of ours launches it, but vLLM sets an option, which asks the driver."""
    vars(module).update(_apply_pdl=lambda *_: None)


def unavailable(module: ModuleType) -> None:
    """A kernel in NVIDIA's CuTe language. On sm_120, only the warm-up asks for it."""
    vars(module).update(is_available=lambda: False)


def patch_flashinfer_rope(module: ModuleType) -> None:
    """An uncompiled model applies YaRN with this kernel, from a float32 table."""
    from tools.check.stand_ins.layers import rotary_embedding

    def apply_rope(*, cos_sin_cache: torch.Tensor, **arguments: Any) -> None:
        rotary_embedding(cos_sin=cos_sin_cache, **arguments)

    vars(module).update(apply_rope_with_cos_sin_cache_inplace=apply_rope)


def disable_cooperative_sampler(module: ModuleType) -> None:
    """The top-k/top-p kernel has grid barriers, and programs run sequentially here.

    vLLM falls back to its sort-based implementation.
    """
    vars(module).update(_supported_device=lambda: False)
