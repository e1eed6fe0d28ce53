# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The hand-over's own code under ThreadSanitizer, and how threads divide a layer."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.xdist_group("host-threads")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = tmp_path_factory.mktemp("threads") / "hand_over"
    flags = ["-std=c++17", "-O1", "-g1", "-fopenmp", "-fsanitize=thread", "-Wno-psabi"]
    flags += f"-I{HERE / 'emulated_cuda'}", f"-I{HERE.parents[1] / 'csrc'}"
    subprocess.run(["g++", *flags, HERE / "hand_over.cpp", "-o", program], check=True)
    # The sanitizer needs addresses where it expects them. A container may forbid this.
    fixed = ["setarch", "--addr-no-randomize"]
    fixed *= subprocess.run([*fixed, "true"], capture_output=True).returncode == 0

    def run(*words):
        command = [*fixed, program, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_no_race_and_the_bits_of_one_thread(run, threads):
    result = run("sound", threads)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_sanitizer_sees_a_missing_acquire(run):
    assert "ThreadSanitizer: data race" in run("unordered", 3).stderr


def test_a_failure_on_the_host_stops_the_gpu(run):
    result = run("failing", 3)
    assert result.returncode and "a weight's format is unknown" in result.stderr
    assert "failed, or did not answer" in result.stderr


@pytest.mark.parametrize(
    "threads, width, least",
    [(64, 2048, 1), (32, 1024, 1), (2, 2048, 0.99), (60, 2048, 0.9), (96, 2048, 0.88)],
)
def test_threads_stay_busy_on_one_token_of_glm_5(run, threads, width, least):
    shares = run("division", threads, width // 16, 6144 // 16).stdout.split()
    assert len(shares) == 2 and min(map(float, shares)) >= least
