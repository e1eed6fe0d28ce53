# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which CUDA toolkit the installed FlashInfer builds with, after it was imported."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.models import ROOT
from vllm.distributed.collectives import toolkit

pytestmark = pytest.mark.xdist_group("libraries")

WHEEL_VERSION = importlib.metadata.version("nvidia-cuda-nvcc").rpartition(".")[0]


def write_toolkit(directory, version, has_runtime=True):
    """Without a `version` there is no nvcc, as in NVIDIA's runtime images."""
    (directory / "bin").mkdir(parents=True)
    (directory / "lib64").mkdir()
    if version:
        nvcc = directory / "bin/nvcc"
        nvcc.write_text(f"#!/bin/sh\necho 'release {version}, V{version}.0'\n")
        nvcc.chmod(0o755)
    if has_runtime:
        (directory / "lib64/libcudart.so").touch()
    return directory


@pytest.fixture
def get_build_config(monkeypatch, tmp_path):
    """Returns a function that reads FlashInfer's cached state, on a mock sm_120 GPU."""
    from flashinfer.jit import core, cpp_ext

    def get_build_config():
        archs = set(core.current_compilation_context.TARGET_CUDA_ARCHS)
        return Path(cpp_ext.get_cuda_path()), str(cpp_ext.get_cuda_version()), archs

    def clear_caches():
        cpp_ext.get_cuda_path.cache_clear()
        cpp_ext.get_cuda_version.cache_clear()

    for name in ("CUDA_HOME", "CUDA_PATH", "FLASHINFER_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (12, 0))
    monkeypatch.setattr(core.current_compilation_context, "TARGET_CUDA_ARCHS", set())
    monkeypatch.setattr(
        "cuda.pathfinder.load_nvidia_dynamic_lib",
        lambda name: SimpleNamespace(abs_path=f"{tmp_path}/system/lib64/lib{name}.so"),
    )
    clear_caches()
    yield get_build_config
    clear_caches()


def select_toolkit(monkeypatch, variable, directory):
    """Also fills FlashInfer's caches, as its import does on a machine with a GPU."""
    from flashinfer.jit import core

    value = f"{directory}/bin:{os.environ['PATH']}" if variable == "PATH" else directory
    monkeypatch.setenv(variable, str(value))
    core.refresh_current_compilation_context()


@pytest.mark.parametrize(
    "variable, version, has_runtime",
    [
        ("CUDA_HOME", None, True),
        ("CUDA_HOME", "12.6", True),
        ("CUDA_HOME", "unknown", True),
        ("CUDA_PATH", "11.8", True),
        ("PATH", "12.0", True),
        ("PATH", "12.8", False),
    ],
)
def test_build_tools_with_unusable_toolkit_selects_wheels(
    get_build_config, monkeypatch, tmp_path, variable, version, has_runtime
):
    system = write_toolkit(tmp_path / "system", version, has_runtime)
    select_toolkit(monkeypatch, variable, system)
    config_before, environment_before = get_build_config(), dict(os.environ)
    assert config_before[0] == system
    with toolkit.build_tools():
        cuda_home, nvcc_version, archs = get_build_config()
    assert cuda_home.parent == tmp_path / "cache/gguf"
    assert (nvcc_version, archs) == (WHEEL_VERSION, {(12, "0f")})
    for name in ("bin/nvcc", "include/cuda_runtime.h", "lib64/libcudart.so"):
        assert (cuda_home / name).is_file()
    assert (get_build_config(), os.environ) == (config_before, environment_before)


@pytest.mark.parametrize("variable", ["CUDA_HOME", "PATH"])
@pytest.mark.parametrize("version, arch", [("12.8", "0a"), ("13.2", "0f")])
def test_build_tools_with_usable_toolkit_keeps_it(
    get_build_config, monkeypatch, tmp_path, variable, version, arch
):
    system = write_toolkit(tmp_path / "system", version)
    select_toolkit(monkeypatch, variable, system)
    with toolkit.build_tools():
        assert get_build_config() == (system, version, {(12, arch)})


COMPILE = """
from unittest import mock
import torch
from tools.check.rehearsal.libraries import load_absent_driver

load_absent_driver()
with mock.patch.multiple(
    torch.cuda, device_count=lambda: 1, get_device_capability=lambda *_: (12, 0)
):
    from flashinfer.jit import comm, cpp_ext
    from vllm.distributed.collectives import toolkit

    assert cpp_ext.get_cuda_path.cache_info().currsize == 1
    with toolkit.build_tools():
        comm.gen_pcie_ipc_comm_module().build()
"""


@pytest.mark.slow
def test_flashinfer_imported_with_old_nvcc_compiles_for_sm_120_with_wheels(tmp_path):
    env = {"CUDA_HOME": write_toolkit(tmp_path / "system", "12.4")}
    env |= {"FLASHINFER_WORKSPACE_BASE": tmp_path, "VLLM_CACHE_ROOT": tmp_path}
    env |= {"PATH": "/usr/bin:/bin"}
    command = [sys.executable, "-c", COMPILE]
    subprocess.run(command, env=os.environ | env, cwd=ROOT, check=True)
    (library,) = tmp_path.rglob("pcie_ipc_comm.so")
    ninja_file = library.with_name("build.ninja").read_text()
    assert f"cuda_home = {tmp_path}/gguf/toolkit-" in ninja_file
    assert "code=sm_120f" in ninja_file
