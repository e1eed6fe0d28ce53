# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model's tokenizer, from its metadata."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
)
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.tokenizers.chat_templates import template_files
from vllm.transformers_utils.gguf.tokenizers.pre_tokenizers import (
    PRE_TOKENIZERS,
    PreTokenizer,
)
from vllm.transformers_utils.gguf.tokenizers.sentence_piece import (
    merges_by_score,
    sentence_piece_tokenizer,
)
from vllm.transformers_utils.gguf.tokenizers.vocabulary import (
    PASS_TOKENIZER,
    is_sentence_piece,
    kinds_of,
    stop_token_ids,
    token_id,
    tokens_of,
    vocabulary_of,
)

__all__ = [
    "build_tokenizer",
    "check_vocabulary",
    "stop_token_ids",
    "template_files",
    "token_id",
    "tokenizer_files",
    "vocabulary_of",
]

_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
_MERGES = "tokenizer.ggml.merges"
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
_NOT_A_CHARACTER = "\uffff"


def _spellings(model: GGUFModel, kinds: list[int]) -> list[str]:
    """The tokens, such that no text becomes an unused one and no reply shows one.

    Converters pad a vocabulary with unused tokens, which the original tokenizer lacks.
    Those at the end are left out. The others are special, and spelled as no text is.
    """
    tokens = tokens_of(model)
    while tokens and kinds[len(tokens) - 1] == TokenType.UNUSED:
        tokens.pop()
    ids: dict[str, int] = {}
    for index, token in enumerate(tokens):
        if kinds[index] == TokenType.UNUSED:
            tokens[index] = f"{_NOT_A_CHARACTER}[PAD{index}]"
        elif token in ids and kinds[ids[token]] not in _SPECIAL:
            cause = f"its tokens {ids[token]} and {index} are both {token!r}"
            raise model.error(cause, PASS_TOKENIZER)
        ids[tokens[index]] = index
    return tokens


def _rules(model: GGUFModel) -> PreTokenizer:
    if (kind := model.find("tokenizer.ggml.model", str)) != "gpt2":
        cause = f"its tokenizer, of kind {kind}, is not BPE or SentencePiece"
        raise model.error(cause, PASS_TOKENIZER)
    if (name := model.find("tokenizer.ggml.pre", str)) is None:
        raise model.error("it names no pre-tokenizer", PASS_TOKENIZER)
    if name not in PRE_TOKENIZERS:
        raise model.error(f"its pre-tokenizer, {name}, is unknown", PASS_TOKENIZER)
    return PRE_TOKENIZERS[name]


def _stated_merges(model: GGUFModel, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in model.items(_MERGES, str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            cause = f"its merge {merge!r} is not of its own tokens"
            raise model.error(cause, PASS_TOKENIZER)
        merges.append((left, right))
    return merges


def _scores_by_id(tokens: list[str]) -> list[float]:
    """Training numbers the tokens in the order in which it merged them."""
    return [-float(index) for index in range(len(tokens))]


def _byte_level(model: GGUFModel, tokens: list[str], rules: PreTokenizer) -> Tokenizer:
    if (scheme := model.find(_PREPEND_SCHEME, str)) not in (None, "never"):
        cause = f"its byte-level tokenizer has the prepend_scheme {scheme}"
        raise model.error(cause, PASS_TOKENIZER)
    ids = {token: index for index, token in enumerate(tokens)}
    if rules.merges_by_id and not model.find(_MERGES, list):
        merges = merges_by_score(ids, _scores_by_id(tokens))
    else:
        merges = _stated_merges(model, ids)
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=rules.whole_words))
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(model: GGUFModel, tokens: list[str], kinds: list[int]) -> Tokenizer:
    key, scores, merges = "tokenizer.ggml.scores", [0.0] * len(tokens), None
    if key in model.metadata:
        scores = model.items(key, float, int)
    if len(scores) < len(tokens):
        cause = f"it has {len(tokens)} tokens and {len(scores)} scores"
        raise model.error(cause, PASS_TOKENIZER)
    # A converter that had only tokenizer.json gives every piece the same score.
    if len({scores[n] for n, kind in enumerate(kinds) if kind == TokenType.NORMAL}) < 2:
        scores = _scores_by_id(tokens)
        if model.find(_MERGES, list):
            merges = _stated_merges(model, {t: n for n, t in enumerate(tokens)})
    scheme = model.find(_PREPEND_SCHEME, str) or "always"
    if scheme not in ("always", "first", "never"):
        raise model.error(f"its prepend_scheme, {scheme}, is unknown", PASS_TOKENIZER)
    prefixed = model.find("tokenizer.ggml.add_space_prefix", bool) is not False
    unknown = TokenType.UNKNOWN
    return sentence_piece_tokenizer(
        tokens,
        scores,
        unknown=tokens[kinds.index(unknown)] if unknown in kinds else None,
        leading_space=prefixed and scheme != "never",
        merges=merges,
        only_at_start=scheme == "first",
    )


