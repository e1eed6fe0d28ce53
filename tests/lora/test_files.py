# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What is read from an adapter's files, and what is refused, with no engine."""

import functools
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.lora import adapters
from tests.models import write
from vllm.lora.gguf.admission import base_of
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.adapters import loading
from vllm.transformers_utils.gguf.adapters.loading import load

Q = "model.layers.0.self_attn.q_proj"
KV_B = "model.layers.0.self_attn.kv_b_proj"
FILE_Q, PEFT_Q = "blk.0.attn_q.weight", f"base_model.model.{Q}"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base(engine_config):
    @functools.cache
    def base(name="llama3", **options):
        if "lora_target_modules" in options:
            options["lora_target_modules"] = options["lora_target_modules"].split()
        config = engine_config(name, **options)
        return base_of(config.model_config, config.lora_config)

    return base


@pytest.fixture
def file(made, tmp_path):
    """A changed file of llama.cpp's. None removes a key or a tensor."""

    def file(keys=None, tensors=None, name="llama3", **options):
        metadata, own = adapters.contents(name, made(name).wrapped, **options)
        changes = tensors(own) if callable(tensors) else tensors or {}
        return write(tmp_path / "lora.gguf", metadata | (keys or {}), own | changes)

    return file


@pytest.fixture
def folder(made, tmp_path):
    """A changed folder of PEFT's."""

    def folder(config=None, tensors=None):
        copy = shutil.copytree(made("llama3").saved, tmp_path / "adapter")
        path = copy / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
        own = safetensors.torch.load((copy / WEIGHTS).read_bytes()) | (tensors or {})
        kept = {key: tensor for key, tensor in own.items() if tensor is not None}
        safetensors.torch.save_file(kept, copy / WEIGHTS)
        return copy

    return folder


def changes(path, base):
    return {module: b @ a for module, (a, b) in load(str(path), base).items()}


def expected_changes(wrapped):
    return {
        module: layer.get_delta_weight("default").detach()
        for module, layer in wrapped.base_model.model.named_modules()
        if hasattr(layer, "get_delta_weight")
    }


def refusal(path, base):
    with pytest.raises(GGUFError) as caught:
        load(str(path), base)
    assert str(caught.value).startswith(str(path))
    return str(caught.value)


@pytest.mark.parametrize(
    "name, halves",
    [("llama3", False), ("qwen3", False), ("glm5", False), ("glm5", True)],
)
def test_both_formats_give_the_changes_of_peft(made, base, file, name, halves):
    for path in made(name).saved, file(name=name, halves=halves):
        found = changes(path, base(name))
        torch.testing.assert_close(found, expected_changes(made(name).wrapped))


@pytest.mark.parametrize("kind, error", [("F16", 1e-3), ("BF16", 1e-2), ("Q8_0", 1e-2)])
def test_the_types_that_the_converter_writes(made, base, file, kind, error):
    def rounded(tensors):  # as there, rows too short for a block are F16
        fits = {k: kind != "Q8_0" or t.shape[1] % 32 == 0 for k, t in tensors.items()}
        return {
            key: adapters.stored_as(values, kind if fits[key] else "F16")
            for key, values in tensors.items()
        }

    found = changes(file(tensors=rounded), base())
    for module, change in expected_changes(made("llama3").wrapped).items():
        assert 0 < (found[module] - change).norm() < error * change.norm()


@pytest.mark.parametrize("alpha, scale", [(None, 1), (0.0, 1), (2.0, 0.5), (8, 2)])
def test_the_scale_is_alpha_over_the_rank_or_else_one(made, base, file, alpha, scale):
    found = changes(file({"adapter.lora.alpha": alpha}), base())[Q]
    unscaled = expected_changes(made("llama3").wrapped)[Q] / 1.5
    torch.testing.assert_close(found, unscaled * scale)


