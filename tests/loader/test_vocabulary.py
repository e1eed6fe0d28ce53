# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Defaults of the `tokenizer.*` keys, token types, and tokens known by their text."""

import pytest

from tests.loader.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level,
    model_of,
    pieces,
    tokenizer_of,
)
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.tokenizers.tokenizer import stop_token_ids

LETTERS = {"▁": -3.0, "a": -2.0, "▁a": -1.0}


def split(metadata, text):
    tokenizer = tokenizer_of(metadata)
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


def stops(metadata):
    tokens = metadata["tokenizer.ggml.tokens"]
    return {tokens[index] for index in stop_token_ids(model_of(metadata))}


@pytest.mark.parametrize(
    "keys", [{}, {"bos_token_id": 9999}, {"token_type": None}, {"scores": None}]
)
def test_sentence_piece_has_default_roles_types_and_scores(keys):
    tokenizer = tokenizer_of(pieces(LETTERS, **keys))
    assert tokenizer.encode("a</s>") == [1, 261, 2]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 2)
    assert tokenizer.decode([1, 261, 13, 2], skip_special_tokens=True) == "a\n"


def test_token_11_is_a_default_only_if_it_is_a_control_token():
    metadata = byte_level({}, pre="falcon3", bos_token_id=None, eos_token_id=None)
    assert (split(metadata, "a"), stops(metadata)) == (["a"], {"</s>"})
    metadata["tokenizer.ggml.token_type"][11] = CONTROL
    assert (split(metadata, "a"), stops(metadata)) == ([",", "a"], {",", "</s>"})


@pytest.mark.parametrize(
    "scores, merges, expected",
    [
        ((0.0, 0.0), ["▁ a", "▁ ▁"], ["▁", "▁a"]),
        ((-1000.0, -1000.0), ["▁ a", "▁ ▁"], ["▁", "▁a"]),
        ((0.0, 0.0), ["▁ ▁", "▁ a"], ["▁▁", "a"]),
        ((0.0, 0.0), None, ["▁▁", "a"]),
        ((-1.0, -2.0), ["▁ a", "▁ ▁"], ["▁▁", "a"]),
    ],
)
def test_merges_order_the_pieces_if_the_scores_do_not(scores, merges, expected):
    scored = dict(zip(("▁▁", "▁a", "▁", "a"), scores * 2, strict=True))
    assert split(pieces(scored, merges=merges), " a") == ["<s>", *expected]


def test_without_scores_or_merges_the_lower_id_merges_first():
    scored = dict.fromkeys(("ab", "cd", "abc", "a", "b", "c", "d"), 0.0)
    assert split(pieces(scored, add_space_prefix=False), "abcd")[1:] == ["ab", "cd"]


def test_kimi_needs_no_merges():
    metadata = byte_level({"bc": NORMAL}, pre="kimi-k2", merges=None)
    assert split(metadata, "abcbc") == ["ab", "c", "bc"]


@pytest.mark.parametrize(
    "scheme, expected", [("always", "▁a▁a"), ("first", "▁aa"), ("never", "aa")]
)
def test_where_the_leading_space_goes(scheme, expected):
    metadata = pieces(LETTERS, **{"metaspace.prepend_scheme": scheme})
    assert "".join(split(metadata, "a</s>a")[1::2]) == expected


@pytest.mark.parametrize(
    "key, text, normal",
    [("nfc", "e\u0301", "é"), ("lowercase", "A", "a"), ("strip_accents", "á", "a")],
)
def test_normalizers(key, text, normal):
    asked = {f"normalizer.{key}": True}
    for build, tokens in ((byte_level, {}), (pieces, LETTERS)):
        plain = split(build(tokens), normal)
        assert (
            split(build(tokens, **asked), text) == plain != split(build(tokens), text)
        )


def test_tekken_may_cut_numbers_into_thousands():
    splitter = tokenizer_of(byte_level({}, pre="tekken-num3")).backend_tokenizer
    words = splitter.pre_tokenizer.pre_tokenize_str("1234567")
    assert [word for word, _ in words] == ["1", "234", "567"]


