# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs each kernel test on every kernel set. vLLM need not be installed."""

import ctypes
import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from vllm.kernels.common import kernel_set, native

CSRC = Path(__file__).parents[2] / "csrc"
EMULATED = Path(__file__).with_name("emulated")
EMULATED_FLAGS = {"avx512": [], "avx512_vnni": ["-DVECTOR_VNNI"]}


@dataclass
class Kernels:
    device: str
    int8_inputs: bool


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """Builds a level that this processor lacks, with emulated intrinsics."""
    folder = tmp_path_factory.mktemp("emulated")

    @functools.cache
    def build(level):
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fopenmp", "-Wno-psabi"]
        flags += [
            f"-I{EMULATED}",
            f"-I{CSRC}",
            "-DVECTOR_BITS=512",
            *EMULATED_FLAGS[level],
        ]
        path = folder / f"{level}.so"
        subprocess.run(["c++", *flags, *CSRC.glob("cpu/*.cpp"), "-o", path])
        return path

    return lambda level: ctypes.CDLL(str(build(level)))


def _param(name):
    return pytest.param(name, marks=pytest.mark.xdist_group(f"kernels-{name}"))


@pytest.fixture(params=[_param(name) for name in (*native.LEVELS, "triton")])
def kernels(request, monkeypatch, emulated_library):
    if request.param == "triton":
        monkeypatch.setenv(kernel_set.SETTING, "triton")
        return Kernels(
            "cuda" if torch.cuda.is_available() else "cpu", int8_inputs=False
        )
    if not native.library_path("scalar").exists():
        pytest.skip("a bare checkout has no C++ kernels")
    monkeypatch.delenv(kernel_set.SETTING, raising=False)
    if request.param in native.supported_levels():
        monkeypatch.setenv(native.SETTING, request.param)
    elif request.param in EMULATED_FLAGS:
        library = emulated_library(request.param)
        monkeypatch.setattr(native, "library", lambda level: library)
    else:
        pytest.skip(f"this processor lacks {request.param}")
    return Kernels("cpu", int8_inputs=True)
