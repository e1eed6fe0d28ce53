# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A file's tokens, their types, and the roles that some of them have.

Files state types and roles unreliably, so llama.cpp also knows certain tokens by their
text. Files are made for it, and tested with it, so the same tokens count here.
"""

from gguf import TokenType

from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.tokenizers.pre_tokenizers import (
    COMMON_STOPS,
    PRE_TOKENIZERS,
)

PASS_TOKENIZER = "Pass the original model's tokenizer with --tokenizer"

_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_FALCON_END = 11  # llama.cpp's BOS and EOS for a byte-level file that states none
_STOPS = {
    *COMMON_STOPS,
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<|eot|>", "[e~[", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<|ifm|im_end|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
}
# In a vocabulary with either pair, <|end|> closes only one part of an answer.
_PARTED_ANSWERS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})
# Code completion ends at these. The spellings count if no key gives the role.
_FILL_IN_STOPS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# A prompt for code completion marks its three parts with these.
_FILL_IN_MARKERS = {
    *("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    *(form.format(p) for p in ("PRE", "SUF", "MID") for form in ("<{}>", "▁<{}>")),
    *(
        form.format(part)
        for part in ("prefix", "suffix", "middle")
        for form in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")
    ),
}
# The converter types a token as CONTROL by its brackets alone, and control tokens are
# dropped from a reply. Parsers have to see these, so they count as text.
_REPLY_MARKERS = {
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<｜tool▁{n}▁{e}｜>" for n in ("call", "calls") for e in ("begin", "end")),
    *(f"<|tool_{n}_{e}|>" for n in ("call", "calls_section") for e in ("begin", "end")),
    *("<｜tool▁sep｜>", "<|tool_call_argument_begin|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
}


def is_sentence_piece(model: GGUFModel) -> bool:
    return model.find("tokenizer.ggml.model", str) == "llama"


def tokens_of(model: GGUFModel) -> list[str]:
    key = "tokenizer.ggml.tokens"
    tokens = model.items(key, str) if key in model.metadata else []
    return [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]


def vocabulary_of(model: GGUFModel) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens_of(model))}


def _stated_kind(model: GGUFModel, index: int) -> int:
    kinds = model.find("tokenizer.ggml.token_type", list) or []
    return kinds[index] if index < len(kinds) else TokenType.NORMAL


def token_id(model: GGUFModel, role: str) -> int | None:
    """The token that a key such as `bos_token_id` names, or else the role's default."""
    usual = None
    if is_sentence_piece(model):
        usual = _SENTENCE_PIECE_IDS.get(role)
    elif (
        role in ("bos", "eos") and _stated_kind(model, _FALCON_END) == TokenType.CONTROL
    ):
        usual = _FALCON_END  # in most vocabularies it is a comma, which ends nothing
    size = len(model.find("tokenizer.ggml.tokens", list) or ())
    choices = model.find(f"tokenizer.ggml.{role}_token_id", int), usual
    return next((n for n in choices if n is not None and 0 <= n < size), None)


def _stops_by_text(model: GGUFModel) -> list[int]:
    ids, spellings = vocabulary_of(model), set(_STOPS)
    if rules := PRE_TOKENIZERS.get(model.find("tokenizer.ggml.pre", str) or ""):
        spellings.update(rules.stop_tokens)
    for role, usual in _FILL_IN_STOPS.items():
        if token_id(model, role) is None:
            spellings.update(usual)
    if any(pair <= ids.keys() for pair in _PARTED_ANSWERS):
        spellings.remove("<|end|>")
    # In Qwen's vocabulary, </s> is an HTML tag.
    if "</s>" in ids and _stated_kind(model, ids["</s>"]) == TokenType.NORMAL:
        spellings.remove("</s>")
    return sorted(ids[spelling] for spelling in spellings if spelling in ids)


def stop_token_ids(model: GGUFModel) -> list[int]:
    stated = [token_id(model, role) for role in ("eos", "eot", "eom", *_FILL_IN_STOPS)]
    if (key := "tokenizer.ggml.eos_token_ids") in model.metadata:  # Ollama writes it
        size = len(tokens_of(model))
        stated += [index for index in model.items(key, int) if 0 <= index < size]
    ids = dict.fromkeys((*stated, *_stops_by_text(model)))
    return [index for index in ids if index is not None]


def kinds_of(model: GGUFModel) -> list[int]:
    """Each token's type, corrected for the tokens that are known by their text."""
    tokens, key = tokens_of(model), "tokenizer.ggml.token_type"
    kinds = [TokenType.NORMAL.value] * len(tokens)
    if key in model.metadata:
        kinds = model.items(key, int)[: len(tokens)]
    if not tokens or len(kinds) != len(tokens):
        cause = f"it has {len(tokens)} tokens and {len(kinds)} token types"
        raise model.error(cause, PASS_TOKENIZER)
    for index, token in enumerate(tokens):
        if token in _FILL_IN_MARKERS:
            kinds[index] = TokenType.CONTROL
        elif token in _REPLY_MARKERS and kinds[index] == TokenType.CONTROL:
            kinds[index] = TokenType.USER_DEFINED
    for end in (token_id(model, "bos"), token_id(model, "eos"), *_stops_by_text(model)):
        if end is not None and kinds[end] != TokenType.UNKNOWN:
            kinds[end] = TokenType.CONTROL
    return kinds