@pytest.mark.parametrize("pre", ["qwen2", "glm4", "deepseek-v3", "kimi-k2"])
def test_stops_are_known_by_their_text_whatever_their_type(pre):
    ends = ("<|file_sep|>", "<|fim_pad|>", "<reponame>", "<|im_end|>", "<end_of_turn>")
    metadata = byte_level(dict.fromkeys((*ends, "<|fim_prefix|>"), NORMAL), pre=pre)
    assert stops(metadata) == {"</s>", *ends}
    tokenizer = tokenizer_of(metadata)
    ids = tokenizer.encode("".join(ends) + "<|fim_prefix|>")
    assert ids == list(range(259, 265))
    assert tokenizer.decode(ids, skip_special_tokens=True) == ""


@pytest.mark.parametrize("role", ["fim_pad", "fim_rep", "fim_sep", "eot", "eom"])
def test_stops_that_keys_name(role):
    metadata = byte_level({"<x>": CONTROL}, **{f"{role}_token_id": 259})
    assert stops(metadata) == {"</s>", "<x>"}


def test_a_list_of_stops():
    metadata = byte_level({"<x>": CONTROL}, eos_token_ids=[259, 999])
    assert stops(metadata) == {"</s>", "<x>"}


def test_a_key_overrides_the_usual_spelling():
    added = dict.fromkeys(("<x>", "<PAD>"), CONTROL)
    assert stops(byte_level(added, fim_pad_token_id=259)) == {"</s>", "<x>"}


def test_the_end_of_a_part_does_not_end_the_answer():
    added = dict.fromkeys(("<|end|>", "<|calls|>", "<|flush|>"), CONTROL)
    assert stops(byte_level(added)) == {"</s>", "<|calls|>", "<|flush|>"}


def test_unused_tokens_are_neither_read_nor_shown():
    added = {"[PAD259]": UNUSED, "<x>": USER_DEFINED, "[PAD261]": UNUSED}
    tokenizer = tokenizer_of(byte_level(added))
    assert [n for n in tokenizer.encode("[PAD259]<x>[PAD261]") if n > 256] == [260]
    assert tokenizer.decode([259, 260, 261], skip_special_tokens=True) == "<x>"
    assert tokenizer.decode([260, 261], skip_special_tokens=False) == "<x>"


def test_padding_with_an_ordinary_token_keeps_it_in_replies():
    tokenizer = tokenizer_of(byte_level({}, padding_token_id=0, unknown_token_id=1))
    assert (
        tokenizer.decode(tokenizer.encode('"a!"'), skip_special_tokens=True) == '"a!"'
    )


def test_empty_tokens_keep_their_ids():
    metadata = byte_level({"x1": NORMAL, "x2": NORMAL, "<x>": CONTROL})
    metadata["tokenizer.ggml.tokens"][259:261] = "", ""
    assert tokenizer_of(metadata).encode("<x>") == [261]


@pytest.mark.parametrize("name, spaces", [("Phi-3 mini", []), ("Llama", ["Ċ"])])
def test_the_markers_of_phi_3_absorb_spaces(name, spaces):
    metadata = byte_level({"<|user|>": CONTROL}) | {"general.name": name}
    assert split(metadata, "<|user|>\na") == ["<|user|>", *spaces, "a"]


@pytest.mark.parametrize(
    "metadata, cause",
    [
        (pieces(LETTERS, tokens=["a"] * 262, token_type=None), "0 and 1 are both 'a'"),
        (pieces(LETTERS, token_type=[1]), "262 tokens and 1 token types"),
        (pieces({"a": 0.0}, merges=["a b"]), "merge 'a b' is not of its own tokens"),
        (pieces(LETTERS, **{"metaspace.prepend_scheme": "x"}), "x, is unknown"),
        (byte_level({}, **{"metaspace.prepend_scheme": "first"}), "scheme first"),
    ],
)
def test_refusals(metadata, cause):
    with pytest.raises(GGUFError, match=rf"m\.gguf: .*{cause}.*--tokenizer"):
        tokenizer_of(metadata)
