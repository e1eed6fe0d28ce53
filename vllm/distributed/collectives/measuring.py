# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the probe, and comes back in time whatever becomes of it."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from vllm import envs
from vllm.distributed.collectives.candidates import Candidate, candidates_for
from vllm.distributed.collectives.results import NO_TIME, Group, Measurements, Trial

REQUEST, TRIALS = "request", "trials"
SECONDS = 480
_GRACE_SECONDS = 10
_ON_THIS_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def end_processes(pids: Sequence[int | None]) -> None:
    """Kills them and their compilers, and waits a while for the GPUs to be freed."""
    processes = []
    for pid in filter(None, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid)
            processes += [parent, *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs([p for p in processes if p.pid in pids], _GRACE_SECONDS)


def _run_probe(folder: Path, seconds: float) -> str:
    """Returns why the candidates that it did not reach have no result."""
    command = [sys.executable, "-m", f"{__package__}.probe", str(folder)]
    with open(folder / "log", "w+", errors="replace") as log:
        output = None if envs.VLLM_LOGGING_LEVEL == "DEBUG" else log
        probe = subprocess.Popen(
            command,
            env=_ON_THIS_MACHINE | dict(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            status = probe.wait(seconds + _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return NO_TIME
        finally:
            if probe.poll() is None:
                end_processes([probe.pid])
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2]
    return f"the probe ended with status {status}: {last_line}"


def measure(
    group: Group,
    seconds: float = SECONDS,
    candidates: Sequence[Candidate] | None = None,
) -> Measurements:
    """Checks and times the candidates, within about `seconds`. NCCL's come first."""
    candidates = candidates_for(group) if candidates is None else candidates
    with tempfile.TemporaryDirectory(
        prefix="vllm-all-reduce-", ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        # On Linux, all processes share this clock.
        request = group, candidates, time.monotonic() + seconds
        (folder / REQUEST).write_bytes(pickle.dumps(request))
        (folder / TRIALS).write_bytes(pickle.dumps([]))
        cause = _run_probe(folder, seconds)
        trials = pickle.loads((folder / TRIALS).read_bytes())
    rest = [Trial(each.name, failure=cause) for each in candidates[len(trials) :]]
    return Measurements((*trials, *rest))
