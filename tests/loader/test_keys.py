# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The table of keys says the truth, and lets published files through."""

import contextlib
import json
import logging
from dataclasses import replace
from unittest import mock

import pytest

from tests import ordinary
from tests.loader.test_rare_keys import changed
from tests.models import NAMES, config_folder, path_of, rewrite
from vllm.config import ModelConfig
from vllm.entrypoints.cli.gguf.main import main
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.configs import keys
from vllm.transformers_utils.gguf.configs.config import read_config
from vllm.transformers_utils.gguf.configs.keys import Fate
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.resolve import _resolve, resolve
from vllm.transformers_utils.gguf.sources.opening import open_model
from vllm.transformers_utils.gguf.tokenizers.tokenizer import tokenizer_files

YARN = {
    "*.rope.scaling.type": "yarn",
    "*.rope.scaling.factor": 4.0,
    "*.rope.scaling.original_context_length": 128,
}
# Each leads the readers down other branches.
VARIANTS = [
    {},
    YARN | {"*.pooling_type": 3, "*.expert_group_count": 1},
    {"*.attention.causal": False},
    {"tokenizer.ggml.eos_token_ids": [695]},
    {"*.attention.key_length_mla": None, "*.attention.value_length_mla": None},
    {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 709},
]
# These are read before there is a model: see test_layouts.py and test_other_files.py.
OF_THE_HEADER = {"general.alignment", "general.type"}
OF_THE_HEADER |= {"split.no", "split.count", "split.tensors.count"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    paths = {name: ordinary.convert(name, folder / name) for name in ordinary.MODELS}
    paths |= {name: path_of(name) for name in NAMES}
    return {name: open_model(str(path)) for name, path in paths.items()}


def read_and_used(model):
    """The keys that the readers ask for, and those that the table calls used."""
    architecture, read, used = model.metadata["general.architecture"], set(), set()
    listed = [key for row in keys.TABLE for key in row.keys.split() if "*" not in key]
    listed = [architecture * key.startswith(".") + key for key in listed]
    find = GGUFModel.find

    def watched(self, key, kind):
        read.add(key.format(arch=architecture))
        return find(self, key, kind)

    for variant in VARIANTS:
        with (
            mock.patch.object(GGUFModel, "find", watched),
            contextlib.suppress(GGUFError),  # not every variant fits every model
        ):
            config = _resolve(varied := changed(model, variant), None).config.values
            fates = {key: keys.row_of(key, architecture, config).fate for key in listed}
            used |= {key for key, fate in fates.items() if fate is Fate.USED}
            tokenizer_files(varied)
    return [{key.removeprefix(architecture) for key in found} for found in (read, used)]


def test_the_used_keys_are_those_that_are_read(models):
    all_read, all_used = set(), set()
    for name, model in models.items():
        read, used = read_and_used(model)
        assert used - read == OF_THE_HEADER, name
        all_read, all_used = all_read | read, all_used | used
    assert all_read == all_used - OF_THE_HEADER
    rows = (row for row in keys.TABLE if row.fate is Fate.USED)
    assert all_used == {key for row in rows for key in row.keys.split()}


def loud(config):
    return {
        k: s.fate for k, s in config.skipped_keys.items() if s.fate != Fate.HARMLESS
    }


PUBLISHED = {
    "Unsloth and bartowski": {
        "general.quantized_by": "Unsloth",
        "general.base_model.0.repo_url": "https://example.org",
        "general.tags": ["unsloth"],
        "general.file_type": 15,
        "quantize.imatrix.entries_count": 720,
        "*.vocab_size": 709,
        "tokenizer.chat_templates": ["rag"],
        "tokenizer.chat_template.rag": "text",
    },
    "mradermacher": {"mradermacher.convert_type": "hf", "nico.note": "x", "plain": 1},
    "Ollama": {
        "general.parameter_count": 1000,
        "*.attention.head_dim": 32,
        "*.attention.layer_norm_epsilon": 1e-5,
        "*.rope.mrope_section": [16, 24, 24],
        "tokenizer.ggml.add_padding_token": False,
        "tokenizer.ggml.add_unknown_token": False,
    },
    "early converters": {
        "*.tensor_data_layout": "Meta AI original pth",
        "*.rope.scaling.finetuned": True,
        "tokenizer.ggml.seperator_token_id": 3,
    },
    "neutral values": {
        "*.attention.causal": True,
        "*.attention.clamp_kqv": 0.0,
        "*.attention.rope_pattern": [True, True],
        "*.attention.sliding_window": 0,
        "*.expert_shared_feed_forward_length": 0,
        "*.final_logit_softcapping": 0.0,
        "*.hidden_activation": "silu",
        "*.pooling_type": 0,
        "*.rope.scaling.attn_factor": 1.0,
        "*.rope.scaling.yarn_ext_factor": -1.0,
        "*.rope.scaling.yarn_truncate": True,
        "general.sampling.mirostat": 0,
        "general.sampling.mirostat_tau": 5.0,
    },
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_published_keys_change_nothing_and_do_not_nag(models, source):
    for name, model in models.items():
        config = read_config(changed(model, PUBLISHED[source]))
        assert (config.values, loud(config)) == (read_config(model).values, {}), name


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("glm52", "*.attention.novelty", 3),
        ("glm52", "*.attention.indexer.block_size", 4),
        ("glm52", "*.swiglu_clamp_exp", [0.0, 7.0]),
        ("glm52", "prism.hadamard.version", 1),
        ("deepseek_v3", "*.rope.scaling.yarn_truncate", False),
        ("llama3", "*.attention.rope_pattern", [True, False]),
        ("llama3", "*.final_logit_softcapping", 30.0),
        ("llama3", "*.logit_scale", 8.0),
        ("qwen2", "*.attention.scale", 0.5),
        ("qwen2", "*.hidden_activation", "gelu"),
        ("qwen3", "*.classifier_free_guidance", True),
        ("qwen3", "*.embedding_length_out", 64),
        ("qwen3", "*.pooling_type", 4),
        ("qwen3moe", "*.attention.causal", False),
        ("qwen3moe", "*.expert_gating_func", 2),
        ("mixtral", "*.expert_weights_norm", False),
    ],
)
def test_a_refusal_names_the_setting_that_lifts_it(
    models, monkeypatch, name, key, value
):
    model = changed(models[name], {key: value})
    key = key.replace("*", model.metadata["general.architecture"])
    with pytest.raises(GGUFError, match=f"its {key} is not supported") as caught:
        read_config(model)
    monkeypatch.setenv(*caught.value.remedy.split()[-1].split("="))
    config = read_config(model)
    assert config.values == read_config(models[name]).values
    assert loud(config) == {key: Fate.NOTED}


