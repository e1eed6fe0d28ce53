# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Config, tokenizer and stop tokens: from the file alone, or with options."""

import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

from tests.models import (
    FIXTURES,
    FP8,
    NAMES,
    config_folder,
    original_config,
    path_of,
    raw_tensors,
    rewrite,
    shards,
)
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import get_tokenizer
from vllm.transformers_utils.config import maybe_override_with_speculators
from vllm.transformers_utils.gguf import GGUFError, is_gguf_reference
from vllm.transformers_utils.gguf.planning.plan import UNUSED_INDEXER
from vllm.transformers_utils.gguf.resolve import (
    resolve,
    resolve_model_config,
    resolve_tokenizer,
)

# What no GGUF file states, or what differs on purpose.
NOT_FROM_THE_FILE = {
    *("attention_bias", "moe_layer_freq", "pad_token_id", "rope_interleave"),
    *("bos_token_id", "eos_token_id", "indexer_types", "architectures", "model_type"),
}


@pytest.mark.parametrize("name", NAMES)
def test_the_config_is_the_one_that_the_file_was_converted_from(name):
    values = resolve(str(path_of(name))).config.values
    expected = {
        k: v for k, v in original_config(name).items() if k not in NOT_FROM_THE_FILE
    }
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize("name", NAMES)
def test_tokens_equal_those_of_llama_cpp(name):
    cases = json.loads((FIXTURES / name / "tokenizer_cases.json").read_text("utf-8"))
    tokenizer = get_tokenizer(str(path_of(name)))
    for case in cases["texts"]:
        assert tokenizer.encode(case["text"]) == case["ids"], case["text"]
        plain = tokenizer.encode(case["text"], add_special_tokens=False)
        assert tokenizer.decode(plain, skip_special_tokens=False) == case["text"]
    stops = resolve(str(path_of(name))).generation["eos_token_id"]
    assert sorted(stops) == cases["stop_ids"]


def test_kimi_splits_at_case_and_at_han(tmp_path):
    path = rewrite(
        "deepseek_v3", tmp_path / "k.gguf", {"tokenizer.ggml.pre": "kimi-k2"}
    )
    splitter = get_tokenizer(str(path)).backend_tokenizer.pre_tokenizer
    text = "camelCase's 模型abc1234"
    pieces = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
    assert pieces == ["camel", "Case's", " ", "模型", "abc", "123", "4"]


@pytest.fixture
def transformers_sees_no_gguf(monkeypatch):
    seen, original = [], transformers.PreTrainedConfig.get_config_dict.__func__

    def spy(cls, name, **options):
        seen.append(name)
        return original(cls, name, **options)

    monkeypatch.setattr(
        transformers.PreTrainedConfig, "get_config_dict", classmethod(spy)
    )
    yield seen
    assert not [name for name in seen if is_gguf_reference(name)]


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize("reference", [*shards("glm5")[:2], FIXTURES / "glm5"])
def test_no_reference_reaches_transformers(
    configure, transformers_sees_no_gguf, tmp_path, reference, with_config
):
    options = (
        {"hf_config_path": str(config_folder(tmp_path, "glm5"))} if with_config else {}
    )
    model = configure(reference, **options).model_config
    assert model.hf_config.model_type == "glm_moe_dsa"
    assert model.model_weights == model.served_model_name == str(reference)
    assert transformers_sees_no_gguf


@pytest.mark.parametrize(
    "reference", ["org/repo:Q4_K_M", "org/repo/file.gguf", "gone.GGUF"]
)
def test_a_reference_to_no_file_is_refused_by_us(transformers_sees_no_gguf, reference):
    assert maybe_override_with_speculators(reference, None, False)[0] == reference
    with pytest.raises(GGUFError, match="no such file"):
        ModelConfig(model=reference)


def test_the_users_command_line(tmp_path, monkeypatch, transformers_sees_no_gguf):
    hub = config_folder(tmp_path / "zai-org/GLM-5", "glm5", quantization_config=FP8)
    shutil.copytree(resolve_tokenizer(path_of("glm5")), hub, dirs_exist_ok=True)
    (hub / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.9}')
    rewrite("glm5", tmp_path / "GLM-5-UD-Q4_K_XL.gguf")
    monkeypatch.chdir(tmp_path)
    arguments = EngineArgs(
        model="GLM-5-UD-Q4_K_XL.gguf",
        hf_config_path="zai-org/GLM-5",
        tokenizer="zai-org/GLM-5",
        trust_remote_code=True,
    )
    for _ in range(2):  # EngineArgs is changed by its first use
        config = arguments.create_engine_config()
        model = config.model_config
        assert (
            config.quant_config.get_name() == config.load_config.load_format == "gguf"
        )
        assert model.hf_config.quantization_config == {"quant_method": "gguf"}
        assert (model.tokenizer, model.served_model_name) == (
            "zai-org/GLM-5",
            "GLM-5-UD-Q4_K_XL.gguf",
        )
        assert model.try_get_generation_config()["eos_token_id"] == [695, 699, 701, 7]
        assert model.get_diff_sampling_param() == {"top_p": 0.9}


