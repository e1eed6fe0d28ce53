# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A copy of a project's source in which its own tests can run."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tools.build import cuda_toolkit, upstream
from tools.build.git import git
from tools.build.upstream import BuildError
from tools.check.server import LOOPBACK
from tools.submit import tree
from tools.submit.projects import VLLM, Project

_FAILED = ("failure", "error")


@functools.cache
def toolkit() -> dict[str, str]:
    """The setting with which tests find nvcc 12.8."""
    nvcc = cuda_toolkit.find_nvcc()
    return {"CUDA_HOME": str(nvcc.parents[1])} if nvcc else {}


@dataclass(frozen=True)
class TestRun:
    status: int
    output: str
    outcomes: dict[str, str]
    """Each test's outcome: passed, failed or skipped."""

    @property
    def summary(self) -> str:
        lines = [line for line in self.output.splitlines() if line.startswith("=")]
        return lines[-1].strip("= ") if lines else f"exit status {self.status}"


def _outcome(case: ElementTree.Element) -> str:
    if any(child.tag in _FAILED for child in case):
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


class Workbench:
    """A git checkout in which tests run. At first it is the full tree, at `main`."""

    def __init__(self, project: Project, folder: Path) -> None:
        self.project = project
        self.path = folder / project.name
        tree.write(project, self.path)
        self._built = self._add_binaries() if project is VLLM else set()

    def _add_binaries(self) -> set[str]:
        """Takes what upstream's build would add from its wheel."""
        with zipfile.ZipFile(upstream.wheel()) as archive:
            names = {
                name
                for name in archive.namelist()
                if name.startswith("vllm/") and not (self.path / name).exists()
            }
            archive.extractall(self.path, names)
        return names

    def reset(self, revision: str) -> None:
        git(self.path, "checkout", "--quiet", "--force", "--detach", revision)
        for name in git(self.path, "ls-files", "--others").splitlines():
            # Bytecode may stay: Python ignores it if its source is gone or changed.
            if name not in self._built and not name.endswith(".pyc"):
                (self.path / name).unlink()

    def run(
        self,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
        beside: "Workbench | None" = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs offline, with this copy and `beside` ahead of what is installed."""
        copies = [str(bench.path) for bench in (self, beside) if bench]
        programs = [str(Path(sys.executable).parent), *os.get_exec_path()]
        settings = toolkit() | {
            "PATH": os.pathsep.join(programs),
            "PYTHONPATH": os.pathsep.join(copies),
            "HF_HUB_OFFLINE": "1",
            "VLLM_CACHE_ROOT": str(self.path.with_name("cache")),
        }
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("PYTEST_", "TRITON_INTERPRET", "VLLM_"))
        }
        return subprocess.run(
            command,
            cwd=self.path,
            env={**inherited, **LOOPBACK, **settings, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def build(self, command: str) -> None:
        result = self.run(shlex.split(command))
        if result.returncode:
            raise BuildError(f"`{command}` failed:\n{result.stdout[-4000:]}")

    def test(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        beside: "Workbench | None" = None,
    ) -> TestRun:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            command = [sys.executable, "-m", "pytest", f"--junitxml={report}"]
            result = self.run([*command, *arguments], environment, beside)
            cases = (
                ElementTree.parse(report).iter("testcase") if report.exists() else ()
            )
            outcomes = {
                f"{case.get('classname')}::{case.get('name')}": _outcome(case)
                for case in cases
            }
        return TestRun(result.returncode, result.stdout, outcomes)
