# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Models with ordinary attention: their configs, packed rows, ranks and tokenizers."""

import io
import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece

from tests import ordinary
from tests.loader.packed import unpacked
from tests.loader.ranks import rank_model
from tests.models import FIXTURES, ROOT, import_model_classes, path_of, rewrite, write
from vllm.entrypoints.cli.gguf import run_early
from vllm.model_executor.model_loader import get_model_loader, gguf_reader
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import get_tokenizer
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.resolve import resolve, resolve_tokenizer

Q8_0 = gguf.GGMLQuantizationType.Q8_0
pytestmark = pytest.mark.xdist_group("ordinary")


@pytest.fixture(scope="module", autouse=True)
def model_classes():
    import_model_classes()


@pytest.mark.parametrize("name", ordinary.MODELS)
def test_the_original_config_agrees_with_its_file_only(tmp_path, name):
    path = str(ordinary.convert(name, tmp_path / "m.gguf"))
    config = ordinary.build(name).config
    config.save_pretrained(tmp_path / "hf")
    assert (
        resolve(path, str(tmp_path / "hf")).config.values == resolve(path).config.values
    )
    config.num_key_value_heads = 4
    config.save_pretrained(tmp_path / "hf")
    with pytest.raises(GGUFError, match="num_key_value_heads is 4 there"):
        resolve(path, str(tmp_path / "hf"))


@pytest.mark.parametrize("fused", [False, True])
def test_packed_heads_are_put_back_in_order(configure, tmp_path, monkeypatch, fused):
    """Four ranks share two key-value heads, and chunks end inside a head."""
    monkeypatch.setattr(gguf_reader, "_CHUNK_BYTES", 1)
    original = ordinary.build("llama3")
    metadata, tensors = ordinary.contents("llama3", original)
    parts = {x: tensors.pop(f"blk.1.attn_{x}.weight") for x in "qkv"}
    if fused:
        parts = {"qkv": np.concatenate(list(parts.values()))}
    for x, values in parts.items():
        tensors[f"blk.1.attn_{x}.weight"] = gguf.quantize(values, Q8_0), Q8_0
    config = configure(
        write(tmp_path / "m.gguf", metadata, tensors), tensor_parallel_size=4
    )
    for rank in range(4):
        with rank_model(config, rank, "cpu") as model:
            get_model_loader(config.load_config).load_weights(
                model, config.model_config
            )
        loaded = unpacked(model.model.layers[1].self_attn.qkv_proj)
        for x, head, rows in zip(
            "qkv", (rank, rank // 2, rank // 2), loaded, strict=True
        ):
            weight = original.state_dict()[f"model.layers.1.self_attn.{x}_proj.weight"]
            blocks = gguf.quantize(weight[48 * head :][:48].numpy(), Q8_0)
            assert np.array_equal(rows, gguf.dequantize(blocks, Q8_0))


@pytest.mark.parametrize("name", ["qwen2", "granitemoe", "glm4moe"])
def test_plan_counts_what_a_rank_holds(configure, tmp_path, capsys, name):
    path = ordinary.convert(name, tmp_path / "m.gguf")
    run_early(["gguf", "plan", str(path), "--gpu", "h100", "-tp", "2", "--json"])
    report = json.loads(capsys.readouterr().out)
    config = configure(path, tensor_parallel_size=2)
    with rank_model(config, 0, "cpu") as model:
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    held = sum({p.data_ptr(): p.nbytes for p in model.parameters()}.values())
    assert report["weight_bytes_per_gpu"] == pytest.approx(held, rel=0.005)
    head = config.model_config.get_head_size()
    assert report["fits"] and report["cache_bytes_per_token"] == 2 * 2 * head * 2


@pytest.mark.parametrize(
    "option, cause",
    [
        ({"tensor_parallel_size": 3}, "its 4 attention heads.*1, 2, 4"),
        ({"enable_expert_parallel": True}, "no experts. Drop --enable-expert"),
        ({"kv_cache_dtype": "fp8"}, "cannot use a cache of type fp8"),
    ],
)
def test_options_that_cannot_work(configure, tmp_path, option, cause):
    with pytest.raises(GGUFError, match=cause):
        configure(ordinary.convert("qwen3", tmp_path / "m.gguf"), **option)


def test_llama_3_scaling_is_recovered_or_refused(tmp_path):
    path = str(ordinary.convert("llama3", tmp_path / "m.gguf"))
    scaled = {"low_freq_factor": 128, "high_freq_factor": 512}
    scaled["original_max_position_embeddings"] = 128 * 64
    assert (
        resolve(path).config.values["rope_parameters"] == ordinary.LLAMA3_ROPE | scaled
    )
    ordinary.convert("llama3", path, tensors={"rope_freqs.weight": np.arange(1, 25)})
    with pytest.raises(GGUFError, match="does not follow Llama 3's RoPE scaling"):
        resolve(path)


@pytest.mark.parametrize(
    "name, pieces, start",
    [
        ("llama-bpe", "We|'LL| pay| |123|45|/camelCase|.\n\n| | x", [696]),
        ("dbrx", "We|'LL| pay| |123|45|/camelCase|.\n\n| | x", []),
        ("qwen2", "We|'LL| pay| |1|2|3|4|5|/camelCase|.\n\n| | x", []),
        ("smollm", "We|'|LL| pay| |1|2|3|4|5|/|camelCase|.|\n\n | x", []),
        ("refact", "We|'|LL| pay| |1|2|3|4|5|/|camelCase|.|\n\n | x", []),
        ("gpt-2", "We|'|LL| pay| 12345|/|camelCase|.|\n\n | x", []),
        ("tekken", "We|'LL| pay| |1|2|3|4|5|/camel|Case|.\n\n| | x", [696]),
    ],
)
def test_pre_tokenizers(tmp_path, name, pieces, start):
    path = ordinary.convert("qwen2", tmp_path / "m.gguf", {"tokenizer.ggml.pre": name})
    tokenizer, text = get_tokenizer(str(path)), pieces.replace("|", "")
    spans = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[slice(*span)] for _, span in spans) == pieces
    assert tokenizer.encode("") == start


