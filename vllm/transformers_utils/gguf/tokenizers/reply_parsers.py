# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which of vLLM's parsers read the replies of a model with a given chat template.

A wrong reasoning parser takes the whole answer for reasoning, so a template that leaves
any doubt gets none.
"""

from collections.abc import Container
from typing import Any, Literal

import regex as re
from transformers.utils.chat_template_utils import render_jinja_template

_DEEPSEEK, _GLM, _KIMI = "<｜Assistant｜>", "[gMASK]", "<|im_assistant|>"
_DEEPSEEK_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
# A parser, the texts that a template has to hold, and the tokens that the parser needs.
# The first row that fits is taken.
_TOOL_PARSERS: tuple[tuple[str, tuple[str, ...], tuple[str, ...]], ...] = (
    ("deepseek_v32", ("｜DSML｜", "function_calls"), ()),
    ("deepseek_v3", ("<｜tool▁sep｜>", "```json"), _DEEPSEEK_CALLS),
    ("deepseek_v31", ("<｜tool▁sep｜>",), _DEEPSEEK_CALLS),
    ("kimi_k2", ("<|tool_calls_section_begin|>",), ()),
    ("glm47", ("<tool_call>", "<arg_key>"), ()),
    ("qwen3_coder", ("<tool_call>", "<function=", "<parameter="), ()),
    ("hermes", ("<tool_call>", "name", "arguments"), ()),
    ("mistral", ("[TOOL_CALLS]",), ("[TOOL_CALLS]",)),
    ("granite", ("<|start_of_role|>", "<|tool_call|>"), ()),
    ("llama3_json", ("<|start_header_id|>", '"parameters"'), ()),
    ("glm47", (_GLM, "tools"), ("<tool_call>", "<arg_key>")),
)
_QUESTION = "Which parser?"
_Thought = Literal["open", "closed", "unsaid"]


def tool_parser_for(template: str, tokens: Container[str]) -> str | None:
    plain = template.replace('\\"', '"')
    for name, texts, needed in _TOOL_PARSERS:
        if all(text in plain for text in texts) and all(t in tokens for t in needed):
            return name
    return None


def lists_tools(template: str) -> bool:
    """DeepSeek's own templates render past calls, but not the tools on offer."""
    return re.search(r"\btools\b", template) is not None


def _thought(template: str, **switches: Any) -> _Thought | None:
    """How the prompt leaves the reasoning. None if the template refuses the chat."""
    try:
        (prompt,), _ = render_jinja_template(
            conversations=[[{"role": "user", "content": _QUESTION}]],
            chat_template=template,
            add_generation_prompt=True,
            bos_token="",
            eos_token="",
            **switches,
        )
    except Exception:  # a template is a program, and may raise anything
        return None
    end = prompt.rpartition(_QUESTION)[2].rstrip()
    if end.endswith("<think>"):
        return "open"
    return "closed" if end.endswith("</think>") else "unsaid"


def reasoning_parser_for(template: str, tokens: Container[str]) -> str | None:
    """Parsers differ in whether they expect reasoning when a request sets no switch."""
    if "<think>" not in tokens or "</think>" not in tokens:
        return None
    if (usual := _thought(template)) is None:
        return None
    on = _thought(template, thinking=True, enable_thinking=True)
    off = _thought(template, thinking=False, enable_thinking=False)
    if usual == off and (on == "open" != usual or (usual, on) == ("closed", "unsaid")):
        return "deepseek_v3"  # it reasons on request only
    if "/no_think" in template:  # a message switches it, which no parser would notice
        return None
    switched = off == "closed" != usual
    # These two makers' templates mention reasoning only for models that always reason.
    # Qwen's also do for models that never reason.
    always = "</think>" in template and (_DEEPSEEK in template or _KIMI in template)
    if not (usual == "open" or switched or (usual == "unsaid" and always)):
        return None
    if _GLM in template:
        return "glm45"
    if _KIMI in template:
        return "kimi_k2"
    if off == usual:
        return "deepseek_r1"
    # holo2 is vLLM's name for deepseek_v3's parser with reasoning on by default.
    return "qwen3" if _thought(template, enable_thinking=False) == off else "holo2"