def test_a_scale_that_equals_the_usual_one_is_neutral(models):
    model = changed(models["qwen2"], {"*.attention.scale": 0.17677669})
    assert loud(read_config(model)) == {}


def test_the_log_and_check_name_what_is_skipped(log, capsys, tmp_path):
    levels = {
        "glm-dsa.attention.sliding_window": logging.INFO,
        "general.sampling.mirostat": logging.INFO,
        "general.sampling.top_p": logging.INFO,
        "general.sampling.novelty": logging.WARNING,
        "tokenizer.ggml.novelty": logging.WARNING,
        "quantize.imatrix.chunks_count": None,
    }
    values = dict.fromkeys(levels, 2) | {"glm-dsa.novelty": 0}
    levels["glm-dsa.novelty"] = logging.WARNING
    log.set_level(logging.INFO, "vllm")
    ModelConfig(str(path := rewrite("glm52", tmp_path / "m.gguf", values)))
    for key, level in levels.items():
        found = {record.levelno for record in log.records if key in record.getMessage()}
        assert found == {level} - {None}, key
    capsys.readouterr()
    main(["check", str(path), "--json"])
    skipped = json.loads(capsys.readouterr().out)["skipped_keys"]
    assert skipped["general.sampling.mirostat"] == "vLLM has no such sampler"
    assert levels.keys() - skipped.keys() == {"quantize.imatrix.chunks_count"}
    assert "describes" in skipped["quantize.*"]


