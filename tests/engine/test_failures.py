# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A start that fails or is stopped says why, and leaves no process behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.models import FORKED, path_of
from tools.check.server import launch

TWO_WORKERS = (path_of("glm5"), "--max-model-len", 256, "--tensor-parallel-size", 2)


def wait_for_exit(server, stop_at=None, stop=None):
    """Returns the processes of the server that outlive it."""
    parent, family = psutil.Process(server.process.pid), set()
    deadline = time.monotonic() + 900
    while server.process.poll() is None:
        assert time.monotonic() < deadline, server.log()[-4000:]
        with contextlib.suppress(psutil.NoSuchProcess):
            family |= set(parent.children(recursive=True))
        if stop_at and stop_at in server.log():
            stop_at = stop()
        time.sleep(0.1)
    assert len(family) >= 3  # the engine core and two workers
    _, alive = psutil.wait_procs(family, timeout=60)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_workers_error_comes_last():
    overrides = ("--hf-overrides", '{"intermediate_size": 256}')
    with launch(*TWO_WORKERS, *overrides, env=FORKED) as server:
        assert not wait_for_exit(server)
        assert server.process.returncode == 1
        log = server.log().strip()
        last = log.splitlines()[-1]
        assert "tensor blk.0.ffn_gate.weight has the shape" in last, log[-4000:]
        assert str(path_of("glm5")) in last
        assert "resource_tracker" not in log  # it may speak at any moment


# The segment stands for one of a spawned worker's, which shares this process's tracker.
LEAKING_START = """
from multiprocessing.shared_memory import SharedMemory
from vllm.v1.engine import startup_failure

@startup_failure.reported_by
def launch():
    SharedMemory(create=True, size=1)
    try:
        raise OSError("the cause")
    except OSError:
        startup_failure.record("Worker 0")
    yield
    raise RuntimeError("initialization failed")

list(launch())
"""


def test_leaked_shared_memory_adds_nothing_after_the_cause(tmp_path):
    command = [sys.executable, "-c", LEAKING_START]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.endswith("Worker 0 failed first, with OSError: the cause\n")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["Loading model from scratch", "startup complete"])
@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C"])
def test_a_signal_ends_every_process(moment, how):
    with launch(*TWO_WORKERS) as server:

        def stop():
            if how == "SIGTERM":
                server.process.terminate()
            else:  # a terminal signals the whole group
                os.killpg(server.process.pid, signal.SIGINT)

        assert not wait_for_exit(server, moment, stop)
