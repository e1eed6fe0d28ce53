# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fixtures under tensor parallelism, with steps split in two and without."""

import contextlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.rehearsal.backends import uses_fused_layer
from tests.engine.test_context import check_drafts
from tests.engine.test_parallel import DCP, MTP, TP, slow
from tests.models import EXAMPLE, FIXTURES, NAMES, ROOT, original_config, path_of
from tools.check import parity
from tools.check.gpu_kit.jobs import late_compilations
from tools.check.rehearsal.kernels import SWITCH

THRESHOLD = 32
OVERLAP = f"--dbo-prefill-token-threshold {THRESHOLD}"


@pytest.fixture
def watch(rehearse):
    @contextlib.contextmanager
    def watch(model, options, worker="Watched", **env):
        worker = "--worker-cls", f"tests.engine.rehearsal.watched.{worker}"
        # The longest fixture's prompt then fits one step.
        options = "--max-num-batched-tokens", 1024, *options.split(), *worker
        with rehearse(model, *options, PYTHONPATH=str(ROOT), **env) as server:
            server.wait_until_ready()
            yield server

    return watch


def steps_of(server):
    lines = re.findall(r"STEP (\{.*\})", server.log())
    return [SimpleNamespace(**json.loads(line)) for line in lines]


@contextlib.contextmanager
def decoding(server):
    options = {"prompt": [1, 2], "max_tokens": 1000, "ignore_eos": True}
    with server.open("/v1/completions", stream=True, **options) as stream:
        stream.readline()
        yield


def check_a_prefix_of_the_same_step(server, name):
    """Five prompts reuse the blocks that a longer one fills in their own step."""
    with np.load(FIXTURES / name / "reference.npz") as reference:
        ids, logprobs = reference["long.ids"].tolist(), reference["long.logprobs"]
    lengths = range(len(ids), len(ids) - 6, -1)
    options = {"max_tokens": 1, "logprobs": 20, "return_tokens_as_token_ids": True}
    options["prompt"] = [ids[:length] for length in lengths]
    with decoding(server):  # so that they arrive while the engine is busy
        for attempt in range(20):
            earlier = len(steps_of(server))
            reply = server.post("/v1/completions", cache_salt=f"{attempt}", **options)
            steps = steps_of(server)[earlier:]
            if any(len(s.tokens) > 6 and max(s.tokens) == len(ids) for s in steps):
                break
        else:
            pytest.fail("The prompts never shared a step.")
    rows = [choice["logprobs"]["top_logprobs"][0] for choice in reply["choices"]]
    error, _ = parity.median_errors(
        [{parity.token_id(token): x for token, x in row.items()} for row in rows],
        [dict(enumerate(logprobs[length - 1])) for length in lengths],
    )
    limit = parity.read_json(FIXTURES / name / "limits.json")["long"]["worst window"]
    assert error < limit, "a prefix was read too soon"


@pytest.fixture
def check_in_mixed_batches(check_parity):
    def check(server, name):
        """Returns the steps. A stream of decode goes on beside the first prompts."""
        with decoding(server):
            check_parity(server, name, "--together")
        check_parity(server, name, "--prompts", "long", "--tokens", "4")
        return steps_of(server)

    return check


def layouts():
    for name in NAMES:
        for ranks in (2, 4):
            for options in (OVERLAP, "--no-enable-dbo"):
                yield slow(name, f"{TP} {ranks} {options}")
    yield "glm52", f"{TP} 2 {OVERLAP} {DCP} 2"
    yield slow("glm52", f"{TP} 2 {OVERLAP} --enable-dbo --max-num-batched-tokens 75")
    yield slow("glm5", f"{TP} 2 {OVERLAP} {MTP}=2")
    yield slow("glm52", f"{TP} 2 {OVERLAP} -cc.use_inductor_graph_partition=true")
    yield slow("glm52", f"{TP} 2 {OVERLAP} --kv-offloading-size 0.1")


@pytest.mark.parametrize("name, options", list(layouts()))
def test_a_fixture(watch, check_in_mixed_batches, name, options):
    with watch(path_of(name), options) as server:
        steps = check_in_mixed_batches(server, name)
        if OVERLAP in options and "--max-num-batched-tokens" not in options:
            check_a_prefix_of_the_same_step(server, name)
    overlaps, is_sparse = OVERLAP in options, "index_topk" in original_config(name)
    most_in_decode = 3 if MTP in options else 1
    decode = [step for step in steps if max(step.tokens) == most_in_decode]
    mixed = [s for s in steps if min(s.tokens) <= most_in_decode < max(s.tokens)]
    for step in steps:
        assert step.is_split == (overlaps and sum(step.tokens) >= THRESHOLD)
    assert any(step.is_split == overlaps for step in mixed)
    assert any(s.is_divided and s.is_split == overlaps for s in steps) == is_sparse
    assert decode and not any(step.is_divided for step in decode)
    # A prompt's last chunk may be as short as a step of decode.
    assert sum(step.in_full_graph for step in decode) > 0.8 * len(decode)


@pytest.mark.slow
def test_the_rehearsal_shows_halves_that_share_a_top_k(watch, check_parity):
    with (
        watch(path_of("glm52"), f"{TP} 2 {OVERLAP}", "SharedRows") as server,
        pytest.raises(AssertionError, match="FAIL long prefill"),
    ):
        check_parity(server, "glm52", "--prompts", "long", "--tokens", "4")


@pytest.mark.slow
def test_the_rehearsal_shows_a_prefix_that_is_read_too_soon(watch):
    with (
        watch(path_of("glm52"), f"{TP} 2 {OVERLAP}", "StockOrder") as server,
        pytest.raises(AssertionError, match="read too soon"),
    ):
        check_a_prefix_of_the_same_step(server, "glm52")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--enforce-eager"])
def test_the_gpus_own_kernels(watch, check_parity, options):
    """Without graphs, the fused layer would take halves of up to 128 tokens."""
    options = (
        f"{TP} 2 {OVERLAP} --max-num-seqs 2 --max-num-batched-tokens 257 {options}"
    )
    with watch(path_of("glm52"), options, **{SWITCH: "1"}) as server:
        check_parity(server, "glm52", "--prompts", "medium", "long", "--tokens", "8")
        server.post("/v1/completions", prompt=list(range(1, 258)), max_tokens=1)
        steps = steps_of(server)
        assert uses_fused_layer(server) and not late_compilations(server.log())
    assert steps[-1].tokens == [257] and steps[-1].is_split and steps[-1].is_divided


@pytest.mark.slow
def test_decode_is_split_if_the_user_asks(watch, check_in_mixed_batches):
    options = f"{TP} 2 {OVERLAP} --dbo-decode-token-threshold 3"
    with watch(path_of("glm52"), options) as server:
        steps = check_in_mixed_batches(server, "glm52")
    assert any(step.is_split and max(step.tokens) == 1 for step in steps)


@pytest.mark.slow
def test_drafts_are_still_accepted(rehearse):
    """Wrong drafts would change no token, and only cost speed."""
    options = f"{TP} 2 --dbo-prefill-token-threshold 2 --max-model-len 256 {MTP}=2"
    with rehearse(EXAMPLE, *options.split()) as server:
        server.wait_until_ready()
        check_drafts(server)
        assert "Dual batch overlap is enabled" in server.log()
