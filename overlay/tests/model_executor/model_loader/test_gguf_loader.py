# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A GLM-5 GGUF file gives its own config, tokenizer and weights."""

import importlib.metadata

import pytest

from tests.models import tiny_glm_dsa as tiny
from tests.models import tiny_glm_gguf
from vllm.config import ModelConfig
from vllm.plugins import DEFAULT_PLUGINS_GROUP, load_plugins_by_group
from vllm.tokenizers import get_tokenizer

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


@pytest.fixture
def reference(path):
    return tiny_glm_gguf.write(path)


def test_the_config_comes_from_the_file(path, reference):
    config = ModelConfig(str(path))
    assert config.architectures == ["GlmMoeDsaForCausalLM"]
    assert config.quantization == "gguf"
    for name in ("vocab_size", "kv_lora_rank", "qk_nope_head_dim", "index_topk"):
        assert getattr(config.hf_config, name) == getattr(reference.config, name)


def test_the_tokenizer_comes_from_the_file(path, reference):
    tokenizer = get_tokenizer(str(path))
    expected = [tiny_glm_gguf.TOKENS.index(token) for token in ("hi", "!")]
    assert tokenizer.encode("hi!") == expected
    assert tokenizer.eos_token_id == tiny_glm_gguf.TOKENS.index("<|endoftext|>")


def test_packed_weights_give_the_logits_of_transformers(path, reference):
    with tiny.one_worker(path) as config:
        model = tiny.load(config)
        hidden_states = tiny.prefill(model, config)
        tiny.assert_logits(model, hidden_states, tiny.expected_logits(reference))


def test_a_file_that_is_cut_short_is_named(path, reference):
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(Exception, match=r"tiny\.gguf: .*cut short"):
        ModelConfig(str(path))


def test_the_gguf_plugin_is_left_unloaded(monkeypatch, tmp_path):
    (tmp_path / "vllm_gguf_plugin.py").write_text("def register(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    installed = [
        importlib.metadata.EntryPoint(name, target, DEFAULT_PLUGINS_GROUP)
        for name, target in [("gguf", "vllm_gguf_plugin:register"), ("b", "os:getpid")]
    ]
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: installed)
    assert list(load_plugins_by_group(DEFAULT_PLUGINS_GROUP)) == ["b"]
