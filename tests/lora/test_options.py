# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a start makes of the LoRA options."""

import pytest

from tests.lora import adapters
from vllm.config import DeviceConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.gguf.preflight import prepare_lora
from vllm.transformers_utils.gguf import GGUFError
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend


@pytest.fixture
def on_a_gpu(engine_config):
    def on_a_gpu(name, backend=None, layout=None, **options):
        config = engine_config(name, **{"dtype": "bfloat16"} | options)
        config.device_config = DeviceConfig("cuda")
        config.parallel_config = layout or config.parallel_config
        config.attention_config.backend = backend
        prepare_lora(config)
        return config.attention_config.backend

    return on_a_gpu


def test_dense_mla_gets_our_backend_only_if_kv_b_may_change(on_a_gpu):
    assert on_a_gpu("deepseek3") == Backend.GENERIC_MLA
    assert on_a_gpu("deepseek3", lora_target_modules=["o_proj"]) is None
    assert on_a_gpu("glm5") is None and on_a_gpu("llama3") is None


@pytest.mark.parametrize(
    "options, message",
    [
        ({"backend": Backend.TRITON_MLA}, "TRITON_MLA would ignore.*kv_b_proj"),
        ({"dtype": "float32"}, "no float32. Drop --dtype"),
        ({"lora_dtype": "float16"}, "Drop --lora-dtype"),
        ({"lora_target_modules": ["o_proj", "experts"]}, "adapters on experts"),
        ({"lora_target_modules": ["c_attn"]}, "only c_attn.* q_a_proj"),
    ],
)
def test_options_that_cannot_work_are_refused(on_a_gpu, options, message):
    with pytest.raises(GGUFError, match=f"base.gguf: .*{message}"):
        on_a_gpu("deepseek3", **options)


def test_a_shared_expert_must_see_all_tokens(on_a_gpu):
    layout = ParallelConfig(
        tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True
    )
    with pytest.raises(GGUFError, match="other tokens' adapters"):
        on_a_gpu("deepseek3", layout=layout)
    on_a_gpu("deepseek3", layout=layout, lora_target_modules=["o_proj"])


def test_an_adapter_as_the_model_points_to_the_flag(made, tmp_path):
    path = adapters.convert("llama3", made("llama3").wrapped, tmp_path / "lora.gguf")
    with pytest.raises(GGUFError, match="a LoRA.*--enable-lora --lora-modules"):
        EngineArgs(str(path)).create_model_config()
