# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the GPU's tests and benchmarks, and writes one report.

Where vLLM is not installed, this runs the kernels' part from the checkout. That needs
only torch, triton, numpy and pytest, and for the CUDA kernels nvcc and CMake.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

import vllm
from tools.build.cuda_toolkit import find_nvcc

ROOT = Path(__file__).resolve().parents[2]
_PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-rs"]
_NEEDS_NO_GPU = "scalar or avx or on_the_host or sanitizer or test_compile"
_ENGINE_TESTS = (
    "test_parity.py",
    "test_mtp.py",
    "test_parallel.py::test_packed_weights_offloaded_to_the_host",
)

Stage = tuple[str, list[str]]


def _cuda_build() -> Iterator[Stage]:
    if nvcc := find_nvcc():
        folder = "build/gpu-check"
        yield "Configure", ["cmake", "-S", ".", "-B", folder, f"-DGGUF_NVCC={nvcc}"]
        yield "Build", ["cmake", "--build", folder, "--target", "_cuda"]
        yield "Install", ["cp", f"{folder}/_cuda.so", "vllm/kernels/gguf"]


def stages(is_installed: bool) -> Iterator[Stage]:
    if not is_installed:
        yield from _cuda_build()
    quick = [*_PYTEST, "-m", "not slow"]
    yield "Kernel tests", [*quick, "-k", f"not ({_NEEDS_NO_GPU})", "tests/kernels"]
    yield "The fused layer", [sys.executable, "-m", "benchmarks.kernels.fused_layer"]
    yield "Kernel benchmarks", [sys.executable, "-m", "benchmarks.kernels"]
    if is_installed:
        tests = [f"tests/engine/{name}" for name in _ENGINE_TESTS]
        yield "Servers against the fixtures", [*quick, "-k", "not interpreter", *tests]


def run(stages: list[Stage], title: str, report: Path) -> bool:
    """A stage that fails does not stop the rest. The report grows after each one."""
    report.parent.mkdir(parents=True, exist_ok=True)
    text, all_passed = f"# {title}\n", True
    for name, command in stages:
        print(f"{name}: ", end="", flush=True)
        start = time.monotonic()
        try:
            result = subprocess.run(
                command,
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            passed, log = result.returncode == 0, result.stdout.strip()
        except OSError as error:
            passed, log = False, str(error)
        verdict = (
            f"{'passed' if passed else 'FAILED'}, {time.monotonic() - start:.0f} s"
        )
        print(verdict)
        text += f"\n## {name}: {verdict}\n\n```\n{log}\n```\n"
        report.write_text(text, "utf-8")
        all_passed &= passed
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    report = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make test` has the checks that need none.")
    major, minor = torch.cuda.get_device_capability()
    title = (
        f"{torch.cuda.get_device_name()} (sm_{major}{minor}), "
        f"torch {torch.__version__}, Triton {triton.__version__}"
    )
    passed = run(list(stages(vllm.__file__ is not None)), title, report)
    print(f"Wrote {report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
