# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One server with MTP and the fp8 cache, through sleep and reloading."""

import contextlib
import urllib.error

import pytest

from examples import train
from tests.engine.rehearsal.test_on_the_host import UPLOADED
from tests.engine.rehearsal.test_planted_faults import UNCOMPILED
from tests.engine.test_mtp import mtp
from tests.models import EXAMPLE, path_of

pytestmark = pytest.mark.xdist_group("sleep")


@contextlib.contextmanager
def sleeper(rehearse, model, *options):
    options += *mtp(2), "--kv-cache-dtype", "fp8", "--enable-sleep-mode"
    options += "--n-cpu-moe", 2, "--cpu-moe-upload-tokens", 64  # one layer of two
    with rehearse(model, *options, VLLM_SERVER_DEV_MODE="1") as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(UNCOMPILED, id="graphs"),
        pytest.param((), id="compiled", marks=pytest.mark.slow),
    ],
)
def server(rehearse, request):
    with sleeper(rehearse, path_of("glm5"), *request.param) as server:
        yield server


def answer(server):
    server.open("/reset_prefix_cache").close()
    options = {"temperature": 0, "max_tokens": 24, "logprobs": 0, "ignore_eos": True}
    reply = server.post("/v1/completions", prompt=list(range(5, 90)), **options)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def accepted_drafts(server):
    server.open("/reset_prefix_cache").close()
    before = server.metric("spec_decode_num_accepted_tokens_total")
    (question, *_), _ = train.read_dialogues()[0]
    messages = [{"role": "user", "content": question}]
    server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)
    return server.metric("spec_decode_num_accepted_tokens_total") - before


def sleep_and_wake(server, level):
    server.post(f"/sleep?level={level}")
    server.post("/wake_up?tags=weights")
    try:
        if level == 2:  # which has discarded them
            reload(server)
    finally:  # or the next test's request would wait for a sleeping engine
        server.post("/wake_up?tags=kv_cache")


def reload(server, **kwargs):
    server.open("/collective_rpc", method="reload_weights", kwargs=kwargs).close()


def test_parity(server, check_parity):
    check_parity(server, "glm5", "--together")
    assert server.metric("spec_decode_num_drafts_total") > 0
    assert "CUDA graphs (FULL)" in server.log() and UPLOADED in server.log()


@pytest.mark.parametrize("level", [1, 2])
def test_answers_are_the_same_after_sleep(server, level):
    expected = answer(server)
    sleep_and_wake(server, level)
    assert answer(server) == expected


@pytest.mark.slow
def test_the_mtp_layer_outlasts_a_deep_sleep(rehearse):
    """It takes a trained model to show this: a fixture's drafts are random."""
    with sleeper(rehearse, EXAMPLE, "--max-model-len", 256) as server:
        expected = accepted_drafts(server)
        sleep_and_wake(server, 2)
        assert accepted_drafts(server) == expected > 0


def test_another_file_is_refused_and_the_weights_stay(server):
    expected = answer(server)
    with pytest.raises(urllib.error.HTTPError):
        reload(server, weights_path=str(path_of("glm52")))
    assert "cannot be replaced from another checkpoint" in server.log()
    assert answer(server) == expected
