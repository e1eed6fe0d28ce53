# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The unpacked kit, on a faked card, with nothing installed but what it asks for."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tools.check.gpu_kit import build

pytestmark = pytest.mark.release

UV = Path(sys.executable).with_name("uv")
KIT_PYTHON = os.getenv("GPU_KIT_PYTHON", "3.12")
OLDEST = "torch==2.11.0", "triton==3.6.0", "transformers==5.17.0", "numpy"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    python = folder / "environment/bin/python"
    for command in (
        [sys.executable, "-m", "tools.check.gpu_kit.build", "--baseline", "HEAD"],
        [UV, "venv", "--python", KIT_PYTHON, folder / "environment"],
        [UV, "pip", "install", "--compile-bytecode", "--python", python, *OLDEST],
    ):
        subprocess.run(command, cwd=build.ROOT, check=True)
    with tarfile.open(build.ARCHIVE) as archive:
        archive.extractall(folder, filter="data")

    def run(*arguments):
        (report := folder / "gpu-kit/report.md").write_text("Earlier.\n")
        env = {name: os.environ[name] for name in ("HOME", "PATH")}
        result = subprocess.run(
            [folder / "gpu-kit/run", *map(str, arguments)],
            cwd="/",
            env=env | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        assert report.read_text().startswith("Earlier.")
        return result.returncode, result.stderr + report.read_text()

    yield run
    shutil.rmtree(folder)


def test_it_is_small_enough_to_travel(run):
    assert build.ARCHIVE.stat().st_size <= 55 * 2**20


def test_without_a_gpu_it_says_what_it_needs(run):
    status, text = run(1)
    assert status and "The kit needs a GPU" in text


def test_baseline_comparison_has_both_times(run):
    status, report = run(3, "--only", "fused layer", "--rehearse", "--seconds", 3600)
    assert status == 0, report[-8000:]
    assert re.search(r"^\| 1 \| 64 \| [\d.]+ \| [\d.]+ \| [\d.]+× \|$", report, re.M)


@pytest.mark.parametrize(
    "step, passed, shown",
    [
        (1, 3, "CUDA kernels: passed"),
        (2, 9, "glm5 with MTP: passed"),
        (3, 3, "| experts |"),
        (4, 1, "Decode, batch size 32"),
        (6, 4, "A hand-over alone"),
        (7, 2, "nccl all pynccl"),
    ],
)
def test_a_step(run, step, passed, shown):
    status, report = run(step, "--rehearse", "--seconds", 3600)
    assert status == 0, report[-8000:]
    assert "torch 2.11" in report and shown in report
    assert len(re.findall("^## .*: passed", report, re.M)) == passed
