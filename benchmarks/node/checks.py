# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The checks: the doctor, the kernels, the example model and a server's backends."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.node import answers
from benchmarks.node.markdown import quoted, row, table
from benchmarks.node.results import Outcome, Status
from tools.build.upstream import ROOT
from tools.check.server import LOOPBACK, VLLM, Client, Server, launch

EXAMPLE = ROOT / "examples/tiny-glm5.gguf"
DIALOGUES = ROOT / "examples/dialogues.txt"
_UNCHECKED = 3  # the doctor's status
# A first run also compiles kernels.
_DOCTOR_SECONDS, _EXAMPLE_SECONDS, _COMMAND_SECONDS = 600, 1800, 3600
_GPU_CASES = (
    *(f"{name}_cases" for name in ("cuda", "fused", "prefill")),
    *(f"test_{name}" for name in ("operations", "packed", "sparse_mla", "self_check")),
)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Node:
    """Runs this environment's programs, and keeps their logs in `folder`."""

    folder: Path
    settings: Mapping[str, str]

    def run(self, name: str, *command: object) -> tuple[int, str]:
        with (log := self.folder / f"{name}.log").open("w") as file:
            status = subprocess.run(
                list(map(str, command)),
                cwd=ROOT,
                env={**os.environ, **LOOPBACK, **self.settings},
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=_COMMAND_SECONDS,
            ).returncode
        return status, log.read_text(errors="replace")

    def facts(self, *model: str) -> dict[str, Any]:
        command = sys.executable, "-m", "benchmarks.node.facts", *model
        status, output = self.run("header" if model else "machine", *command)
        if status:
            raise RuntimeError(last_line(output))
        lines = (line for line in output.splitlines() if line.startswith("{"))
        return json.loads(next(lines))

    @contextlib.contextmanager
    def server(self, name: str, *arguments: object) -> Iterator[Server]:
        """It has been launched, and may not be ready."""
        with launch(*arguments, env={**self.settings, "VLLM_API_KEY": ""}) as server:
            try:
                yield server
            finally:
                shutil.copy(server.log_path, self.folder / f"{name}.log")


def await_start(server: Server, seconds: float) -> Outcome | None:
    """Why it did not start, if so."""
    try:
        server.wait_until_ready(seconds)
    except RuntimeError:
        hangs = server.process.poll() is None
        cause = f"Not ready after {seconds:g} s." if hangs else last_line(server.log())
        return Outcome(Status.FAILED, cause, quoted(server.log()))
    return None


def doctor(node: Node) -> Outcome:
    command = VLLM, "gguf", "doctor", "--seconds", _DOCTOR_SECONDS
    status, output = node.run("doctor", *command)
    verdicts = {
        0: (Status.PASSED, "Nothing is wrong."),
        _UNCHECKED: (Status.INCOMPLETE, "No problem, but something is unchecked."),
    }
    verdict = verdicts.get(status, (Status.FAILED, "It found a problem."))
    return Outcome(*verdict, quoted(output, lines=200))


def kernels(node: Node, cpu_level: str | None) -> Outcome:
    """Tests against plain references: the GPU's kernels, or those of a vector level."""
    files = _GPU_CASES if cpu_level is None else ("test_operations",)
    others = "not (scalar or avx or emulated)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "-m",
        "not slow",
    ]
    command += ["-p", "no:cacheprovider", "-k", cpu_level or others]
    paths = (f"tests/kernels/{name}.py" for name in files)
    status, output = node.run("kernels", *command, *paths)
    which = f"The CPU's {cpu_level} kernels" if cpu_level else "The GPU's kernels"
    summary = f"{which}: {last_line(output).strip('= ')}."
    if status:
        return Outcome(Status.FAILED, summary, quoted(output))
    return Outcome(Status.PASSED, summary)


def check_backends(server: Client) -> Outcome:
    """Fails if a faster backend failed its self-test, or is not built."""
    if not (records := server.get_backends()):
        return Outcome(Status.INCOMPLETE, "/metrics has no vllm:gguf_backend_info.")
    lines = [table("Operator", "Phase", "Backend", "Why not a faster one")]
    lines += [row(r.operator, r.phase, r.backend, r.reason) for r in records]
    details = "\n".join(lines)
    if fallbacks := sorted({r.operator for r in records if r.is_fallback}):
        summary = f"On a fallback backend: {', '.join(fallbacks)}."
        return Outcome(Status.FAILED, summary, details)
    return Outcome(Status.PASSED, "No operator is on a fallback backend.", details)


def example(node: Node, options: Sequence[object]) -> Outcome:
    with node.server("example", EXAMPLE, *options) as server:
        if failure := await_start(server, _EXAMPLE_SECONDS):
            return failure
        outcome = answers.check(server, answers.read(DIALOGUES), needle=0)
    return outcome._replace(details="") if outcome.status == Status.PASSED else outcome
