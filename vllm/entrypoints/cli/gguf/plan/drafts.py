# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Settles the flags of speculative decoding into one config, with its method."""

import argparse
from typing import Any

from vllm.transformers_utils.gguf import GGUFError, may_hold_gguf

FROM_THE_CONTEXT = "ngram", "ngram_gpu", "suffix"
_TOKENS = "num_speculative_tokens"
_FLAG = "--speculative-config"


def mtp_config(tokens: int) -> dict[str, Any]:
    return {"method": "mtp", _TOKENS: tokens}


def _joined(args: argparse.Namespace) -> dict[str, Any]:
    given = args.speculative_config or {}
    config = {key.replace("-", "_"): value for key, value in given.items()}
    for flag, key, value in (
        ("--spec-method", "method", args.spec_method),
        ("--spec-model", "model", args.spec_model),
        ("--spec-tokens", _TOKENS, args.spec_tokens),
        ("--mtp", "method", args.mtp and "mtp"),
        ("--mtp", _TOKENS, args.mtp),
    ):
        if value is not None and key in config:
            cause = f'{flag} gives the draft\'s "{key}" a second time'
            raise GGUFError(args.file, cause, f"Drop {flag}")
        if value is not None:
            config[key] = value
    return config


def _method(file: str, config: dict[str, Any]) -> str:
    method, model = config.get("method"), config.get("model")
    if not all(isinstance(value, str | None) for value in (method, model)):
        cause = 'the draft\'s "method" and "model" have to be strings'
        raise GGUFError(file, cause, f"Correct {_FLAG}")
    if not method and model in ("ngram", "[ngram]"):
        return "ngram"
    method = method or ("mtp" if model == file else "draft_model")
    if method in FROM_THE_CONTEXT:
        return method
    if method == "mtp" or method.endswith("_mtp"):  # its former names
        if model not in (None, file):
            cause = "its MTP layer cannot come from another file"
            raise GGUFError(file, cause, f'Drop "model" from {_FLAG}')
        return "mtp"
    if method == "draft_model" and not model:
        remedy = f'Add "model" or "method" to {_FLAG}'
        raise GGUFError(file, "nothing is named to draft for it", remedy)
    if method != "draft_model" or not may_hold_gguf(str(model)):
        cause = f"`plan` cannot count the memory of the draft {model or method}"
        remedy = f"It counts a GGUF draft, mtp, {', '.join(FROM_THE_CONTEXT)}"
        raise GGUFError(file, cause, remedy)
    return method


def speculative_config(args: argparse.Namespace) -> dict[str, Any] | None:
    config = _joined(args)
    if not config and args.speculative_config is None:
        return None
    config["method"] = _method(args.file, config)
    if type(tokens := config.get(_TOKENS)) is not int or tokens < 1:
        cause = "the number of tokens to draft is missing, or not a positive integer"
        raise GGUFError(args.file, cause, f'Give "{_TOKENS}" in {_FLAG}')
    return config
