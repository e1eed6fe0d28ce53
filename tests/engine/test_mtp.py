# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Drafting with the file's MTP layer. On a CPU, this runs the GPU's model runner."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import train
from tests.engine import any_request
from tests.models import EXAMPLE, FIXTURES, path_of

pytestmark = pytest.mark.xdist_group("mtp")
# test_example.py shows that these are the greedy answers without drafts.
ANSWERS = {questions[0]: answer for questions, answer in train.read_dialogues()[:3]}


def mtp(tokens):
    return (
        "--speculative-config",
        f'{{"method": "mtp", "num_speculative_tokens": {tokens}}}',
    )


@pytest.fixture(scope="module")
def server(serve):
    sizes = "--max-model-len", 256, "--max-num-seqs", 4
    with serve(EXAMPLE, *sizes, *mtp(2), *any_request.OPTIONS) as running:
        yield running


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    reply = server.post("/v1/chat/completions", messages=messages, **options)
    return reply["choices"][0]["message"]["content"]


def test_the_example_accepts_drafts_and_answers_the_same(server):
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda question: ask(server, question, temperature=0), ANSWERS)
        assert list(found) == list(ANSWERS.values())
    first = server.metric('spec_decode_num_accepted_tokens_per_pos_total.*position="0"')
    assert first > server.metric("spec_decode_num_drafts_total") / 2
    assert "Skipping" not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["-pp 2", "-tp 3"])
def test_drafts_are_accepted_in_a_layout(serve, layout):
    sizes = "--max-model-len", 256, "--max-num-seqs", 4
    with serve(EXAMPLE, *sizes, *mtp(2), *layout.split()) as running:
        test_the_example_accepts_drafts_and_answers_the_same(running)


def test_top_k_and_top_p_tame_a_high_temperature(server):
    question, answer = next(iter(ANSWERS.items()))

    def is_tame(options):
        hot = {"temperature": 2, "seed": 1, "max_tokens": 12}
        return answer.startswith(ask(server, question, **hot, **options))

    cases = {}, {"top_k": 1}, {"top_p": 1e-4}, {"top_k": 500, "top_p": 1e-4}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_tame, cases)) == [False, True, True, True]


def test_a_prompt_of_one_token_is_scored_among_drafts(server):
    """The scheduler pads such a prompt with empty drafts, which are no part of it."""

    def echo():
        options = {"echo": True, "logprobs": 0, "temperature": 0, "max_tokens": 2}
        (choice,) = server.post("/v1/completions", prompt=[1], **options)["choices"]
        return choice["text"], len(choice["prompt_logprobs"])

    alone = echo()
    with ThreadPoolExecutor(1) as pool:
        options = {"prompt": [2, 3], "max_tokens": 24, "ignore_eos": True}
        other = pool.submit(server.post, "/v1/completions", **options)
        while not other.done():
            assert echo() == alone
        other.result()
    assert alone[1] == 1


def test_no_request_stops_the_server(server):
    any_request.check_survival(server, mixtures=50, share_of_extremes=0.2)


@pytest.mark.slow
def test_no_request_of_many_stops_the_server(server):
    any_request.check_survival(server, mixtures=1000)


@pytest.mark.slow
def test_rejected_drafts_leave_no_trace(serve, check_parity):
    options = (
        "--max-model-len",
        1024,
        "--max-num-seqs",
        8,
        "--tensor-parallel-size",
        2,
    )
    original = ("--hf-config-path", FIXTURES / "glm5/hf")
    with serve(path_of("glm5"), *options, *original, *mtp(1)) as server:
        check_parity(server, "glm5", "--together", "--tokens", "12")
        assert (
            server.metric("spec_decode_num_accepted_tokens_total")
            < server.metric("spec_decode_num_drafts_total") / 2
        )