@pytest.mark.parametrize("leading_space", [True, False])
def test_sentence_piece_equals_its_own_library(tmp_path, leading_space):
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=leading_space,
        num_threads=1,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    kinds = [
        gguf.TokenType[n] for n in ("UNKNOWN", "CONTROL", "CONTROL", *["BYTE"] * 256)
    ]
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": trained.id_to_piece(list(range(700))),
        "scores": trained.get_score(list(range(700))),
        "token_type": [*map(int, kinds), *[1] * (700 - len(kinds))],
        "add_space_prefix": None if leading_space else False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    gone = ("merges", *(f"{r}_token_id" for r in ("eot", "eom", "unknown", "padding")))
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | dict.fromkeys(gone)).items()}
    tokenizer = get_tokenizer(
        str(write(tmp_path / "m.gguf", {"general.architecture": "llama"} | keys, {}))
    )
    cases = json.loads((FIXTURES / "glm5/tokenizer_cases.json").read_text("utf-8"))
    for text in [(ROOT / "LICENSE").read_text(), *(c["text"] for c in cases["texts"])]:
        ids = tokenizer.encode(text)
        assert ids == [1, *trained.encode(text)], text
        assert tokenizer.decode(ids[1:]) == text


def test_a_tokenizer_without_a_template_takes_the_files(configure, tmp_path):
    folder = shutil.copytree(resolve_tokenizer(path_of("glm52")), tmp_path / "hf")
    path = rewrite("glm52", tmp_path / "m.gguf", {"tokenizer.chat_template": "ours"})
    config = configure(path, tokenizer=str(folder)).model_config

    def template():
        tokenizer = get_tokenizer(config.tokenizer)
        return resolve_chat_template(tokenizer, None, [{}], model_config=config)

    assert template().startswith("[gMASK]")
    (folder / "chat_template.jinja").unlink()
    assert template() == "ours"
