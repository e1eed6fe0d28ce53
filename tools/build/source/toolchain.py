# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds or fetches what the source build needs, and names whatever is missing."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from tools.build import cuda_toolkit, download
from tools.build.cuda_toolkit import RELEASE
from tools.build.upstream import BuildError

# Upstream's kernels need GCC 13, and nvcc 12.8 refuses any after 14.
GCC = (13, 14)
# A file that the build reads, and the package of conda-forge's that has it.
TOOLKIT = {
    "bin/nvcc": "cuda-nvcc-impl",
    "bin/cuobjdump": "cuda-cuobjdump",
    "include/cuda_runtime.h": "cuda-cudart-dev",
    "include/cub/cub.cuh": "cuda-cccl",
    "include/nvrtc.h": "cuda-nvrtc-dev",
    "include/cublas_v2.h": "libcublas-dev",
    "include/curand_kernel.h": "libcurand-dev",
    "lib/libcudart_static.a": "cuda-cudart-static",
    "lib/stubs/libcuda.so": "cuda-driver-dev",
}
USUAL_HOME = Path(f"/usr/local/cuda-{RELEASE}")
_CONDA_GCC = "bin/x86_64-conda-linux-gnu-g++"


@dataclass(frozen=True)
class Toolchain:
    cuda: Path
    """The toolkit's folder."""
    gcc: Path
    """For C++, and as nvcc's host compiler."""

    def file(self, name: str) -> Path:
        return _place(self.cuda, name)

    def root(self) -> Path:
        """Where CMake finds `include`. conda-forge's toolkit has no link to that."""
        has_link = (self.cuda / "include/cuda_runtime.h").exists()
        return self.cuda if has_link else self.file("include").parent


def _place(cuda: Path, name: str) -> Path:
    """NVIDIA's installers and conda-forge both keep all but programs in `targets`."""
    return (
        cuda / name if name.startswith("bin/") else cuda / "targets/x86_64-linux" / name
    )


def _lacks(cuda: Path) -> list[str]:
    if cuda_toolkit.release(cuda / "bin/nvcc") != RELEASE:
        return [f"nvcc {RELEASE}"]
    return [name for name in TOOLKIT if not _place(cuda, name).exists()]


def _toolkit() -> Path | str:
    """The toolkit's folder, or what is missing."""
    fetched = download.cache() / f"cuda-{RELEASE}-libraries"
    homes = [os.getenv("CUDA_HOME"), USUAL_HOME, fetched]
    places = [Path(home) for home in homes if home]
    if all(map(_lacks, places)):
        packages = [f"cuda-version={RELEASE}", *TOOLKIT.values()]
        cuda_toolkit.fetch(f"the CUDA {RELEASE} toolkit", fetched, packages)
    best = min(places, key=lambda p: (f"nvcc {RELEASE}" in _lacks(p), len(_lacks(p))))
    if lacks := _lacks(best):
        return (
            f"The CUDA {RELEASE} toolkit: {best} lacks {', '.join(lacks)}. Name a "
            "whole one in CUDA_HOME, or install micromamba to have it fetched."
        )
    return best


def gcc_version(gcc: str | Path) -> str:
    result = subprocess.run([gcc, "-dumpfullversion"], capture_output=True, text=True)
    return result.stdout.strip()


def _is_suitable(gcc: str) -> bool:
    majors = tuple(f"{major}." for major in GCC)
    return bool(shutil.which(gcc)) and gcc_version(gcc).startswith(majors)


def _gcc() -> Path | str:
    """The host compiler, or what is missing."""
    fetched = download.cache() / f"gcc-{GCC[0]}"
    names = ["g++", *(f"g++-{major}" for major in GCC), str(fetched / _CONDA_GCC)]
    if not any(map(_is_suitable, names)):
        packages = [f"gxx_impl_linux-64={GCC[0]}", "sysroot_linux-64=2.28"]
        cuda_toolkit.fetch(f"GCC {GCC[0]}", fetched, packages)
    if name := next(filter(_is_suitable, names), None):
        return Path(str(shutil.which(name)))
    return (
        f"GCC {GCC[0]} or {GCC[1]}. Install g++-{GCC[0]}, or micromamba to have it "
        "fetched."
    )


def find() -> Toolchain:
    missing = [
        f"{program}. Install the package {package}."
        for program, package in (("git", "git"), ("nm", "binutils"))
        if not shutil.which(program)
    ]
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        missing.append(f"{header}. Install the package python3-dev.")
    cuda, gcc = _toolkit(), _gcc()
    missing += [found for found in (cuda, gcc) if isinstance(found, str)]
    if missing:
        raise BuildError("\n  ".join(["The source build lacks:", *missing]))
    return Toolchain(Path(cuda), Path(gcc))
