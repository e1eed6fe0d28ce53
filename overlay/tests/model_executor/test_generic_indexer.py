# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""GLM-5 without DeepGEMM: which class it gets, and that it matches transformers."""

from types import SimpleNamespace

import pytest

from tests.models import tiny_glm_dsa as tiny
from tests.models.registry import HF_EXAMPLE_MODELS
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

pytestmark = pytest.mark.skip_global_cleanup


@pytest.mark.parametrize(
    "architecture", ["GlmMoeDsaForCausalLM", "DeepseekV32ForCausalLM"]
)
def test_only_a_gpu_without_deep_gemm_gets_the_generic_class(monkeypatch, architecture):
    def module(supported):
        monkeypatch.setattr(deep_gemm, "is_deep_gemm_supported", lambda: supported)
        name = ModelRegistry._normalize_arch(architecture, SimpleNamespace())
        assert name in HF_EXAMPLE_MODELS.get_supported_archs()
        return vars(ModelRegistry.models[name])["module_name"]

    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    assert module(supported=True) == "vllm.models.deepseek_v32"
    assert module(supported=False) == "vllm.model_executor.models.deepseek_v2"


@pytest.mark.parametrize("second_layer", ["full", "shared"])
def test_logits_match_transformers(tmp_path, second_layer):
    reference = tiny.reference_model(indexer_types=["full", second_layer])
    reference.save_pretrained(tmp_path)
    with tiny.one_worker(tmp_path, hf_overrides={"generic_indexer": True}) as config:
        model = tiny.load(config)
        hidden_states = tiny.prefill(model, config)
        tiny.assert_logits(model, hidden_states, tiny.expected_logits(reference))
