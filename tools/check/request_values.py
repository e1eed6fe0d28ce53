# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ordinary and extreme values for everything that a request can set."""

import json
import math
from typing import Any

_INTEGERS = [-(2**63) - 1, -2, -1, 0, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64]
_FLOATS = [
    *(math.nan, math.inf, -math.inf, -1e39, -1.0, 0.0),
    *(5e-324, 1e-46, 1e-40, 1e-38, 1e-9, 1 - 1e-9, 3e38, 1e39, 1.7e308),
]
_FLAGS = [True, False]
_BROKEN_TEXT = "\ud800"  # JSON can say half of a surrogate pair
_TEXTS = ["", "\0", "\ufffd", _BROKEN_TEXT, "x" * 2000]
_OBJECTS = [{"a": 2**64}, {"a": _BROKEN_TEXT}, {"a": math.nan}]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
_TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}

PROMPT_LENGTH = 5
"""Of the prompt for which the values of `prompt_logprob_token_ids` have their rows."""

Values = dict[str, tuple[list[Any], list[Any]]]
"""For each field, values that a server should take, and values at or past a limit."""


def sampling_values(vocab_size: int) -> Values:
    """Has every public field of `SamplingParams`."""
    last, rows = vocab_size - 1, PROMPT_LENGTH - 1
    strays = [[], [-1], [vocab_size], [2**31], [2**64]]

    def ids(*counts: int) -> list[list[int]]:
        return [[index % vocab_size for index in range(count)] for count in counts]

    def words(count: int, length: int = 1) -> list[str]:
        return [f"{index}" + " ~" * length for index in range(count)]

    return {
        "n": ([1, 2, 3], [0, -1, 2**31, 2**64]),
        "presence_penalty": ([-2, 0.5, 2], _FLOATS),
        "frequency_penalty": ([-2, 0.5, 2], _FLOATS),
        "repetition_penalty": ([0.5, 1.2], _FLOATS),
        "temperature": ([0.01, 0.7, 2], _FLOATS),
        "watermarking": (_FLAGS, []),
        "top_p": ([0.1, 0.9, 1], _FLOATS),
        "top_k": ([1, 2, 40], [last, vocab_size, vocab_size + 1, *_INTEGERS]),
        "min_p": ([0.05, 1], _FLOATS),
        "seed": ([1, -7], [-(2**63), *_INTEGERS]),
        "stop": (["e", ["a", " the"]], [*_TEXTS, words(5)]),
        "stop_token_ids": ([[0], [1, last]], [*strays, *ids(126, 127, 128, 129)]),
        "ignore_eos": (_FLAGS, []),
        "max_tokens": ([2, 3, 5], [1, None, *_INTEGERS]),
        "min_tokens": ([1, 2], _INTEGERS),
        "logprobs": ([0, 1, 5, 20], [21, vocab_size + 1, *_INTEGERS]),
        "prompt_logprobs": ([0, 1, 20], [21, vocab_size + 1, *_INTEGERS]),
        "prompt_logprob_token_ids": (
            [[[1]] * rows, [[0, last, -1]] * rows],
            [[], [[1]], [[1, 2], *[[]] * (rows - 1)], *([x] * rows for x in strays)],
        ),
        "prompt_logprob_start": ([], [1, rows - 1, rows, *_INTEGERS]),
        "logprob_token_ids": ([[0], [last, 1, 1]], [*strays, *ids(256, 257)]),
        "flat_logprobs": (_FLAGS, []),
        "detokenize": (_FLAGS, []),
        "skip_special_tokens": (_FLAGS, []),
        "spaces_between_special_tokens": (_FLAGS, []),
        "include_stop_str_in_output": (_FLAGS, []),
        "output_kind": ([0, 1, 2], [3]),
        "stream_interval": ([1, 2], _INTEGERS),
        "skip_clone": (_FLAGS, []),
        "output_text_buffer_length": ([], _INTEGERS),
        "structured_outputs": (
            [
                {"choice": ["yes", "no"]},
                {"regex": "[a-c]{2}"},
                {"json": _SCHEMA},
                {"json_object": True},
                {"grammar": 'root ::= "a" | "b" root'},
                {"structural_tag": json.dumps(_TAG)},
            ],
            [
                {},
                *({"choice": [text]} for text in _TEXTS),
                *({"regex": text} for text in ("", "(", "[^\\s\\S]", _BROKEN_TEXT)),
                *({"grammar": text} for text in ("", "root ::= root", "start: x")),
                *({"json": text} for text in ("{", "false", '{"$ref": "#"}')),
                *({"json": {"const": value}} for value in (2**64, _BROKEN_TEXT)),
                {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
                {"json": _SCHEMA, "whitespace_pattern": "("},
                {"structural_tag": "{}"},
            ],
        ),
        "logit_bias": (
            [{1: 100}, {0: -100, last: 2.5}],
            [
                *({1: value} for value in _FLOATS),
                *(dict.fromkeys(x, 1.0) for x in (*strays, *ids(1024, 1025))),
            ],
        ),
        "allowed_token_ids": ([[1, 2], [last, 3, 3]], [*strays, *ids(1, 1024, 1025)]),
        "extra_args": (
            [{"a": 1}],
            [*_OBJECTS, {"kv_transfer_params": "a"}, {"ec_transfer_params": 1}],
        ),
        "bad_words": (
            [["!"], ["a", "the end"]],
            [*([text] for text in _TEXTS), [" "], words(64), words(129), words(3, 400)],
        ),
        "skip_reading_prefix_cache": (_FLAGS, []),
        "thinking_token_budget": ([1], _INTEGERS),
        "repetition_detection": (
            [{"max_pattern_size": 2, "min_count": 2}],
            [{"max_pattern_size": size, "min_count": size} for size in _INTEGERS],
        ),
        "routed_experts_prompt_start": ([0, 1], _INTEGERS),
        "trace_decode_token_ids": ([], [[1, 2], *strays]),
    }


def envelope_values() -> Values:
    """What every route takes beside its sampling settings."""
    return {
        "stream": (_FLAGS, []),
        "priority": ([0], [1, *_INTEGERS]),
        "request_id": (["same"], _TEXTS),
        "cache_salt": (["salt"], _TEXTS),
        "kv_transfer_params": ([], [{"do_remote_prefill": True}, *_OBJECTS]),
    }


def openai_values() -> Values:
    """What the OpenAI routes take besides."""
    return {
        "echo": (_FLAGS, []),
        "use_beam_search": ([False], [True]),
        "length_penalty": ([1], [math.nan, -1e39, 1e39]),
        "truncate_prompt_tokens": ([1, 3], [-2, -1, 0, 2**63 - 1]),
        "session_id": (["session"], _TEXTS),
        "vllm_xargs": ([{"a": 1}], _OBJECTS),
        "chat_template_kwargs": ([{"enable_thinking": False}], _OBJECTS),
    }


def conflicts() -> list[dict[str, Any]]:
    """Settings that pass a limit only together, which chance would seldom find."""
    only_one = {"allowed_token_ids": [1], "top_k": 2, "top_p": 0.5}
    return [
        {"seed": 2**63 - 1, "n": 2},
        {"min_tokens": 1, "stop_token_ids": list(range(128))},
        {"min_tokens": 2**31, "max_tokens": 2**31},
        only_one | {"min_tokens": 2, "stop_token_ids": [1]},
        only_one | {"logit_bias": {1: -math.inf}},
        only_one | {"logit_bias": {2: math.inf}},
        only_one | {"repetition_penalty": 1e-46, "temperature": 0.01, "logprobs": 1},
        only_one | {"structured_outputs": {"choice": ["yes"]}},
        {"structured_outputs": {"regex": "a"}, "min_tokens": 3, "ignore_eos": True},
        {"prompt_logprobs": 1, "prompt_logprob_start": 2, "flat_logprobs": True},
    ]
