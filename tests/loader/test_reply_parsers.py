# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The parsers that a template gets, and what they make of a model's reply."""

import copy
import json
import re
import shutil
from types import SimpleNamespace

import pytest

from tests.loader.vocabularies import CONTROL, byte_level, tokenizer_of
from tests.models import config_folder, path_of, write
from vllm.entrypoints.cli import gguf
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.transformers_utils.gguf.resolve import resolve_tokenizer
from vllm.transformers_utils.gguf.tokenizers.reply_parsers import (
    reasoning_parser_for,
    tool_parser_for,
)
from vllm.utils.argparse_utils import FlexibleArgumentParser

ARGUMENTS = '{"city": "Rome"}'
JSON_CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
DEEPSEEK_CALL = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>"
)
# For each parser, a call in its models' format.
CALLS = {
    "deepseek_v3": DEEPSEEK_CALL.format(
        f"function<｜tool▁sep｜>f\n```json\n{ARGUMENTS}\n```"
    ),
    "deepseek_v31": DEEPSEEK_CALL.format(f"f<｜tool▁sep｜>{ARGUMENTS}"),
    "deepseek_v32": (
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="city" string="true">Rome</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>"
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "glm47": (
        "<tool_call>f<arg_key>city</arg_key><arg_value>Rome</arg_value></tool_call>"
    ),
    "qwen3_coder": (
        "<tool_call>\n<function=f>\n<parameter=city>\nRome\n</parameter>\n"
        "</function>\n</tool_call>"
    ),
    "hermes": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    "mistral": f"[TOOL_CALLS][{JSON_CALL}]",
    "mistral, newer": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
    "granite": f"<|tool_call|>[{JSON_CALL}]",
    "llama3_json": f'<|python_tag|>{{"name": "f", "parameters": {ARGUMENTS}}}',
}
MARKER = r"<\|.*?\|>|<｜tool.*?｜>|｜DSML｜|</?(?:think|tool_call|arg_\w+)>|\[[A-Z_]+\]"
THINK = ["<think>", "</think>"]
DEEPSEEK, KIMI = "<｜Assistant｜>", "<|im_assistant|>"
ROLE_MARKERS = {"granite": "<|start_of_role|>", "llama3_json": "<|start_header_id|>"}


def template(end, history=""):
    """`history` is what the template would write for earlier answers."""
    past = f"{{% if messages[1] %}}{history}{{% endif %}}"
    return past + "{{ messages[0].content }}" + end


CLOSES = "{{ '<think></think>' if enable_thinking is false }}"
OPENS = "{{ '<think>' if thinking else '</think>' }}"
GLM = "[gMASK]{{ tools }}" + template(CLOSES, CALLS["glm47"])
# A model, its template, the reasoning parser, and how a reply starts.
MODELS = {
    "R1": (template(DEEPSEEK + "<think>\n"), "deepseek_r1", "Hm</think>"),
    "R1-0528": (template(DEEPSEEK, "</think>"), "deepseek_r1", "<think>Hm</think>"),
    "V3": (template(DEEPSEEK), None, ""),
    "V3.1": (template(DEEPSEEK + OPENS), "deepseek_v3", ""),
    "V3.1, on by default": (
        template(DEEPSEEK + "{{ '</think>' if thinking is false else '<think>' }}"),
        "holo2",
        "Hm</think>",
    ),
    "GLM-4.5": (GLM, "glm45", "<think>Hm</think>"),
    "GLM-5": (template("[gMASK]<think>"), "glm45", "Hm</think>"),
    "Kimi K2": (template(KIMI), None, ""),
    "Kimi K2 Thinking": (template(KIMI, "</think>"), "kimi_k2", "<think>Hm</think>"),
    "Qwen3": (template(CLOSES), "qwen3", "<think>Hm</think>"),
    "Qwen3 Instruct": (template("", "<think></think>"), None, ""),
    "switched by a message": (template("<think>", "/no_think"), None, ""),
    "refusing": ("{{ raise_exception('no') }}<think>", None, ""),
}
_CONFIG = SimpleNamespace(model_type="", quantization_config={"quant_method": "gguf"})
GGUF_MODEL = SimpleNamespace(hf_config=_CONFIG, hf_text_config=_CONFIG)
FIELDS = "name", "arguments"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]


def vocabulary(text):
    """Each marker is a control token, as a converter may have it."""
    return byte_level(dict.fromkeys(re.findall(MARKER, text) + THINK, CONTROL))


def read_reply(text, reasoning, tools, /, **asked):
    """Reasoning, content and calls, which have to be the same if streamed."""
    tokenizer = tokenizer_of(vocabulary(text + CALLS.get(tools, "")))
    make = ParserManager.get_parser(tools, reasoning, bool(tools), tokenizer=tokenizer)
    request = ChatCompletionRequest(messages=[], **copy.deepcopy(asked))
    whole, streaming = (
        make(tokenizer, request.tools, model_config=GGUF_MODEL) for _ in range(2)
    )
    request = whole.adjust_request(request)
    ids, skips = tokenizer.encode(text), request.skip_special_tokens is not False

    shown = tokenizer.decode(ids, skip_special_tokens=skips)
    thought, content, calls = whole.parse(shown, request, bool(tools), ids)
    names, arguments = ([getattr(c, k) for c in calls or ()] for k in FIELDS)
    found = thought or "", content or "", "".join(names), "".join(arguments)

    deltas = [
        streaming.parse_delta(
            tokenizer.decode([index], skip_special_tokens=skips),
            [index],
            request,
            [0],
            finished=count == len(ids),
        )
        for count, index in enumerate(ids, 1)
    ]
    deltas = list(filter(None, deltas))
    parts = [call.function for delta in deltas for call in delta.tool_calls]
    streamed = joined(deltas, "reasoning", "content") + joined(parts, *FIELDS)
    assert streamed == found
    return *found[:3], json.loads(found[3] or "null")


