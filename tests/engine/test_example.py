# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The example model through the OpenAI API, with each of vLLM's sampling options."""

import bisect
import math
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from examples import demo, train
from tests.engine import any_request
from tests.models import EXAMPLE
from tools.check.server import VLLM

pytestmark = pytest.mark.xdist_group("example")
HOT = {"temperature": 2}
QUESTION = "What is GGUF?"
ANSWERS = {questions[0]: answer for questions, answer in train.read_dialogues()}


@pytest.fixture(scope="module")
def server(serve):
    with serve(EXAMPLE, *any_request.OPTIONS) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    def chat(question=QUESTION, **options):
        options = {"temperature": 0, "max_tokens": 80} | options
        messages = [{"role": "user", "content": question}]
        return server.post("/v1/chat/completions", messages=messages, **options)[
            "choices"
        ]

    return chat


def text(choices):
    return choices[0]["message"]["content"]


def test_it_is_small_and_knows_its_text(server, chat):
    assert EXAMPLE.stat().st_size <= 10_000_000
    with ThreadPoolExecutor(8) as pool:
        assert [text(choices) for choices in pool.map(chat, ANSWERS)] == list(
            ANSWERS.values()
        )
    assert chat()[0]["finish_reason"] == "stop"
    assert "tokens per second" in demo.ask(server, QUESTION)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has its graphs")
def test_a_cpu_replays_steps_and_touches_only_the_cache_in_use(server, chat):
    chat()
    assert "Decode steps are replayed" in server.log()
    size = float(re.search(r"The KV cache takes ([\d.]+) GiB", server.log())[1])
    children = psutil.Process(server.process.pid).children()
    maps = [m for child in children for m in child.memory_maps(grouped=False)]
    cache = min(maps, key=lambda m: abs(m.size - size * 2**30))
    assert 0 < cache.rss < cache.size / 2


def test_a_seed_fixes_the_sample_in_any_batch(chat):
    def sample(seed):
        return text(chat(**HOT, seed=seed, max_tokens=30))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(sample, [1, 2, 3, 4, 5, -6]))
    assert len(set(together)) > 3
    assert [sample(1), sample(-6)] == [together[0], together[-1]]


def test_samples_follow_the_distribution(server):
    prompt = {"prompt": "[gMASK]<sop><|user|>What is", "max_tokens": 1}
    reply = server.post("/v1/completions", **prompt, logprobs=5, temperature=0)
    top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
    samples = server.post("/v1/completions", **prompt, n=600, temperature=1, seed=0)
    counts = Counter(choice["text"] for choice in samples["choices"])
    assert math.exp(max(top.values())) < 0.6
    for token, logprob in top.items():
        expected = 600 * math.exp(logprob)
        assert abs(counts[token] - expected) < 4 * math.sqrt(expected) + 1


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}])
def test_truncation_tames_a_high_temperature(chat, option):
    assert text(chat(**HOT, seed=1)) != ANSWERS[QUESTION]
    assert text(chat(**HOT, seed=1, **option)) == ANSWERS[QUESTION]


def test_bias_penalties_and_bans(server, chat):
    word, other = (
        server.post("/tokenize", prompt=w)["tokens"][0] for w in (" file", " of")
    )
    assert text(chat(logit_bias={word: 100}, max_tokens=3)) == " file" * 3
    pair = {"allowed_token_ids": [word, other], "max_tokens": 30}
    words = text(chat(**pair)).split()
    assert len(words) == 30 and set(words) <= {"file", "of"}
    assert not text(chat(bad_words=["GGUF"])).startswith("GGUF")
    repeated = {"logit_bias": {word: 30}, "max_tokens": 30}
    assert text(chat(**repeated)) == " file" * 30
    assert text(chat(**repeated, frequency_penalty=2)) != " file" * 30
    assert text(chat(**repeated, repetition_penalty=50)) != " file" * 30


def test_presence_penalty_lowers_only_tokens_seen(server):
    def ids(bias, **options):
        options |= {"max_tokens": 2, "temperature": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", prompt=[1], logit_bias=bias, **options)
        return reply["choices"][0]["token_ids"]

    # With the first token given, find the bias at which the second flips.
    def least_repeating(**options):
        options["allowed_token_ids"] = [5, 6]
        return bisect.bisect(
            range(-400, 400), False, key=lambda n: ids({5: n / 10}, **options) == [5, 5]
        )

    plain = least_repeating()
    assert plain <= least_repeating(presence_penalty=2) <= plain + 21
    assert least_repeating(presence_penalty=-2) != least_repeating(presence_penalty=2)


def test_stops_and_lengths(server, chat):
    assert text(chat(stop=["llama"])) == ANSWERS[QUESTION].partition("llama")[0]
    (choice,) = chat("Thank you.", min_tokens=40, max_tokens=40, logprobs=True)
    assert len(choice["logprobs"]["content"]) == 40
    assert len(chat(n=3, temperature=1)) == 3


def test_structured_output(chat):
    assert text(chat(structured_outputs={"choice": ["yes", "no"]})) in ("yes", "no")
    assert re.fullmatch(
        r"\d{3}-[a-z]{2}",
        text(chat(structured_outputs={"regex": r"[0-9]{3}-[a-z]{2}"})),
    )


def test_no_request_stops_the_server(server, chat):
    any_request.check_survival(server, mixtures=600)
    assert text(chat()) == ANSWERS[QUESTION]


def test_a_prompt_that_ends_in_u_fffd_is_not_repeated(server):
    word = server.post("/tokenize", prompt=" file")["tokens"][0]
    body = {"prompt": "What is \ufffd", "max_tokens": 2, "allowed_token_ids": [word]}
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == " file file"
    with server.open("/v1/completions", **body, stream=True) as reply:
        assert (
            "".join(re.findall('"text":"(.*?)"', reply.read().decode())) == " file" * 2
        )


def test_a_broken_file_gets_one_message(tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(EXAMPLE.read_bytes()[:1_000_000])
    command = [VLLM, "serve", path, "--host", "127.0.0.1", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr
    assert f"error: {path}: the file was cut short" in result.stderr.splitlines()[-1]
