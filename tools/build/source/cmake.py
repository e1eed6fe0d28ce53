# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs upstream's CMake project in a folder that outlives the run, so it resumes."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.build.source.toolchain import Toolchain
from tools.build.upstream import BuildError

ARCHITECTURE = "12.0"
# The package that newer_headers.cmake needs.
NEWER_CCCL = "nvidia-cuda-cccl-cu12==12.9.27"
# The largest of upstream's files takes about this much memory to compile.
_BYTES_PER_JOB = 8 << 30


def jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most = max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))
    return int(os.getenv("MAX_JOBS") or most)


@dataclass(frozen=True)
class Project:
    tree: Path
    objects: Path
    python: Path
    """The Python that has torch, with cmake and ninja beside it."""
    toolchain: Toolchain
    folders: dict[str, str]

    def _cmake(self, *args: str | Path) -> None:
        cuda = self.toolchain.cuda
        programs = (self.python.parent, cuda / "bin", os.environ["PATH"])
        environment = (
            os.environ
            | self.folders
            | {
                "PATH": os.pathsep.join(map(str, programs)),
                "CUDA_HOME": str(cuda),
                "TORCH_CUDA_ARCH_LIST": ARCHITECTURE,
            }
        )
        if subprocess.run(["cmake", *args], env=environment).returncode:
            raise BuildError(
                "CMake failed, for the reason above. Once that is mended, "
                "`make source-wheel` goes on from here."
            )

    def configure(self, linking: dict[str, str]) -> None:
        packages = self.python.parents[1].glob("lib/*/site-packages")
        settings = linking | {
            "CMAKE_BUILD_TYPE": "Release",
            "VLLM_TARGET_DEVICE": "cuda",
            "VLLM_PYTHON_EXECUTABLE": self.python,
            "FETCHCONTENT_BASE_DIR": self.objects.with_name("downloads"),
            "CMAKE_CUDA_COMPILER": self.toolchain.file("bin/nvcc"),
            "CMAKE_CXX_COMPILER": self.toolchain.gcc,
            "CMAKE_CUDA_HOST_COMPILER": self.toolchain.gcc,
            "CUDA_TOOLKIT_ROOT_DIR": self.toolchain.root(),
            "CUDA_NVCC_EXECUTABLE": self.toolchain.file("bin/nvcc"),
            "CMAKE_PROJECT_vllm_extensions_INCLUDE": Path(__file__).with_name(
                "newer_headers.cmake"
            ),
            "NEWER_CCCL": next(packages) / "nvidia/cuda_cccl/include",
            # conda-forge's GCC does not look here, where Debian's Python.h points.
            "CMAKE_CXX_FLAGS": "-idirafter /usr/include",
            "CMAKE_CUDA_FLAGS": "-Xcompiler=-idirafter,/usr/include",
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options.append("-UCUTLASS_*_DIR")  # or they outlive a change of its source
        self._cmake("-G", "Ninja", "-S", self.tree, "-B", self.objects, *options)

    def build(self, targets: list[str]) -> None:
        """One file's failure does not stop the others, which may take an hour."""
        build = "--build", self.objects, f"-j{jobs()}"
        self._cmake(*build, "--target", *targets, "--", "-k", "0")

    def install(self, targets: list[str], prefix: Path) -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        for target in targets:
            self._cmake(
                "--install", self.objects, "--prefix", prefix, "--component", target
            )
