# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ten minutes of 32 clients, with cancelled requests and a cache too small for them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.models import path_of

SECONDS, CLIENTS = 600, 32
pytestmark = pytest.mark.slow


def resident_bytes(server):
    parent = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True)))


def client(server, seed, deadline):
    """Returns how many requests it finished, and how many it cancelled."""
    rng, counts = random.Random(seed), [0, 0]
    while time.monotonic() < deadline:
        shared = [rng.randrange(4)] * rng.choice([0, 48])
        prompt = shared + [rng.randrange(690) for _ in range(rng.randrange(1, 150))]
        body = {
            "prompt": prompt,
            "max_tokens": rng.randrange(1, 120),
            "ignore_eos": True,
        }
        if cancels := rng.random() < 0.25:
            with server.open("/v1/completions", **body, stream=True) as reply:
                assert reply.readline().startswith(b'data: {"id"')
        else:
            usage = server.post("/v1/completions", **body)["usage"]
            assert usage["completion_tokens"] == body["max_tokens"]
        counts[cancels] += 1
    return counts


def test_soak(serve, check_parity):
    options = (
        "--max-model-len",
        512,
        "--block-size",
        16,
        "--num-gpu-blocks-override",
        128,
    )
    with (
        serve(path_of("glm5"), *options) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        deadline = time.monotonic() + SECONDS
        clients = [
            pool.submit(client, server, seed, deadline) for seed in range(CLIENTS)
        ]
        samples = []
        while time.monotonic() < deadline:
            samples.append(resident_bytes(server))
            time.sleep(5)
        finished, cancelled = map(sum, zip(*(c.result() for c in clients), strict=True))
        preemptions = server.metric("num_preemptions_total")
        # The first quarter fills the allocators' pools.
        quarter = len(samples) // 4
        early, late = max(samples[quarter : 2 * quarter]), max(samples[-quarter:])
        print(f"{finished=} {cancelled=} {preemptions=} {early=} {late=}")

        assert finished and cancelled and preemptions
        assert late <= early * 1.01
        assert "ERROR" not in server.log() and "Traceback" not in server.log()
        check_parity(server, "glm5")
        assert server.metric("num_requests_running") == 0
