# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A file's chat templates, and whether a template can render a chat at all."""

import functools
import json
from pathlib import Path

import jinja2
import regex as re

from vllm.transformers_utils.gguf.constants import CHAT_TEMPLATE, TOOL_TEMPLATE
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.tokenizers.named_templates import NAMED_TEMPLATES

BYTE_ORDER_MARK = "\ufeff"
PASS_TEMPLATE = "Pass the original model's Jinja template with --chat-template"
SAVE_AS_UTF8 = "Save it as UTF-8"
# transformers adds this pair of tags to Jinja. They nest as `with` and `endwith` do.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def _stated(model: GGUFModel, key: str) -> str:
    text = (model.find(key, str) or "").removeprefix(BYTE_ORDER_MARK)
    return text if text.strip() else ""


def template_files(model: GGUFModel) -> dict[str, str]:
    """The chat templates, by file name.

    Only these fixed names are used, so that metadata cannot choose a path to write to.
    """
    usual = _stated(model, "tokenizer.chat_template")
    tools = _stated(model, "tokenizer.chat_template.tool_use")
    texts = {CHAT_TEMPLATE: usual or tools, TOOL_TEMPLATE: tools}
    return {n: NAMED_TEMPLATES.get(t.strip(), t) for n, t in texts.items() if t}


@functools.lru_cache(maxsize=16)
def template_fault(template: str) -> str | None:
    """Why a template is unusable, as words that follow "the chat template"."""
    if "\ufffd" in template or "\0" in template:
        return "was not written in UTF-8"
    if "{{" not in template and "{%" not in template:
        return f"is the plain text {template[:40]!r}, which would replace the messages"
    parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        parser.parse(_GENERATION_TAG.sub(r"\1with", template))
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja (line {error.lineno}: {error.message})"
    except RecursionError:
        return "is nested too deeply"
    return None


def check_encoding(folder: str) -> None:
    """Refuses a tokenizer's folder in which transformers could not read a template."""
    names = CHAT_TEMPLATE, TOOL_TEMPLATE, "tokenizer_config.json"
    for path in filter(Path.is_file, (Path(folder, name) for name in names)):
        try:
            text = path.read_text("utf-8")
            if path.suffix == ".json":
                json.loads(text)
        except (OSError, ValueError) as error:
            remedy = f"{SAVE_AS_UTF8} without a byte order mark, or drop --tokenizer"
            raise GGUFError(path, f"it cannot be read ({error})", remedy) from None
