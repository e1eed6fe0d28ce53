# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The pre-tokenizers that `tokenizer.ggml.pre` can name.

A file holds only the name. The splitting rules are those of each model's own tokenizer,
and have to match them exactly.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each one splits the pieces that the one before it left."""
    stop_tokens: tuple[str, ...]
    """They end an answer, also in files that do not list them."""
    whole_words: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges say."""
    adds_bos: bool = False
    """Whether a text starts with the BOS token, if the file does not say."""
    merges_by_id: bool = False
    """The ids give the order of merges, as in tiktoken, so a file may list none."""


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = _any_of(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")

_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_UPPER = rf"[{_CAPITAL}&&[^\p{{Han}}]]"
_LOWER = rf"[{_SMALL}&&[^\p{{Han}}]]"

# The letters that DeepSeek V2 treats as having a case.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293"
    "\u0295-\u02af\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a"
    "\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d"
    "\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184"
    "\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    "\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_STOPS = ("<｜end▁of▁sentence｜>",)

# Fine-tunes of one base model take their chat markers from any of these.
COMMON_STOPS = (
    "</s>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    *_DEEPSEEK_STOPS,
)
_WORD = _any_of(_CONTRACTION, _LEAD + r"\p{L}+")
_GPT2_SPLIT = _any_of(
    "'(?:[stmd]|re|ve|ll)",
    r" ?(?:\p{L}+|\p{N}+|[^\s\p{L}\p{N}]+)",
    r"\s+(?!\S)",
    r"\s+",
)
_GPT4 = PreTokenizer((_any_of(_WORD, _DIGITS, _SYMBOLS, _SPACES),), COMMON_STOPS)
_LLAMA3 = replace(_GPT4, whole_words=True, adds_bos=True)
_QWEN = PreTokenizer((_any_of(_WORD, r"\p{N}", _SYMBOLS, _SPACES),), COMMON_STOPS)
_STARCODER = PreTokenizer((r"\p{N}", _GPT2_SPLIT), COMMON_STOPS)
_GPT2 = PreTokenizer((_GPT2_SPLIT,), COMMON_STOPS)


def _tekken(digits: str) -> PreTokenizer:
    pattern = _any_of(
        f"{_LEAD}{_CAPITAL}*{_SMALL}+",
        f"{_LEAD}{_CAPITAL}+{_SMALL}*",
        digits,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    )
    return replace(_LLAMA3, patterns=(pattern,))


_GLM = PreTokenizer(
    _GPT4.patterns,
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    whole_words=True,
)

PRE_TOKENIZERS = {
    "glm4": _GLM,
    "glm5": _GLM,
    "chatglm-bpe": replace(_GLM, whole_words=False),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"), _LLAMA3
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _GPT4),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez", "f2llmv2", "kormo"), _QWEN),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _STARCODER),
    **dict.fromkeys(("tekken", "pixtral"), _tekken(r"\p{N}")),
    # Numbers are cut into thousands, from their right.
    "tekken-num3": _tekken(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"),
    **dict.fromkeys(("gpt-2", "gigachat", "a.x-4.0", "mellum"), _GPT2),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}"),
        (*_DEEPSEEK_STOPS, "<|EOT|>"),
    ),
    "deepseek-v3": PreTokenizer(
        (
            _DIGITS,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            _any_of(
                r"[!-/:-@\[-`{-~][A-Za-z]+",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
                _SPACES,
            ),
        ),
        _DEEPSEEK_STOPS,
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_CASED}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _EAST_ASIAN,
            r"\p{N}+",
        ),
        _DEEPSEEK_STOPS,
    ),
    "kimi-k2": PreTokenizer(
        (
            _any_of(
                r"\p{Han}+",
                f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
                f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
                _DIGITS,
                _SYMBOLS,
                _SPACES,
            ),
        ),
        stop_tokens=("<|im_end|>", "[EOS]", "[EOT]"),
        merges_by_id=True,
    ),
}
