# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keys that no fixture has or lacks: each one is honoured, assumed or refused."""

import json
from dataclasses import replace

import gguf
import pytest

from tests import ordinary
from tests.models import (
    config_folder,
    metadata_of,
    original_config,
    path_of,
    raw_tensors,
    rewrite,
    write,
    write_shards,
)
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.configs.config import read_config
from vllm.transformers_utils.gguf.resolve import resolve
from vllm.transformers_utils.gguf.sources.opening import open_model
from vllm.transformers_utils.gguf.tokenizers import tokenizer


def changed(model, keys):
    """The same model with other metadata. `*` is its architecture; None drops a key."""
    architecture = model.metadata["general.architecture"]
    keys = {key.replace("*", architecture): value for key, value in keys.items()}
    metadata = {k: v for k, v in (model.metadata | keys).items() if v is not None}
    return replace(model, metadata=metadata)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")
    paths = {
        name: ordinary.convert(name, folder / name) for name in ("qwen2", "glm4moe")
    }
    paths |= {n: path_of(n) for n in ("glm52", "deepseek_v2_lite", "deepseek_v3")}
    return {name: open_model(str(path)) for name, path in paths.items()}


@pytest.mark.parametrize(
    "name, key, value, cause",
    [
        ("glm52", "attention.causal", False, "causal is not supported"),
        ("glm52", "attention.temperature_scale", 0.1, "scale is not supported"),
        ("deepseek_v3", "rope.scaling.attn_factor", 2.0, "factor is not supported"),
        ("glm52", "context_length", 2**26 + 1, "is over 67108864"),
        ("qwen2", "rope.dimension_count", 16, "turns 16 of a head's 32 values"),
        ("qwen2", "attention.head_count_kv", 3, "4 heads of size 32 in 3 groups"),
        ("glm4moe", "expert_gating_func", 1, "is softmax, and has to be sigmoid"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(models, name, key, value, cause):
    with pytest.raises(GGUFError, match=cause):
        read_config(changed(models[name], {f"*.{key}": value}))


@pytest.mark.parametrize(
    "name, experts, groups",
    [("deepseek_v3", 256, (8, 4)), ("deepseek_v2_lite", 160, (8, 3))],
)
def test_early_deepseek_files_get_their_published_groups(models, name, experts, groups):
    keys = dict.fromkeys(("*.expert_group_count", "*.expert_group_used_count"))
    config = read_config(changed(models[name], keys | {"*.expert_count": experts}))
    assumed = config.assumptions()
    assert (assumed["n_group"], assumed["topk_group"]) == groups


@pytest.mark.parametrize("tokens, scoring", [(154_880, "sigmoid"), (709, "softmax")])
def test_an_early_glm_labelled_deepseek2_routes_by_sigmoid(models, tokens, scoring):
    model = changed(models["deepseek_v3"], {"*.expert_gating_func": None})
    table = replace(model.tensors["token_embd.weight"], shape=(tokens, 256))
    model = replace(model, tensors=model.tensors | {table.name: table})
    assert read_config(model).assumptions()["scoring_func"] == scoring


def test_the_early_key_for_linear_rope(models):
    config = read_config(changed(models["qwen2"], {"*.rope.scale_linear": 4.0}))
    assert config.values["rope_parameters"] == ordinary.LINEAR


@pytest.mark.parametrize("nested", [False, True])
def test_an_original_config_with_a_period_settles_which_layers_select(tmp_path, nested):
    path = rewrite(
        "glm52", tmp_path / "m.gguf", {"glm-dsa.attention.indexer.types": None}
    )
    stated = resolve(str(path_of("glm52"))).config.values["index_topk_pattern"]
    period = {"index_topk_freq": 4, "index_skip_topk_offset": 2}
    original = original_config("glm52") | {"indexer_types": None} | period
    original.pop("index_topk_pattern", None)
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": original} if nested else original)
    )
    config = resolve(str(path), str(tmp_path)).config
    assert config.values["index_topk_pattern"] == stated == "FFSS"
    assert "index_topk_pattern" not in config.assumptions()


def test_valid_sampling_keys_are_defaults_and_the_original_overrides_them(tmp_path):
    keys = {"temp": 0.5, "top_k": 40, "top_p": 7.0}
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    path = str(rewrite("glm52", tmp_path / "m.gguf", keys))
    found = resolve(path).generation
    assert (found["temperature"], found["top_k"]) == (0.5, 40) and "top_p" not in found
    original = config_folder(tmp_path / "hf", "glm52")
    (original / "generation_config.json").write_text('{"temperature": 0.25}')
    found = resolve(path, str(original)).generation
    assert (found["temperature"], found["top_k"]) == (0.25, 40)


@pytest.mark.parametrize("kind, stops", [("NORMAL", False), ("CONTROL", True)])
def test_an_ordinary_token_spelled_like_a_stop_does_not_stop(models, kind, stops):
    metadata = models["qwen2"].metadata
    tokens, kinds = (metadata[f"tokenizer.ggml.{k}"] for k in ("tokens", "token_type"))
    keys = {
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*tokens, "</s>"],
        "tokenizer.ggml.token_type": [*kinds, int(gguf.TokenType[kind])],
    }
    found = tokenizer.stop_token_ids(changed(models["qwen2"], keys))
    assert (len(tokens) in found) == stops


@pytest.mark.parametrize(
    "pre, keys, framing",
    [
        ("qwen2", {"add_bos_token": True}, ["bos"]),
        ("llama-bpe", {"add_bos_token": False}, []),
        ("llama-bpe", {"add_eos_token": True}, ["bos", "eos"]),
    ],
)
def test_the_file_says_which_tokens_frame_a_text(models, pre, keys, framing):
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"pre": pre}).items()}
    model = changed(models["qwen2"], keys)
    expected = [model.metadata[f"tokenizer.ggml.{role}_token_id"] for role in framing]
    assert tokenizer.build_tokenizer(model).encode("").ids == expected


def test_more_tokens_than_embeddings(models):
    model = models["glm52"]
    table = replace(model.tensors["token_embd.weight"], shape=(700, 256))
    with pytest.raises(GGUFError, match="709 tokens and 700 embeddings"):
        tokenizer.build_tokenizer(replace(model, tensors={table.name: table}))


def test_another_tokenizer_may_not_lack_ordinary_tokens(models):
    some = dict(list(tokenizer.vocabulary_of(models["glm52"]).items())[:300])
    with pytest.raises(GGUFError, match="it has 300 tokens, and the file"):
        tokenizer.check_vocabulary(models["glm52"], some, "other")


@pytest.mark.parametrize(
    "keys, dropped, cause",
    [
        ({"general.name": "Another"}, 0, "their keys general.name differ"),
        ({}, 1, r"expects \d+ tensors in all, but the shards hold"),
    ],
)
def test_a_later_shard_that_does_not_fit_the_first(tmp_path, keys, dropped, cause):
    metadata, tensors = (
        metadata_of("glm52") | {"general.name": "One"},
        raw_tensors("glm52"),
    )
    first, second = write_shards(tmp_path, "m", metadata, [{}, tensors])
    keys = keys | {"split.no": 1, "split.count": 2}
    write(second, keys, dict(list(tensors.items())[dropped:]))
    with pytest.raises(GGUFError, match=cause):
        open_model(str(first))


def test_a_huge_value_is_not_quoted_whole(models):
    with pytest.raises(GGUFError, match="is not supported") as caught:
        read_config(changed(models["glm52"], {"general.architecture": "x" * 10**6}))
    assert len(str(caught.value)) < 10_000