def _normalizers(model: GGUFModel) -> list[normalizers.Normalizer]:
    steps: dict[str, list[normalizers.Normalizer]] = {
        "nfc": [normalizers.NFC()],
        "strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
        "lowercase": [normalizers.Lowercase()],
    }
    asked = (n for n in steps if model.find(f"tokenizer.ggml.normalizer.{n}", bool))
    return [step for name in asked for step in steps[name]]


def _added_tokens(
    model: GGUFModel, tokens: list[str], kinds: list[int]
) -> list[AddedToken]:
    """The tokens that are found in a text before it is split."""
    # Phi-3's markers absorb the spaces after them. No key says so, only the name.
    name = (model.find("general.name", str) or "").lower()
    strips = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=kind in _SPECIAL,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in _SPECIAL or kind == TokenType.USER_DEFINED
    ]


def _framing(model: GGUFModel, tokens: list[str], adds_bos: bool) -> TemplateProcessing:
    """Puts the first and last tokens around a text, where the file asks for them."""
    template, special = ["$A"], []
    for role, usually in (("bos", adds_bos), ("eos", False)):
        index = token_id(model, role)
        asked = model.find(f"tokenizer.ggml.add_{role}_token", bool)
        if (usually if asked is None else asked) and index is not None:
            template.insert(0 if role == "bos" else len(template), role)
            special.append({"id": role, "ids": [index], "tokens": [tokens[index]]})
    return TemplateProcessing(single=template, special_tokens=special)


def build_tokenizer(model: GGUFModel) -> Tokenizer:
    rules = None if is_sentence_piece(model) else _rules(model)
    kinds = kinds_of(model)
    tokens = _spellings(model, kinds)
    table = model.tensors.get("token_embd.weight")
    if table and len(kinds) > table.shape[0]:
        cause = f"it has {len(kinds)} tokens and {table.shape[0]} embeddings"
        raise model.error(cause)
    if rules:
        tokenizer = _byte_level(model, tokens, rules)
    else:
        tokenizer = _sentence_piece(model, tokens, kinds)
    if steps := _normalizers(model):
        own = [] if rules else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence(steps + own)
    tokenizer.post_processor = _framing(
        model, tokens, adds_bos=not rules or rules.adds_bos
    )
    tokenizer.add_tokens(_added_tokens(model, tokens, kinds))
    return tokenizer


def _contradiction(model: GGUFModel, other: dict[str, int]) -> str | None:
    """How another vocabulary differs from the file's, if that would change a text.

    A special token may have another spelling, since a model's releases rename them. No
    token may have another id.
    """
    kind, tokens = model.find("tokenizer.ggml.model", str), tokens_of(model)
    if kind not in ("gpt2", "llama") or not (other and tokens):
        return None
    kinds = kinds_of(model)
    ids = vocabulary_of(model)
    for token, index in other.items():
        if not 0 <= index < len(tokens):
            return f"it has the token {index}, and the file has only {len(tokens)}"
        if tokens[index] == token:
            continue
        if kinds[index] == TokenType.NORMAL:
            return f"token {index} is {token!r} there and {tokens[index]!r} in the file"
        if token in ids:
            return f"{token!r} is token {index} there and {ids[token]} in the file"
    if len(other) < (count := kinds.count(TokenType.NORMAL)):
        return f"it has {len(other)} tokens, and the file {count} ordinary ones"
    return None


def check_vocabulary(model: GGUFModel, other: dict[str, int], location: str) -> None:
    if found := _contradiction(model, other):
        remedy = "Name this model's own tokenizer, or drop --tokenizer"
        raise model.error(f"--tokenizer {location} contradicts it: {found}", remedy)


def check_draft_vocabulary(draft: GGUFModel, target: dict[str, int]) -> None:
    if found := _contradiction(draft, target):
        remedy = "Draft with a model that has the main model's tokenizer"
        raise draft.error(f"the main model has other tokens: {found}", remedy)


def tokenizer_files(model: GGUFModel) -> dict[str, str]:
    """The files of an ordinary tokenizer folder, by name."""
    files = {"tokenizer.json": build_tokenizer(model).to_str()}
    settings: dict[str, Any] = {
        "tokenizer_class": "TokenizersBackend",
        "clean_up_tokenization_spaces": False,
    }
    tokens, kinds = tokens_of(model), kinds_of(model)
    for name, role in _ROLES.items():
        # A token that is named here vanishes from replies, and some files pad with "!".
        index = token_id(model, role)
        if index is not None and kinds[index] in (TokenType.CONTROL, TokenType.UNKNOWN):
            settings[f"{name}_token"] = tokens[index]
    files["tokenizer_config.json"] = json.dumps(settings, indent=2)
    return files | template_files(model)