@pytest.mark.parametrize("name", NAMES)
def test_each_original_config_agrees_with_its_file(name):
    with_it = resolve(str(path_of(name)), str(FIXTURES / name / "hf"))
    assert with_it.config.values == resolve(str(path_of(name))).config.values


@pytest.mark.parametrize(
    "change, named",
    [
        (
            {"num_experts_per_tok": 8},
            "num_experts_per_tok is 8 there and 3 in the file",
        ),
        ({"rope_parameters": None, "rope_theta": 8e6}, "rope_theta is 8000000.0 there"),
    ],
)
def test_a_config_of_another_model_is_refused(tmp_path, change, named):
    with pytest.raises(GGUFError, match=named):
        resolve(str(path_of("glm5")), str(config_folder(tmp_path, "glm5", **change)))


def test_an_original_config_settles_what_the_file_omits(tmp_path):
    omitted = {f"deepseek2.expert_group_{key}": None for key in ("count", "used_count")}
    path = str(rewrite("deepseek_v3", tmp_path / "early.gguf", omitted))
    assert resolve(path).config.values["n_group"] == 1
    assert resolve(path, str(FIXTURES / "deepseek_v3/hf")).config.values["n_group"] == 4


def test_it_also_settles_yarn_as_kimi_k2_needs(tmp_path):
    omitted = {"deepseek2.rope.scaling.yarn_beta_fast": None}
    path = str(rewrite("deepseek_v3", tmp_path / "early.gguf", omitted))
    assert resolve(path).config.assumptions() == {"beta_fast": 32.0}
    rope = original_config("deepseek_v3")["rope_parameters"] | {"beta_fast": 1.0}
    folder = config_folder(tmp_path / "hf", "deepseek_v3", rope_parameters=rope)
    assert resolve(path, str(folder)).config.values["rope_parameters"] == rope


def test_glm_52_ignores_indexers_copied_into_every_layer(tmp_path):
    copies = {
        name.replace("blk.1.", "blk.3."): tensor
        for name, tensor in raw_tensors("glm52").items()
        if name.startswith("blk.1.indexer")
    }
    copies |= {
        name.replace("blk.3.", "blk.2."): tensor for name, tensor in copies.items()
    }
    unstated = {"glm-dsa.attention.indexer.types": None}
    resolved = resolve(str(rewrite("glm52", tmp_path / "m.gguf", unstated, copies)))
    assert resolved.config.values["index_topk_pattern"] == "FFFS"
    assert sorted(resolved.plan.skipped[UNUSED_INDEXER]) == sorted(
        n for n in copies if ".3." in n
    )


def test_an_unknown_pre_tokenizer_needs_a_tokenizer(configure, tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf", {"tokenizer.ggml.pre": "novel"})
    with pytest.raises(GGUFError, match="novel, is unknown.*--tokenizer"):
        configure(path)
    model = configure(path, tokenizer=str(path_of("glm52"))).model_config
    assert model.tokenizer == resolve_tokenizer(path_of("glm52"))


def test_deepseek_v32_keeps_the_files_chat_template(configure):
    """In the mode "auto", vLLM would use a template of its own for this model."""
    assert configure(path_of("deepseek_v32")).model_config.tokenizer_mode == "hf"


@pytest.mark.parametrize(
    "option, cause",
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "cannot use a cache of type fp8_e5m2"),
        ({"load_format": "safetensors"}, "load format safetensors cannot read it"),
    ],
)
def test_options_that_cannot_work_are_refused_before_loading(configure, option, cause):
    with pytest.raises(GGUFError, match=cause):
        configure(path_of("glm52"), **option)


def test_a_model_that_reads_gguf_itself_is_left_to_upstream(tmp_path):
    original = config_folder(tmp_path, "glm5", architectures=["FlintForCausalLM"])
    arguments = {"model": "m.gguf", "tokenizer": "t", "hf_config_path": str(original)}
    config = SimpleNamespace(**arguments, model_weights="", revision=None)
    resolve_model_config(config)
    assert vars(config).items() >= arguments.items()


def test_the_cache_follows_content_and_may_be_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    path = rewrite("glm52", tmp_path / "m.gguf")
    first = tmp_path / resolve_tokenizer(path)
    (first / "chat_template.jinja").write_text("damaged")
    assert resolve_tokenizer(path) == str(first)
    assert (first / "chat_template.jinja").read_text().startswith("[gMASK]")
    rewrite("glm52", path, {"tokenizer.chat_template": "new"})
    assert (
        tmp_path / resolve_tokenizer(path) / "chat_template.jinja"
    ).read_text() == "new"


def test_a_folder_with_a_config_is_left_to_upstream(tmp_path):
    shutil.copy(path_of("glm52"), tmp_path)
    assert is_gguf_reference(tmp_path)
    assert not is_gguf_reference(config_folder(tmp_path, "glm52"))