def test_what_ollama_omits_or_names_otherwise(models):
    ollama = {
        "*.expert_weights_norm": None,
        "*.norm_top_k_prob": False,
        "*.expert_feed_forward_length": None,
    }
    ollama |= YARN | {"*.rope.scaling.original_context_length": None}
    config = read_config(changed(models["qwen3moe"], ollama))
    assert config.values["norm_topk_prob"] is False
    assert config.values["moe_intermediate_size"] == 192 // 2
    assert config.assumptions()["original_max_position_embeddings"] == 512
    granite = read_config(changed(models["granitemoe"], {"*.attention.scale": None}))
    assert granite.values["attention_multiplier"] == 32**-0.5


def test_latent_attention_refuses_a_factor_without_a_type(models):
    with pytest.raises(GGUFError, match="RoPE scaling, linear, is not supported"):
        read_config(changed(models["glm52"], {"*.rope.scaling.factor": 2.0}))


@pytest.mark.parametrize(
    "stated, expected, noted",
    [
        (
            {"penalty_repeat": 1.05, "min_p": 0.05, "temp": 0.6, "top_p": 0.95},
            {"repetition_penalty": 1.05, "min_p": 0.05, "temperature": 0.6}
            | {"top_p": 0.95},
            [],
        ),
        ({"temp": -1.0, "top_k": -5}, {"temperature": 0, "top_k": 0}, []),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}, []),
        (
            {"penalty_repeat": 1.5, "penalty_last_n": 64},
            {"repetition_penalty": 1.5},
            ["penalty_last_n"],
        ),
        ({"penalty_repeat": 0.0, "min_p": 2.0}, {}, ["min_p", "penalty_repeat"]),
    ],
)
def test_sampling_keys_become_the_defaults(
    configure, tmp_path, stated, expected, noted
):
    stated = {f"general.sampling.{key}": value for key, value in stated.items()}
    path = rewrite("glm52", tmp_path / "m.gguf", stated)
    assert configure(path).model_config.get_diff_sampling_param() == expected
    assert [key.split(".")[-1] for key in loud(resolve(str(path)).config)] == noted


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"temperature": "0,6"}', "'0,6' for temperature"),
        ('{"top_p": 95}', "95 for top_p"),
        ('{"eos_token_id": ["7"]}', r"\['7'\] for eos_token_id"),
        ('[{"temperature": 0.5}]', "generation_config.json cannot be read"),
    ],
)
def test_a_bad_generation_config_is_refused(tmp_path, text, cause):
    (config_folder(tmp_path, "glm52") / "generation_config.json").write_text(text)
    with pytest.raises(GGUFError, match=cause):
        resolve(str(path_of("glm52")), str(tmp_path))


def test_a_generation_config_may_have_nulls_and_whole_floats(tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf", {"general.sampling.temp": 0.5})
    text = '\ufeff{"temperature": null, "top_k": 20.0, "eos_token_id": 7.0}'
    folder = config_folder(tmp_path / "hf", "glm52")
    (folder / "generation_config.json").write_text(text, "utf-8")
    found = resolve(str(path), str(folder)).generation
    found = [found["temperature"], found["top_k"], found["eos_token_id"][-1]]
    assert json.dumps(found) == "[0.5, 20, 7]"


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"index_share_for_mtp_iteration": "false"}, "'false' is not of type bool"),
        ({"scoring_func": "Sigmoid"}, "'Sigmoid', is not softmax or sigmoid"),
        ({"n_group": 0}, "of 0 groups"),
        ({"indexer_types": ["full"]}, "F does not give each of 4 layers a top-k"),
        ({"hidden_size": "256"}, "hidden_size is '256' there and 256 in the file"),
    ],
)
def test_a_bad_value_in_the_original_config_is_named(tmp_path, change, cause):
    omitted = ("expert_gating_func", "expert_group_count", "attention.indexer.types")
    omitted = {f"glm-dsa.{key}": None for key in omitted}
    path = rewrite("glm52", tmp_path / "m.gguf", omitted)
    with pytest.raises(GGUFError, match=cause):
        resolve(str(path), str(config_folder(tmp_path / "hf", "glm52", **change)))


def test_a_long_list_of_unknown_keys_gives_a_short_message(models):
    model = models["glm52"]
    unknown = {f"glm-dsa.key_{number}": 1 for number in range(5000)}
    with pytest.raises(GGUFError, match="and 4991 more") as caught:
        read_config(replace(model, metadata=model.metadata | unknown))
    assert len(str(caught.value)) < 2000
