# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Jinja for the chat formats that a file may name in place of a template.

llama.cpp has such formats built in. Its converter writes Mistral's names, and people
write the other two. The renderer adds the BOS token.
"""


def _template(system: str, user: str, assistant: str, prompt: str = "''") -> str:
    """Each argument is a Jinja expression. A role's has the message in `text`.

    `opens` is true for the first message, and after each of the assistant's.
    """
    return (
        "{% if tools %}{{ raise_exception('The GGUF file only names its chat format, "
        "which has no tools. Pass a template with --chat-template.') }}{% endif %}"
        "{% for message in messages %}{% set text = message.content or '' %}"
        "{% set opens = loop.first or loop.previtem.role == 'assistant' %}"
        "{% if message.role == 'system' %}{{ " + system + " }}"
        "{% elif message.role == 'user' %}{{ " + user + " }}"
        "{% elif message.role == 'assistant' %}{{ " + assistant + " }}"
        "{% else %}{{ raise_exception('This format has no role ' + message.role) }}"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + prompt + " }}{% endif %}"
    )


def _early_mistral(before: str, after: str, answer: str = "text") -> str:
    """The system's words share a turn with the user's. The arguments are spaces."""
    start = f"('{before}[INST]{after}' if opens else '')"
    return _template(
        system=rf"{start} + text + '\n\n'",
        user=f"{start} + text + '{before}[/INST]'",
        assistant=f"{start} + '{after}' + {answer} + '</s>'",
    )


def _mistral_v7(space: str) -> str:
    return _template(
        system=f"'[SYSTEM_PROMPT]{space}' + text + '[/SYSTEM_PROMPT]'",
        user=f"'[INST]{space}' + text + '[/INST]'",
        assistant=f"'{space}' + text + '</s>'",
    )


def _headed(header: str, rest: str) -> str:
    """Every role's message has the same form, and its header names the role."""
    turn = f"{header.format('message.role')} + {rest}"
    return _template(turn, turn, turn, prompt=header.format("'assistant'"))


NAMED_TEMPLATES = {
    "mistral-v1": _early_mistral(" ", " "),
    "mistral-v3": _early_mistral("", " ", answer="text.strip()"),
    "mistral-v3-tekken": _early_mistral("", ""),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
    "chatml": _headed(r"'<|im_start|>' + {} + '\n'", r"text + '<|im_end|>\n'"),
    "llama3": _headed(
        r"'<|start_header_id|>' + {} + '<|end_header_id|>\n\n'",
        "text.strip() + '<|eot_id|>'",
    ),
}
