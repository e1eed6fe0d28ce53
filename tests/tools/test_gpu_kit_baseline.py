# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The kit's comparison of the fused layer at two commits."""

import subprocess
import sys
import time

import pytest

from tools.build.upstream import BuildError
from tools.check.gpu_kit import baseline
from tools.check.gpu_kit.comparison import (
    COMMIT_FILE,
    BaselineComparison,
    format_comparison,
    parse_layer_times,
)
from tools.check.gpu_kit.jobs import Verdict

CASE = """
### Tokens: {tokens}, context: 2,048

| L2 prefetch | µs per layer | With two 15 µs all-reduces |
| --- | --- | --- |
| Off (default) | {us} | 113.0 |
| Both | 99.0 | 117.0 |

| Kernel | MB | Floor, µs | Measured, µs |
| --- | --- | --- | --- |
| All | 72.2 | 38.0 | 86.0 |
"""
# Only the baseline's tree has the module `marker`.
BENCHMARK = """
import importlib.util, sys
is_baseline = bool(importlib.util.find_spec("marker"))
print(sys.argv[1 + is_baseline])
sys.exit(is_baseline and int(sys.argv[3]))
"""


@pytest.fixture
def compare(tmp_path):
    (tmp_path / COMMIT_FILE).write_text("abc1234")
    (tmp_path / "marker.py").touch()

    def compare(current_output, baseline_output, baseline_exit_code=0):
        command = [sys.executable, "-P", "-c", BENCHMARK]
        command += [current_output, baseline_output, baseline_exit_code]
        job = BaselineComparison("A job", command, directory=tmp_path)
        return job.run(time.monotonic() + 600)

    return compare


def test_layer_times_come_from_the_default_row_of_complete_cases():
    interrupted = CASE.format(tokens=32, us=1).partition("| Off")[0]
    output = CASE.format(tokens=1, us=85.0) + CASE.format(tokens=3, us=120.5)
    expected = {("1", "2,048"): 85.0, ("3", "2,048"): 120.5}
    assert parse_layer_times(output + interrupted) == expected


def test_comparison_shows_a_case_that_one_commit_lacks():
    table = format_comparison("abc1234", {("1", "64"): 9.0}, {("3", "64"): 5.0})
    rows = {"| 1 | 64 | 9.0 | - | - |", "| 3 | 64 | - | 5.0 | - |"}
    assert set(table.splitlines()[2:]) == rows


def test_comparison_runs_each_commit_in_its_own_tree(compare):
    verdict, text = compare(*(CASE.format(tokens=1, us=us) for us in (40, 90)))
    assert verdict == Verdict.PASSED
    assert "| abc1234, µs |" in text and "| 1 | 2,048 | 90.0 | 40.0 | 2.25× |" in text


def test_comparison_keeps_the_current_times_if_the_baseline_fails(compare):
    verdict, text = compare(CASE.format(tokens=1, us=40), "a traceback", 1)
    assert verdict == Verdict.FAILED
    assert "| 1 | 2,048 | - | 40.0 | - |" in text and "a traceback" in text


def test_comparison_fails_without_a_common_case(compare):
    verdict, text = compare("another format", CASE.format(tokens=1, us=90))
    assert verdict == Verdict.FAILED and "No case has a time" in text


@pytest.fixture
def repository(tmp_path):
    """Its working tree differs from its only commit."""
    root = tmp_path / "repository"
    directories = "benchmarks", "csrc", "tools", "vllm", "tests/kernels/emulated_cuda"
    for name in ("CMakeLists.txt", *(f"{path}/module.py" for path in directories)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("committed")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "First"]):
        subprocess.run([*git, *arguments], cwd=root, check=True, capture_output=True)
    (root / "vllm/module.py").write_text("edited")
    return root


def test_export_has_the_committed_sources_as_a_regular_package(repository, tmp_path):
    commit = baseline.resolve_commit("HEAD", repository)
    baseline.export_sources(commit, tree := tmp_path / "baseline", repository)
    assert (tree / "vllm/module.py").read_text() == "committed"
    assert (tree / "vllm/__init__.py").exists()
    assert (tree / COMMIT_FILE).read_text() == commit


@pytest.mark.parametrize("revision", ["no-such-branch", "HEAD:vllm", "--all"])
def test_resolve_commit_rejects_other_revisions(repository, revision):
    with pytest.raises(BuildError, match="is not a commit"):
        baseline.resolve_commit(revision, repository)
