# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Exports an earlier commit's kernels and benchmarks, for the kit to compare with."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tools.build import cuda_toolkit
from tools.build.upstream import ROOT, BuildError
from tools.check.gpu_kit.comparison import COMMIT_FILE

LIBRARY = "vllm/kernels/gguf/_cuda.so"
# The GPU simulator compiles csrc with the emulator's headers.
_SOURCES = (
    *("CMakeLists.txt", "benchmarks", "csrc", "tools", "vllm"),
    "tests/kernels/emulated_cuda",
)


def resolve_commit(revision: str, repository: Path = ROOT) -> str:
    """The abbreviated hash of `revision`."""
    command = ["git", "rev-parse", "--verify", "--short", "--end-of-options"]
    result = subprocess.run(
        [*command, f"{revision}^{{commit}}"],
        cwd=repository,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise BuildError(f"The baseline {revision!r} is not a commit of {repository}.")
    return result.stdout.strip()


def export_sources(commit: str, directory: Path, repository: Path = ROOT) -> None:
    """Writes a tree in which the kernel benchmarks run without upstream's modules."""
    result = subprocess.run(
        ["git", "archive", commit, *_SOURCES], cwd=repository, capture_output=True
    )
    if result.returncode:
        raise BuildError(f"Cannot export {commit}: {result.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(directory, filter="data")
    # An installed vllm would take precedence over a namespace package.
    (directory / "vllm/__init__.py").touch()
    (directory / COMMIT_FILE).write_text(commit)


def build_library(directory: Path) -> None:
    """Compiles the exported CUDA kernels, with the install's compiler and ccache."""
    if (nvcc := cuda_toolkit.find_nvcc()) is None:
        raise BuildError("The baseline's CUDA kernels need nvcc. See docs/building.md.")
    launcher = cuda_toolkit.find_ccache() or ""
    options = [f"-DGGUF_NVCC={nvcc}", f"-DCMAKE_CXX_COMPILER_LAUNCHER={launcher}"]
    with tempfile.TemporaryDirectory() as source_directory:
        shutil.copytree(directory / "csrc", Path(source_directory, "csrc"))
        shutil.copy(directory / "CMakeLists.txt", source_directory)
        build_directory = "build/cmake"
        env = os.environ | cuda_toolkit.get_ccache_environment(Path(source_directory))
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        for arguments in (
            ["-G", "Ninja", "-S", ".", "-B", build_directory, *options],
            ["--build", build_directory, "--target", "_cuda"],
        ):
            subprocess.run(
                ["cmake", *arguments], cwd=source_directory, env=env, check=True
            )
        library = Path(source_directory, build_directory, Path(LIBRARY).name)
        shutil.copy(library, directory / LIBRARY)