def test_the_halves_of_kv_b_may_be_loras_of_their_own(made, base, file):
    whole = expected_changes(made("glm5").wrapped)[KV_B].view(4, 96, 512)
    key = "blk.0.attn_v_b.weight.lora_"
    for tensors, factor in (
        (lambda own: {f"{key}a": own[f"{key}a"] * 3}, 3),
        ({f"{key}a": None, f"{key}b": None}, 0),
    ):
        found = changes(file({}, tensors, "glm5", halves=True), base("glm5"))[KV_B]
        expected = torch.cat([whole[:, :32], whole[:, 32:] * factor], dim=1)
        torch.testing.assert_close(found, expected.flatten(0, 1))


def test_other_ways_to_hold_an_adapter(made, base, file, tmp_path):
    wrapped = made("llama3").wrapped
    pickled = adapters.save(wrapped, tmp_path / "bin", safe_serialization=False)
    for path in pickled, file().parent:
        torch.testing.assert_close(changes(path, base()), expected_changes(wrapped))


def test_an_adapter_for_the_bare_decoder(made, base, tmp_path):
    model = made("llama3").model.model
    wrapped = adapters.attach(model, target_modules=["q_proj"])
    found = changes(adapters.save(wrapped, tmp_path), base())
    assert torch.allclose(found[Q], expected_changes(wrapped)[Q[6:]], atol=1e-6)


def test_a_repository_is_fetched_once(made, base, monkeypatch):
    assert "nor does the hub give it" in refusal("org/absent", base())  # it is offline
    hub = mock.Mock(**{"snapshot_download.return_value": made("llama3").saved})
    monkeypatch.setattr(loading, "hf_api", lambda: hub)
    assert Q in load("org/adapter", base()) and Q in load("org/adapter", base())
    hub.snapshot_download.assert_called_once_with("org/adapter")


def pair(name, outputs=192, inputs=128, rank=4, ends=(".lora_a", ".lora_b")):
    a, b = np.ones((rank, inputs), "f"), np.ones((outputs, rank), "f")
    return {name + ends[0]: a, name + ends[1]: b}


def peft_pair(module, *sizes):
    ends = ".lora_A.weight", ".lora_B.weight"
    arrays = pair(f"base_model.model.{module}", *sizes, ends=ends)
    return {key: torch.from_numpy(values) for key, values in arrays.items()}


@pytest.mark.parametrize(
    "keys, tensors, message",
    [
        ({"general.type": None}, {}, "is model, so it is no adapter"),
        ({"adapter.type": "control_vector"}, {}, "control_vector, not lora"),
        ({"general.architecture": "qwen2"}, {}, "architecture qwen2.*is a llama"),
        ({"general.architecture": "gemma3"}, {}, "architecture gemma3"),
        ({"adapter.alora.invocation_tokens": [5, 6]}, {}, "aLoRA"),
        ({"adapter.lora.shift": 1}, {}, "unknown keys adapter.lora.shift"),
        ({"adapter.lora.alpha": float("nan")}, {}, "alpha is nan"),
        ({}, {"blk.0.attn_norm.weight": np.ones(128)}, "no LoRA factors.*attn_norm"),
        ({}, {f"{FILE_Q}.lora_b": None}, "one of the two factors for blk.0.attn_q"),
        ({}, pair("blk.0.ffn_up_exps.weight"), "routed experts.*ffn_up_exps.*Merge"),
        ({}, pair("blk.0.ffn_gate_inp.weight"), "their router.*ffn_gate_inp"),
        ({}, pair("blk.2.attn_q.weight"), "blk.2.attn_q, but the model has no such"),
        ({}, pair("blk.0.attn_k_b.weight"), "attn_k_b, but the model has no such"),
        ({}, pair("lm_head.weight"), "lm_head, but the model has no such"),
        ({}, pair(FILE_Q, outputs=96), r"\[96, 4\].*matrix is \[192, 128\]"),
        ({}, pair(FILE_Q, inputs=64), r"\[4, 64\].*that the adapter was trained on"),
        ({}, pair(FILE_Q, rank=20), "rank, 20,.*--max-lora-rank 32"),
        ({}, pair("output.weight", 709), "--enable-lora-embedding-modules"),
        ({}, {f"{FILE_Q}.lora_a": np.full((4, 128), np.nan)}, "q_proj are NaN"),
    ],
)
def test_a_faulty_file_is_refused(base, file, keys, tensors, message):
    with pytest.raises(GGUFError, match=f"lora.gguf: .*{message}"):
        load(str(file(keys, tensors)), base())


