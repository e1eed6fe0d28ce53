# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a chat becomes, whatever the file's template is and wherever it comes from."""

import asyncio
import json
import shutil

import pytest

from tests.models import metadata_of, path_of, rewrite
from vllm.entrypoints.cli.gguf import run_early
from vllm.exceptions import VLLMValidationError
from vllm.renderers import ChatParams, TokenizeParams, renderer_from_config
from vllm.renderers.hf import ChatTemplateResolutionError
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.resolve import resolve_tokenizer

TEMPLATE = "tokenizer.chat_template"
WORDS = "{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hi"}]
ROLES = ("system", "user", "assistant", "user")
TALK = [{"role": r, "content": c} for r, c in zip(ROLES, "SUAV", strict=True)]
ADDS_BOS = {"tokenizer.ggml.add_bos_token": True}


@pytest.fixture
def prompts(configure, tmp_path):
    """For a file with these keys, a function from a chat to its tokens' text."""

    def prompts(keys, **options):
        path = rewrite("glm52", tmp_path / "m.gguf", keys)
        renderer = renderer_from_config(configure(path, **options))

        def prompt(chat=HELLO, template=None, special=False, **asked):
            asked = {"tokenize": False, "add_generation_prompt": True} | asked
            arguments = (
                [chat],
                ChatParams(template, chat_template_kwargs=asked),
                TokenizeParams(256, add_special_tokens=special),
            )
            (rendered,) = renderer.render_chat(*arguments)[1]
            (awaited,) = asyncio.run(renderer.render_chat_async(*arguments))[1]
            assert rendered["prompt_token_ids"] == awaited["prompt_token_ids"]
            return renderer.tokenizer.decode(rendered["prompt_token_ids"])

        return prompt

    return prompts


def test_a_chat_starts_with_one_bos(prompts):
    prompt = prompts(ADDS_BOS | {TEMPLATE: WORDS})
    assert prompt() == "[gMASK]Hi"
    for start in ("", "{{ bos_token }}", "[gMASK]{{ bos_token }}"):
        for options in ({}, {"special": True}, {"tokenize": True}):
            assert prompt(template=start + WORDS, **options) == "[gMASK]Hi"
    assert prompt(template=f"\n [gMASK]{WORDS}[gMASK]") == "[gMASK]Hi[gMASK]"


def test_without_add_bos_token_the_template_decides(prompts):
    """Not even if the token that ends each text is also the BOS token."""
    eos = metadata_of("glm52")["tokenizer.ggml.eos_token_id"]
    keys = {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.bos_token_id": eos}
    prompt = prompts(keys)
    assert prompt() == "[gMASK]<sop><|user|>Hi<|assistant|><think>"
    assert prompt(template=WORDS) == "Hi"


@pytest.mark.parametrize(
    "name, expected",
    [
        ("mistral-v1", " [INST] S\n\nU [/INST] A</s> [INST] V [/INST]"),
        ("mistral-v3", "[INST] S\n\nU[/INST] A</s>[INST] V[/INST]"),
        ("mistral-v3-tekken", "[INST]S\n\nU[/INST]A</s>[INST]V[/INST]"),
        (
            "mistral-v7",
            "[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A</s>[INST] V[/INST]",
        ),
        (
            "mistral-v7-tekken\n",
            "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]",
        ),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "llama3",
            "<|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_a_format_by_its_name(prompts, name, expected):
    prompt = prompts({TEMPLATE: name})
    assert prompt(TALK) == expected
    with pytest.raises(VLLMValidationError, match="no tools.*--chat-template"):
        prompt(tools=[{"type": "function"}])


@pytest.mark.parametrize(
    "template, cause",
    [
        ("vicuna", "is the plain text 'vicuna'"),
        ("{{ if .System }}{{ .System }}{{ end }}", "is not valid Jinja .line 1"),
        ("\ufffd{{ messages }}", "was not written in UTF-8"),
    ],
)
def test_chats_are_refused_if_the_template_is_unusable(
    prompts, tmp_path, capsys, template, cause
):
    prompt = prompts({TEMPLATE: template})
    with pytest.raises(VLLMValidationError, match=f"{cause}.*--chat-template"):
        prompt()
    assert prompt(template=WORDS) == "Hi"
    capsys.readouterr()
    run_early(["gguf", "check", "--json", str(tmp_path / "m.gguf")])
    assert json.loads(capsys.readouterr().out)["chat"].startswith("no: the chat templ")


def test_an_empty_template_is_none(prompts):
    with pytest.raises(ChatTemplateResolutionError, match="provide a chat template"):
        prompts({TEMPLATE: "\ufeff\n"})()


def test_a_template_as_windows_saves_it(prompts):
    saved = "\ufeff{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n"
    prompt = prompts({TEMPLATE: saved})
    assert prompt() == prompt(template=saved) == "Hi\n"


def test_the_tags_that_transformers_adds_to_jinja(prompts):
    marked = "{%- generation %}" + WORDS + "{% endgeneration -%}"
    assert prompts({TEMPLATE: marked})() == "Hi"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(resolve_tokenizer(path_of("glm52")), tmp_path / "hf")


@pytest.mark.parametrize("usual, plain", [(WORDS, "Hi"), (None, "T:Hi"), (" ", "T:Hi")])
@pytest.mark.parametrize("other_tokenizer", [False, True])
def test_the_template_for_tools(prompts, folder, usual, plain, other_tokenizer):
    (folder / "chat_template.jinja").unlink()
    options = {"tokenizer": str(folder)} if other_tokenizer else {}
    prompt = prompts({TEMPLATE: usual, f"{TEMPLATE}.tool_use": "T:" + WORDS}, **options)
    assert (prompt(), prompt(tools=[{"type": "function"}])) == (plain, "T:Hi")


def test_a_template_beside_another_tokenizer(prompts, folder):
    (folder / "chat_template.jinja").write_text(WORDS, "utf-8-sig")
    assert prompts({}, tokenizer=str(folder))() == "Hi"
    (folder / "chat_template.jinja").write_text(WORDS, "utf-16")
    with pytest.raises(GGUFError, match="chat_template.jinja: .*Save it as UTF-8"):
        prompts({}, tokenizer=str(folder))