def joined(items, *fields):
    return tuple("".join(getattr(item, f) or "" for item in items) for f in fields)


@pytest.mark.parametrize("kind", CALLS)
def test_tool_calls_are_read(kind):
    name, call = kind.partition(",")[0], CALLS[kind]
    source = template(ROLE_MARKERS.get(name, ""), call)
    assert tool_parser_for(source, vocabulary(call)["tokenizer.ggml.tokens"]) == name
    assert read_reply(call, None, name, tools=TOOLS) == ("", "", "f", {"city": "Rome"})


@pytest.mark.parametrize("name", [kind for kind in CALLS if "," not in kind])
def test_without_tools_an_answer_in_json_stays_whole(name):
    answer = '{"name": "Rome", "parameters": {}}'
    assert read_reply(answer, None, name) == ("", answer, "", None)


@pytest.mark.parametrize("model", MODELS)
def test_reasoning_is_told_from_the_answer(model):
    source, name, start = MODELS[model]
    assert reasoning_parser_for(source, THINK) == name
    if name:
        thought = "Hm" if start else ""
        assert read_reply(start + "Yes", name, None) == (thought, "Yes", "", None)


@pytest.mark.parametrize(
    "reasoning, tools",
    [
        ("deepseek_r1", "deepseek_v3"),
        ("holo2", "deepseek_v31"),
        ("holo2", "deepseek_v32"),
        ("glm45", "glm47"),
        ("kimi_k2", "kimi_k2"),
        ("qwen3", "hermes"),
    ],
)
def test_a_call_after_reasoning(reasoning, tools):
    reply = "<think>Hm</think>" + CALLS[tools]
    found = read_reply(reply, reasoning, tools, tools=TOOLS)
    assert found == ("Hm", "", "f", {"city": "Rome"})


def test_no_parser_is_chosen_that_the_vocabulary_cannot_serve():
    assert reasoning_parser_for(template("<think>"), []) is None
    assert tool_parser_for(template("", CALLS["deepseek_v3"]), []) is None


@pytest.fixture(scope="module")
def command_line():
    parser = FlexibleArgumentParser()
    commands = parser.add_subparsers(dest="subparser")
    for command in (ServeSubcommand(), *gguf.cmd_init()):
        command.subparser_init(commands)
    return parser


@pytest.fixture
def settle(command_line, tmp_path):
    """The reasoning parser, the tool parser, and whether the latter is in use."""

    def settle(*flags, source=GLM, model=None):
        keys = {"general.architecture": "llama", "tokenizer.chat_template": source}
        model = model or write(tmp_path / "m.gguf", keys | vocabulary(GLM), {})
        args = command_line.parse_args(["serve", *map(str, (model, *flags))])
        gguf.complete_arguments(args)
        ServeSubcommand().validate(args)
        return (
            args.reasoning_parser,
            args.tool_call_parser,
            args.enable_auto_tool_choice,
        )

    return settle


def test_the_log_names_the_defaults(settle, log):
    log.set_level("INFO", "vllm")
    assert settle() == ("glm45", "glm47", True)
    assert "Using --reasoning-parser glm45" in log.text
    assert "--tool-call-parser none turns it off" in log.text


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--reasoning-parser", "qwen3"], ("qwen3", "glm47", True)),
        (["--reasoning-parser", "none"], ("", "glm47", True)),
        (["--reasoning-parser", ""], ("", "glm47", True)),
        (["--structured-outputs-config.reasoning_parser=qwen3"], ("", "glm47", True)),
        (["--tool-call-parser", "hermes"], ("glm45", "hermes", True)),
        (["--tool-call-parser", "none"], ("glm45", None, False)),
        (["--enable-auto-tool-choice"], ("glm45", "glm47", True)),
        (["--no-enable-auto-tool-choice"], ("glm45", None, False)),
        (["--chat-template", template(CLOSES)], ("qwen3", None, False)),
        (["--skip-tokenizer-init"], ("", None, False)),
        (["--runner", "pooling"], ("", None, False)),
    ],
)
def test_a_flag_wins(settle, flags, expected):
    assert settle(*flags) == expected


def test_the_template_of_another_tokenizer_decides(settle, tmp_path):
    model = path_of("glm52")
    folder = shutil.copytree(resolve_tokenizer(model), tmp_path / "hf")
    config_folder(folder, "glm52")
    (folder / "chat_template.jinja").write_text(template(CLOSES, CALLS["hermes"]))
    assert settle("--tokenizer", folder, model=model) == ("qwen3", "hermes", True)


def test_other_models_keep_the_stock_defaults(settle, tmp_path):
    assert settle(model=config_folder(tmp_path / "hf", "glm5")) == ("", None, False)
    flint = config_folder(tmp_path / "f", "glm5", architectures=["FlintForCausalLM"])
    assert settle("--hf-config-path", flint) == ("", None, False)


def test_an_unusable_template_is_reported_at_the_start(settle, log, tmp_path):
    assert settle(source="vicuna") == ("", None, False)
    assert re.search("m.gguf: chats will be refused.*--chat-template", log.text)
    for encoding, cause in (("utf-16", "Save it as UTF-8"), ("utf-16-le", "in UTF-8")):
        (path := tmp_path / f"{encoding}.jinja").write_text(GLM, encoding)
        with pytest.raises(SystemExit, match=f"error: .*{path.name}: .*{cause}"):
            settle("--chat-template", path)
