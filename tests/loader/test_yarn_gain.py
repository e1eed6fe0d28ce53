# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A file's YaRN keys give the rotations of the config that it was converted from."""

import math

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests import ordinary
from tests.models import config_folder, import_model_classes, original_config, rewrite
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.resolve import resolve

GAIN = 1 + 0.1 * math.log(4)


@pytest.fixture(scope="module", autouse=True)
def model_classes():
    import_model_classes()


def check_rotations(model, rope):
    """Compares the first layer's table with what transformers makes of `rope`."""
    ours = model.model.layers[0].self_attn.rotary_emb
    config = transformers.LlamaConfig(head_dim=ours.rotary_dim, rope_parameters=rope)
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config)
    angles = torch.outer(torch.arange(100.0), frequencies)
    expected = torch.cat([angles.cos(), angles.sin()], dim=1) * gain
    torch.testing.assert_close(ours.cos_sin_cache[:100], expected, rtol=0, atol=1e-4)


def file_with(name, folder, stated):
    stated = {f"rope.scaling.{key}": value for key, value in stated.items()}
    if name not in ordinary.MODELS:
        keys = {f"deepseek2.{key}": value for key, value in stated.items()}
        path = rewrite(name, folder / "m.gguf", keys)
        return path, original_config(name)["rope_parameters"]
    usual = {"type": "yarn", "factor": 4.0, "original_context_length": 128}
    stated |= {f"rope.scaling.{key}": value for key, value in usual.items()}
    keys = {f"{ordinary.MODELS[name][0]}.{key}": value for key, value in stated.items()}
    return ordinary.convert(name, folder / "m.gguf", keys), ordinary.YARN


@pytest.mark.parametrize(
    "name, stated, original",
    [
        # DeepSeek-R1-0528-Qwen3-8B
        ("qwen3", {"yarn_attn_factor": 0.8782489}, {"attn_factor": 0.8782489}),
        ("qwen3", {"yarn_attn_factor": 1.0}, {"attn_factor": 1.0}),
        ("qwen3", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ("mixtral", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ("glm4moe", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ("qwen2", {"yarn_truncate": False}, {"truncate": False}),
        ("qwen2", {"yarn_ext_factor": 0.5}, {"extrapolation_factor": 0.5}),
        # llama.cpp multiplies the gain by this one.
        ("llama-biased", {"attn_factor": 0.5}, {"attention_factor": GAIN / 2}),
        ("deepseek_v3", {"yarn_attn_factor": 0.8}, {"attn_factor": 0.8}),
        ("deepseek_v3", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ("deepseek_v2_lite", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
    ],
)
def test_from_the_file_alone(load, tmp_path, name, stated, original):
    path, rope = file_with(name, tmp_path, stated)
    check_rotations(load(path, dtype="float32"), rope | original)


@pytest.mark.parametrize(
    "name, stated, original",
    [
        ("qwen3", {"yarn_attn_factor": 1.0}, {"attention_factor": 1.0}),
        ("qwen3", {"yarn_attn_factor": 1.5}, {"attn_factor": 1.5}),
        ("qwen3", {}, {"attention_factor": 0.9, "truncate": False}),
        ("deepseek_v3", {"yarn_attn_factor": 0.8}, {"attention_factor": 0.8}),
    ],
)
def test_the_original_config_settles_the_gain(load, tmp_path, name, stated, original):
    path, rope = file_with(name, tmp_path, stated)
    rope = rope | original
    if name in ordinary.MODELS:
        config = ordinary.build(name).config
        config.rope_parameters = rope
        config.to_json_file(tmp_path / "config.json")
    else:
        config_folder(tmp_path, name, rope_parameters=rope)
    check_rotations(load(path, dtype="float32", hf_config_path=str(tmp_path)), rope)


def test_latent_attention_refuses_an_original_that_does_not_truncate(tmp_path):
    path, rope = file_with("deepseek_v3", tmp_path, {})
    config_folder(tmp_path, "deepseek_v3", rope_parameters=rope | {"truncate": False})
    with pytest.raises(GGUFError, match="truncate is False there"):
        resolve(str(path), str(tmp_path))
