# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm serve` exits with 1 when its engine dies, and with 0 when it is stopped."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.models import EXAMPLE, FORKED
from tools.check.server import free_port, launch

SMALL = EXAMPLE, "--max-model-len", 64, "--max-num-seqs", 2
ENV = FORKED | {"TRITON_INTERPRET": "0"}
slow = pytest.mark.slow


@contextlib.contextmanager
def ready(*options):
    with launch(*SMALL, *options, env=ENV) as server:
        server.wait_until_ready()
        yield server


def child(server, title):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return next(process for process in children if title in " ".join(process.cmdline()))


def status(server):
    return server.process.wait(300)


@pytest.mark.parametrize(
    "options, victim, how",
    [
        ("", "EngineCore", signal.SIGKILL),
        pytest.param("", "EngineCore", signal.SIGTERM, marks=slow),
        pytest.param("--tensor-parallel-size 2", "Worker", signal.SIGKILL, marks=slow),
        pytest.param("--api-server-count 2", "EngineCore", signal.SIGKILL, marks=slow),
        pytest.param("--api-server-count 2", "EngineCore", signal.SIGTERM, marks=slow),
    ],
)
def test_a_death_is_an_error(options, victim, how):
    with ready(*options.split()) as server:
        child(server, victim).send_signal(how)
        assert status(server) == 1, server.log()[-4000:]


@slow
@pytest.mark.parametrize("options", ["", "--api-server-count 2"])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_is_no_error(options, how):
    with ready(*options.split()) as server:  # as systemd and a terminal send them
        os.killpg(server.process.pid, how)
        assert status(server) == 0, server.log()[-4000:]


@slow
@pytest.mark.parametrize("dies", [True, False])
def test_a_headless_node(dies):
    shared = "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port"
    shared = *SMALL, *shared, free_port(), "--data-parallel-size-local"
    with (
        launch(*shared, 0, env=ENV) as head,
        launch(*shared, 1, "--headless", env=ENV) as node,
    ):
        head.wait_until_ready()
        if dies:
            child(node, "EngineCore").kill()
        else:
            node.process.terminate()
        assert status(node) == dies, node.log()[-4000:]
