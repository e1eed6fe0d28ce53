# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What vLLM's own registry and selector choose on CUDA, with the capability faked."""

import json
import subprocess
import sys

import pytest

from tests.models import ROOT, config_folder, path_of

pytestmark = pytest.mark.xdist_group("cuda-choices")
GPUS = ["sm_80", "sm_90", "sm_100", "sm_120"]
GENERIC = "vllm.model_executor.models.deepseek_v2."
GLM_5_HEADS = {"num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}


@pytest.fixture(scope="module")
def choices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("safetensors")
    config_folder(folder, "glm5", index_topk=2048, **GLM_5_HEADS)
    models = {"glm": path_of("glm5"), "v32": path_of("deepseek_v32"), "other": folder}
    command = [sys.executable, "-m", "tests.engine.fake_cuda", *models.values()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout.splitlines()[-1])
    return {name: found[str(path)] for name, path in models.items()}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    "model, name", [("glm", "GlmMoeDsaForCausalLM"), ("v32", "DeepseekV3ForCausalLM")]
)
def test_a_sparse_gguf_model_takes_our_path(choices, model, name, gpu):
    assert choices[model][gpu] == {
        "backend": "TRITON_MLA_SPARSE",
        "last": "TRITON_MLA_SPARSE",
        "class": GENERIC + name,
        "our_indexer": True,
        "compiled": True,
        "splits": True,
        "cache": "auto",
    }


def test_another_model_takes_it_where_nothing_native_fits(choices):
    found = choices["other"]["sm_80"]
    assert found["backend"] == "TRITON_MLA_SPARSE" and found["our_indexer"]
    assert found["class"] == GENERIC + "GlmMoeDsaForCausalLM"


@pytest.mark.parametrize("gpu", GPUS[1:])
def test_another_model_keeps_upstreams_choices_elsewhere(choices, gpu):
    found = choices["other"][gpu]
    assert found["backend"].startswith("FLASH") and found["last"] == "TRITON_MLA_SPARSE"
    assert found["class"].startswith("vllm.models.deepseek_v32.nvidia")
    assert not found["our_indexer"] and not found["compiled"]
