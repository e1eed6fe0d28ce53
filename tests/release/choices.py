# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints the config, model class and backend that the vLLM on the path chooses, for
each safetensors model on GPUs that are not here. It runs on stock vLLM too.
"""

import dataclasses
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import vllm.platforms
from vllm.platforms.interface import DeviceCapability

FakeCuda = runpy.run_path(Path(__file__).parents[1] / "engine/fake_cuda.py")["FakeCuda"]


def flatten(value, name):
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from flatten(getattr(value, field.name, None), f"{name}.{field.name}")
    else:
        yield name, repr(sorted(map(str, value)) if isinstance(value, set) else value)


def choices(model, major):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils import deep_gemm
    from vllm.v1.attention import selector

    FakeCuda.capability = DeviceCapability(major, 0)
    selector._cached_get_attn_backend.cache_clear()
    with mock.patch.object(
        deep_gemm, "is_deep_gemm_supported", FakeCuda.support_deep_gemm
    ):
        arguments = EngineArgs(model, max_model_len=2048, skip_tokenizer_init=True)
        config = arguments.create_engine_config()
        settings = config.model_config
        found = dict(flatten(config, "config"))
        model_class, _ = settings.registry.resolve_model_cls(
            settings.architectures, settings
        )
        found["class"] = f"{model_class.__module__}.{model_class.__name__}"
        try:
            with set_current_vllm_config(config):
                found["backend"] = selector.get_attn_backend(
                    settings.get_head_size(),
                    settings.dtype,
                    config.cache_config.cache_dtype,
                    use_mla=settings.use_mla,
                    use_sparse=hasattr(settings.hf_config, "index_topk"),
                    num_heads=8,
                ).get_name()
        except ValueError:  # none fits
            found["backend"] = None
        return found


if __name__ == "__main__":
    vllm.platforms._current_platform = FakeCuda()
    import vllm.model_executor.layers.attention

    with mock.patch("torch.empty"):  # this module allocates on the GPU at import
        import vllm.v1.attention.backends.mla.cutlass_mla
    found = {
        f"{Path(model).name} on sm_{major}0": choices(model, major)
        for model in sys.argv[1:]
        for major in (8, 9, 10, 12)
    }
    print(json.dumps({"package": vllm.__file__, "choices": found}))
