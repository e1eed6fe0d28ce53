# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints what vLLM chooses on GPUs that are not here. It needs a process of its own,
since the platform is fixed at import.
"""

import json
import sys
from unittest import mock

import torch

import vllm.platforms
from vllm.platforms.interface import DeviceCapability

try:
    import vllm._C_stable_libtorch
except ImportError:  # it links the driver
    for extension in (
        "_C_stable_libtorch",
        "vllm_flash_attn._vllm_fa2_C",
        "vllm_flash_attn._vllm_fa3_C",
    ):
        sys.modules[f"vllm.{extension}"] = mock.MagicMock()
    # These are asked at import. They concern fp8 weights, which no test here loads.
    library = torch.library.Library("_C", "FRAGMENT")
    for feature in ("fp8", "block_fp8"):
        name = f"cutlass_scaled_mm_supports_{feature}"
        library.define(f"{name}(int capability) -> bool")
        library.impl(name, lambda capability: False, "CompositeExplicitAutograd")

from vllm.platforms.cuda import NonNvmlCudaPlatform


class FakeCuda(NonNvmlCudaPlatform):
    capability = DeviceCapability(12, 0)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 188

    @classmethod
    def get_device_name(cls, device_id=0):
        return "absent"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 96 << 30


def choices(model, major):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.generic_dsa import uses_generic_indexer
    from vllm.platforms.cuda import _get_backend_priorities
    from vllm.utils import deep_gemm
    from vllm.v1.attention import selector

    FakeCuda.capability = DeviceCapability(major, 0)
    selector._cached_get_attn_backend.cache_clear()
    with mock.patch.object(
        deep_gemm, "is_deep_gemm_supported", FakeCuda.support_deep_gemm
    ):
        arguments = EngineArgs(
            model=model, max_model_len=4096, skip_tokenizer_init=True
        )
        config = arguments.create_engine_config()
        settings, cache = config.model_config, config.cache_config.cache_dtype
        model_class, _ = settings.registry.resolve_model_cls(
            settings.architectures, settings
        )
        with set_current_vllm_config(config):
            backend = selector.get_attn_backend(
                576, torch.bfloat16, cache, use_mla=True, use_sparse=True, num_heads=8
            )
        return {
            "backend": backend.get_name(),
            "last": _get_backend_priorities(True, FakeCuda.capability, 8)[-1].name,
            "class": f"{model_class.__module__}.{model_class.__name__}",
            "our_indexer": uses_generic_indexer(settings),
            "compiled": config.compilation_config.mode == 3,
            "splits": "vllm::generic_indexer"
            in (config.compilation_config.splitting_ops or []),
            "cache": cache,
        }


if __name__ == "__main__":
    vllm.platforms._current_platform = FakeCuda()
    import vllm.model_executor.layers.attention

    with mock.patch("torch.empty"):  # this module allocates on the GPU at import
        import vllm.v1.attention.backends.mla.cutlass_mla
    found = {
        m: {f"sm_{n}0": choices(m, n) for n in (8, 9, 10, 12)} for m in sys.argv[1:]
    }
    print(json.dumps(found))
