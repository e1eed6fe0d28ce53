# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A GLM-5 file from a hub, through the `openai` client, with GLM's own parsers."""

import json
import os
import subprocess

import httpx
import numpy as np
import openai
import pytest

from tests.hub import REPOSITORY, running_hub
from tests.models import FORKED, metadata_of, rewrite, values_of
from tools.check.server import VLLM

pytestmark = pytest.mark.xdist_group("api")
MODEL = f"{REPOSITORY}:ud-q4_k_xl"
THOUGHT, ANSWER = ("Let me", " look."), ("It is", " sunny", " today.")
CALL = (
    *("<tool_call>", "get_weather", "<arg_key>", "city", "</arg_key>"),
    *("<arg_value>", "Paris", "</arg_value>", "</tool_call>"),
)
# After each token, the model says the next of its first script, or else of its second.
SCRIPTS = (
    ("<think>", *THOUGHT, "</think>", *CALL, "<|observation|>"),
    ("</think>", *ANSWER, "<|user|>"),
)
TEMPLATE = (
    "[gMASK]<sop>{% for tool in tools or [] %}<|system|>{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "<|assistant|><think>"
)
QUESTION = [{"role": "user", "content": "How is the weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
TOKENS = metadata_of("glm5")["tokenizer.ggml.tokens"]
TOKENS += [token for token in (*THOUGHT, *ANSWER, *CALL) if token not in TOKENS]
NO_CALL = {"logit_bias": {TOKENS.index("<tool_call>"): -100}}


def scripted_glm5(path):
    """Its layers add nothing, so its embeddings and its head decide what follows."""
    table, head = np.zeros((2, len(TOKENS), 256))
    table[:, 0] = 1
    head[:, 0] = [-0.1 * any(space in token for space in "ĠĊĉč") for token in TOKENS]
    places = {}
    for strength, script in zip((3, 2), SCRIPTS, strict=True):
        for token, following in zip(script, script[1:], strict=False):
            place = places.setdefault(token, len(places) + 1)
            table[TOKENS.index(token), place] = 1
            head[TOKENS.index(following), place] = strength
    tensors = {
        name: np.zeros_like(values)
        for name, values in values_of("glm5").items()
        if "attn_output" in name or "ffn_down" in name
    }
    tensors |= {"token_embd.weight": table, "output.weight": head}
    tensors["output_norm.weight"] = np.ones(256)
    kinds = metadata_of("glm5")["tokenizer.ggml.token_type"]
    metadata = {
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": kinds + [4] * (len(TOKENS) - len(kinds)),
        "tokenizer.chat_template": TEMPLATE,
    }
    return rewrite("glm5", path, metadata, tensors)


@pytest.fixture(scope="module")
def hub_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    content = scripted_glm5(folder / "m.gguf").read_bytes()
    with running_hub(main={"UD-Q4_K_XL/GLM-5-UD-Q4_K_XL.gguf": content}) as hub:
        yield hub.environment(folder) | FORKED


@pytest.fixture(scope="module")
def server(serve, hub_environment):
    """No flag names a parser."""
    with serve(MODEL, "--max-model-len", 1024, **hub_environment) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    client = openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        http_client=httpx.Client(trust_env=False),
    )
    assert [model.id for model in client.models.list()] == [MODEL]

    def chat(**options):
        options = {"temperature": 0, "max_tokens": 100} | options
        reply = client.chat.completions.create(
            model=MODEL, messages=QUESTION, **options
        )
        return (
            [c.choices[0] for c in reply] if "stream" in options else reply.choices[0]
        )

    return chat


def joined(choices, field):
    return "".join(getattr(choice.delta, field, None) or "" for choice in choices)


def test_reasoning_and_a_stop_token(chat):
    choice = chat(**NO_CALL)
    assert choice.message.reasoning == "".join(THOUGHT)
    assert choice.message.content == "".join(ANSWER)
    assert (choice.finish_reason, choice.stop_reason) == (
        "stop",
        TOKENS.index("<|user|>"),
    )


def test_a_plain_completion_does_not_wait_for_reasoning_to_end(server):
    bound = {"structured_outputs": {"choice": ["yes", "no"]}, "temperature": 0}
    reply = server.post("/v1/completions", prompt="Well?", **bound)
    assert reply["choices"][0]["text"] in ("yes", "no")


def test_streaming_and_a_stop_string(chat):
    choices = chat(**NO_CALL, stream=True, stop=" today")
    assert joined(choices, "reasoning") == "".join(THOUGHT)
    assert joined(choices, "content") == "It is sunny"
    assert len(choices) > 2 and choices[-1].finish_reason == "stop"


def test_a_tool_call(chat):
    choice = chat(tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert choice.message.reasoning == "".join(THOUGHT) and not choice.message.content


def test_a_streamed_tool_call(chat):
    choices = chat(tools=TOOLS, stream=True)
    parts = [call.function for c in choices for call in c.delta.tool_calls or ()]
    assert "".join(part.name or "" for part in parts) == "get_weather"
    assert json.loads("".join(p.arguments or "" for p in parts)) == {"city": "Paris"}
    assert choices[-1].finish_reason == "tool_calls"


def test_a_json_schema_binds_the_answer_after_the_reasoning(chat):
    schema = {
        "type": "object",
        "properties": {"sky": {"enum": ["clear", "grey"]}, "dry": {"type": "boolean"}},
        "required": ["sky", "dry"],
        "additionalProperties": False,
    }
    named = {"name": "weather", "schema": schema}
    choice = chat(response_format={"type": "json_schema", "json_schema": named})
    answer = json.loads(choice.message.content)
    assert answer.keys() == {"sky", "dry"} and answer["sky"] in ("clear", "grey")
    assert type(answer["dry"]) is bool and choice.finish_reason == "stop"
    assert choice.message.reasoning == "".join(THOUGHT)


RANDOM = "--dataset-name random --random-input-len 16 --random-output-len 4"
ENGINE = "--max-model-len 256"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, result",
    [
        (
            f"serve {RANDOM} --num-prompts 3 --base-url URL",
            "Total generated tokens: 12",
        ),
        (
            f"throughput {RANDOM} --num-prompts 3 {ENGINE}",
            "Total num output tokens: 12",
        ),
    ],
    ids=["serve", "throughput"],
)
def test_vllm_bench(server, hub_environment, command, result):
    words = [
        VLLM,
        "bench",
        *command.replace("URL", server.url).split(),
        "--model",
        MODEL,
    ]
    env = os.environ | hub_environment | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert result in " ".join(done.stdout.split())
