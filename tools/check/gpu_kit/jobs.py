# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The types of job: a command, and a server that is checked against a fixture."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from tools.check import server

KIT = Path(__file__).parents[3]
_VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
_NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
FEW_THREADS = {"OMP_NUM_THREADS": "2"}
"""For jobs that run concurrently. Idle OpenMP threads spin, and slow all others."""
_CLEANUP_SECONDS = 5
_OUR_KERNELS = "vllm/kernels/*/triton_*.py"


def late_compilations(log: str) -> list[str]:
    """Our kernels that compiled after the warm-up, as vLLM's monitor logs them."""
    sources = "".join(path.read_text() for path in KIT.glob(_OUR_KERNELS))
    late = re.findall(r"compilation during inference: (\w+)", log)
    return [name for name in late if f"\ndef {name}(" in sources]


class Verdict(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "FAILED"
    LATE = "OUT OF TIME"


class Outcome(NamedTuple):
    verdict: Verdict
    text: str


def execute(
    command: Sequence[object], env: Mapping[str, str], until: float, cwd: Path = KIT
) -> Outcome:
    """At the monotonic time `until`, the command ends with all its processes."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**os.environ, **env},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            failed = process.wait(until - time.monotonic())
            verdict = Verdict.FAILED if failed else Verdict.PASSED
        except subprocess.TimeoutExpired:
            verdict = Verdict.LATE
            process.send_signal(signal.SIGINT)  # so that it deletes its temporary files
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CLEANUP_SECONDS)
        finally:
            server.kill_process_group(process)
            process.wait()
        log.seek(0)
        return Outcome(verdict, log.read())


@dataclass(frozen=True)
class Job(ABC):
    name: str
    _: KW_ONLY
    after: str = ""
    """The name of a job that must end first, as it fills the compilers' caches."""

    @abstractmethod
    def run(self, until: float) -> Outcome:
        """`until` is the deadline, in monotonic time."""


@dataclass(frozen=True)
class Command(Job):
    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    needs: Sequence[object] = ()
    """A command that shows whether this machine can run the job at all."""

    def run(self, until: float) -> Outcome:
        if self.needs:
            verdict, text = execute(self.needs, self.env, until)
            if verdict != Verdict.PASSED:
                return Outcome(Verdict.SKIPPED, f"This machine cannot run it:\n{text}")
        return execute(self.command, self.env, until)


@dataclass(frozen=True)
class Parity(Job):
    fixture: str
    options: Sequence[object]
    logged: Sequence[str] = ()
    """Log lines that show that `options` took effect."""
    backends: Sequence[str] = ()
    """Backends that must appear in `vllm:gguf_backend_info`."""
    tp_size: int = 1
    """Each rank is a node of its own on loopback. All share one GPU."""
    autotunes: bool = False
    """Whether the start-up autotuner runs, which takes up to 30 s."""

    def _launch_nodes(self, stack: contextlib.ExitStack) -> list[server.Server]:
        model = min((KIT / "tests/fixtures" / self.fixture).glob("*.gguf"))
        options, port = list(self.options), server.free_port()
        if self.tp_size > 1:
            options += ["-tp", self.tp_size, "--nnodes", self.tp_size]
            options += ["--master-addr", "127.0.0.1", "--master-port", port]
            options.append("--disable-custom-all-reduce")
        nodes = []
        for rank in range(self.tp_size):
            follower = ["--node-rank", rank, "--headless"] if rank else []
            # NCCL rejects two ranks on one GPU unless their host ids differ.
            env = {"NCCL_HOSTID": f"{port}-{rank}"} | _NCCL_ON_LOOPBACK | FEW_THREADS
            if not self.autotunes:
                env["VLLM_GGUF_AUTOTUNE"] = "off"
            launch = server.launch(model, *options, *follower, env=env, program=_VLLM)
            nodes.append(stack.enter_context(launch))
            # A graceful shutdown could outlast the deadline.
            stack.callback(server.kill_process_group, nodes[-1].process)
        return nodes

    def _check_server(self, leader: server.Server, until: float) -> Outcome:
        start = time.monotonic()
        try:
            leader.wait_until_ready(until - start)
        except RuntimeError:
            is_alive = leader.process.poll() is None
            return Outcome(Verdict.LATE if is_alive else Verdict.FAILED, "Not ready.")
        lines = [f"Ready after {time.monotonic() - start:.0f} s."]
        records = leader.get_backends()
        lines += [f"{r.operator} {r.phase} {r.backend} {r.reason}" for r in records]
        fixture = KIT / "tests/fixtures" / self.fixture
        check = [sys.executable, "-m", "tools.check.parity", fixture, "--together"]
        verdict, text = execute([*check, "--url", leader.url], {}, until)
        log, backends = leader.log(), {record.backend for record in records}
        errors = [f"The log lacks {part!r}." for part in self.logged if part not in log]
        errors += [f"{name} does not serve." for name in set(self.backends) - backends]
        errors += [f"{r.operator} fell back." for r in records if r.is_fallback]
        errors += [f"{name} compiled late." for name in late_compilations(log)]
        if errors and verdict == Verdict.PASSED:
            verdict = Verdict.FAILED
        return Outcome(verdict, "\n".join([*lines, text, *errors]))

    def run(self, until: float) -> Outcome:
        with contextlib.ExitStack() as stack:
            nodes = self._launch_nodes(stack)
            verdict, text = self._check_server(nodes[0], until)
            logs = [node.log() for node in nodes]
        if verdict == Verdict.PASSED:
            logs = re.findall(r"\] (.* took [\d.]+ s.*)", logs[0])
        return Outcome(verdict, "\n".join([*logs, text]))
