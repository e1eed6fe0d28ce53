# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks `vllm serve`'s chat template for a GGUF model, and picks parsers to match.

This module is imported for every command, so it imports the rest only for such a model.
"""

import argparse
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.transformers_utils.gguf import GGUFError, may_hold_gguf
from vllm.transformers_utils.gguf.constants import (
    CHAT_TEMPLATE,
    DEFAULT_REASONING,
    TOOL_TEMPLATE,
)

if TYPE_CHECKING:
    from vllm.transformers_utils.gguf.format.model import GGUFModel

logger = init_logger(__name__)

# The command's parser leaves these None, so that a flag which turns one off can be told
# from no flag.
STOCK_DEFAULTS = {"reasoning_parser": "", "enable_auto_tool_choice": False}
_OFF = ("", "none")


def apply(args: argparse.Namespace) -> None:
    reference = args.model_tag or args.model
    if may_hold_gguf(reference):
        from vllm.transformers_utils.gguf.resolve import HubOptions, peek

        options = HubOptions(args.revision, args.hf_token, args.download_dir)
        if found := peek(reference, args.hf_config_path, options):
            model, revision = found
            templates = _templates(args, model, revision) if _chats(args, model) else {}
            _set_parsers(args, model, templates)
    for name, value in STOCK_DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _chats(args: argparse.Namespace, model: "GGUFModel") -> bool:
    if args.skip_tokenizer_init or args.tokens_only:
        return False
    if args.runner != "auto":
        return bool(args.runner == "generate")
    pools = (model.find("{arch}.pooling_type", int) or 0) > 0
    return not pools and args.convert in ("auto", "none")


def _given_template(location: str) -> str:
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers.chat_utils import load_chat_template
    from vllm.transformers_utils.gguf.tokenizers import chat_templates

    try:
        template = load_chat_template(location) or ""
    except UnicodeError as error:
        cause = f"it cannot be read ({error})"
        raise GGUFError(location, cause, chat_templates.SAVE_AS_UTF8) from None
    except VLLMValidationError:
        cause = "no such template can be opened"
        raise GGUFError(location, cause, chat_templates.PASS_TEMPLATE) from None
    if fault := chat_templates.template_fault(template):
        source = "--chat-template" if template == location else location
        cause = f"the chat template {fault}"
        raise GGUFError(source, cause, chat_templates.PASS_TEMPLATE)
    return template


def _tokenizer_templates(
    args: argparse.Namespace, model: "GGUFModel", revision: str | None
) -> dict[str, str]:
    from vllm.tokenizers import get_tokenizer
    from vllm.transformers_utils.gguf.resolve import check_tokenizer
    from vllm.transformers_utils.gguf.tokenizers.chat_templates import template_files

    revision = args.tokenizer_revision or revision
    if other := check_tokenizer(model, args.tokenizer, revision):
        return template_files(other)
    tokenizer = get_tokenizer(
        args.tokenizer,
        tokenizer_mode=args.tokenizer_mode,
        trust_remote_code=args.trust_remote_code,
        revision=revision,
    )
    named = getattr(tokenizer, "chat_template", None)
    if not isinstance(named, dict):
        named = {"default": named}
    texts = {CHAT_TEMPLATE: named.get("default"), TOOL_TEMPLATE: named.get("tool_use")}
    return {name: text for name, text in texts.items() if text is not None}


def _templates(
    args: argparse.Namespace, model: "GGUFModel", revision: str | None
) -> dict[str, str]:
    """The usable templates that chats will get, by their files' names."""
    from vllm.transformers_utils.gguf.tokenizers import chat_templates

    if args.chat_template is not None:
        return {CHAT_TEMPLATE: _given_template(args.chat_template)}
    source, templates = model.paths[0], chat_templates.template_files(model)
    replaced = args.tokenizer not in (None, args.model_tag or args.model)
    if replaced and (others := _tokenizer_templates(args, model, revision)):
        source, templates = args.tokenizer, others
    for name, template in list(templates.items()):
        if fault := chat_templates.template_fault(template):
            chats = "chats with tools" if name == TOOL_TEMPLATE else "chats"
            cause = f"{chats} will be refused, since the chat template {fault}"
            logger.warning("%s", GGUFError(source, cause, chat_templates.PASS_TEMPLATE))
            del templates[name]
    return templates


def _set_parsers(
    args: argparse.Namespace, model: "GGUFModel", templates: dict[str, str]
) -> None:
    from vllm.transformers_utils.gguf.tokenizers import reply_parsers
    from vllm.transformers_utils.gguf.tokenizers.vocabulary import vocabulary_of

    tokens, usual = vocabulary_of(model), templates.get(CHAT_TEMPLATE, "")
    chosen = {}
    if args.reasoning_parser in _OFF:
        args.reasoning_parser = ""
    elif not (args.reasoning_parser or args.structured_outputs_config.reasoning_parser):
        if name := reply_parsers.reasoning_parser_for(usual, tokens):
            args.reasoning_parser = chosen["--reasoning-parser"] = name
            args.additional_config = args.additional_config | {DEFAULT_REASONING: name}
        elif "think>" in usual or "[THINK]" in usual:
            logger.info(
                "The chat template does not show that this model reasons. If it does, "
                "pass --reasoning-parser."
            )

    for_tools = templates.get(TOOL_TEMPLATE, usual)
    if args.tool_call_parser in _OFF:
        args.tool_call_parser, args.enable_auto_tool_choice = None, False
    elif args.enable_auto_tool_choice is not False:
        name = reply_parsers.tool_parser_for(for_tools, tokens)
        if name and not args.tool_call_parser:
            args.tool_call_parser = chosen["--tool-call-parser"] = name
            if not reply_parsers.lists_tools(for_tools):
                logger.info(
                    "The chat template does not show a request's tools to the model. "
                    "Describe them in a system message, or pass --chat-template."
                )
        if args.tool_call_parser:
            args.enable_auto_tool_choice = True
    for flag, name in chosen.items():
        logger.info(
            "Using %s %s, which fits the chat template. %s none turns it off.",
            flag,
            name,
            flag,
        )
