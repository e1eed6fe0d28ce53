# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How a GGUF file in `--speculative-config` is taken."""

import pytest
import torch

from benchmarks.serving.load_speed import single_rank
from tests.models import EXAMPLE, path_of
from vllm.model_executor.model_loader import get_model
from vllm.platforms import cpu_only
from vllm.transformers_utils.gguf import GGUFError

TARGET, OTHER = str(path_of("glm5")), str(path_of("glm52"))


@pytest.fixture
def keep_runner(monkeypatch):
    # The real choice would put this process's Triton in its interpreter for good.
    monkeypatch.setattr(cpu_only, "_choose_runner", lambda config: None)
    monkeypatch.setenv(cpu_only._INTERPRETING, "0")


@pytest.fixture
def drafting(configure, keep_runner):
    def drafting(**settings):
        settings["num_speculative_tokens"] = 1
        return configure(TARGET, speculative_config=settings).speculative_config

    return drafting


@pytest.mark.parametrize(
    "settings, method, architecture",
    [
        ({"model": OTHER}, "draft_model", "GlmMoeDsa"),
        ({"model": TARGET, "method": "draft_model"}, "draft_model", "GlmMoeDsa"),
        ({"model": TARGET}, "mtp", "MTP"),
    ],
)
def test_a_whole_model_or_the_mtp_layer(drafting, settings, method, architecture):
    found = drafting(**settings)
    assert found.method == method
    assert architecture in found.draft_model_config.architectures[0]


def test_other_tokens_are_refused(drafting):
    with pytest.raises(GGUFError, match=f"{EXAMPLE.name}: the main model has other"):
        drafting(model=str(EXAMPLE))


def test_mtp_router_in_bfloat16_model_returns_float32(configure, keep_runner):
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    config = configure(TARGET, dtype="bfloat16", speculative_config=speculation)
    draft_config = config.speculative_config.draft_model_config
    with single_rank(config):
        draft = get_model(vllm_config=config, model_config=draft_config)
    (layer,) = draft.model.layers.values()
    gate = layer.mtp_block.mlp.gate
    logits, _ = gate(torch.randn(3, gate.input_size, dtype=torch.bfloat16))
    assert logits.dtype == torch.float32