@pytest.mark.parametrize(
    "tensors, message",
    [
        ({"attn_v_b.weight.lora_a": np.arange(8192.0).reshape(4, 4, 512)}, "each head"),
        ({"attn_v_b.weight.lora_b": np.ones((2, 64, 4))}, "do not fit"),
        ({"attn_k_b.weight.lora_b": np.ones((1, 256, 4))}, "trained on"),
        (pair("attn_kv_b.weight", 384, 512), "twice"),
    ],
)
def test_faulty_halves_of_kv_b_are_refused(base, file, tensors, message):
    tensors = {f"blk.0.{key}": values for key, values in tensors.items()}
    assert message in refusal(file({}, tensors, "glm5", halves=True), base("glm5"))


@pytest.mark.parametrize(
    "config, tensors, message",
    [
        ({"peft_type": "IA3"}, {}, "IA3, not LORA"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"alora_invocation_tokens": [1]}, {}, "aLoRA"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"lora_alpha": "six"}, {}, "does not describe a LoRA"),
        ({"r": 8}, {}, "the rank 8, but the weights"),
        ({"rank_pattern": {"(": 4}}, {}, "rank_pattern or alpha_pattern is faulty"),
        ({}, {f"{PEFT_Q}.base_layer.bias": torch.ones(192)}, "no LoRA factors"),
        ({}, {f"{PEFT_Q}.lora_A.weight": None}, "only one of the two"),
        ({}, peft_pair("model.layers.0.mlp.experts.3.up_proj"), "routed experts"),
        ({}, peft_pair("model.layers.2.mlp.up_proj"), "no such matrix"),
        ({}, peft_pair("model.layers.0.self_attn.qkv_proj"), "no such matrix"),
        ({}, peft_pair(Q, 128), "matrix is [192, 128]"),
    ],
)
def test_a_faulty_folder_is_refused(base, folder, config, tensors, message):
    assert message in refusal(folder(config, tensors), base())


def test_experts_as_peft_adapts_them_are_refused(made, base, tmp_path):
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    wrapped = adapters.attach(made("glm4moe").model, **options)
    assert "routed experts" in refusal(
        adapters.save(wrapped, tmp_path), base("glm4moe")
    )


def test_the_options_of_the_engine_limit_an_adapter(base, folder):
    path = folder(tensors={f"{PEFT_Q}.lora_A.weight": torch.full((4, 128), 1e6)})
    assert "Start with --dtype bfloat16" in refusal(path, base(dtype="float16"))
    few = base(lora_target_modules="q_proj gate_up_proj")
    assert "Add down_proj o_proj to --lora-target-modules" in refusal(path, few)


@pytest.mark.parametrize("name", ["adapter_config.json", WEIGHTS])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"version https://git-lfs"])
def test_a_damaged_folder_is_refused(base, folder, name, content):
    path = folder()
    (path / name).unlink()
    if content is not None:
        (path / name).write_bytes(content)
    assert name in refusal(path, base())


def test_what_is_no_single_adapter_is_refused(made, base, file, tmp_path):
    assert "no such adapter" in refusal(tmp_path / "absent", base())
    assert "Name its folder" in refusal(made("llama3").saved / WEIGHTS, base())
    assert "it is no adapter" in refusal(made("llama3").path, base())
    (short := tmp_path / "short.gguf").write_bytes(file().read_bytes()[:-100])
    assert "cut short" in refusal(short, base())
    assert "2 GGUF files" in refusal(tmp_path, base())
