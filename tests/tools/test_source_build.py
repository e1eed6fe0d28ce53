# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What `make source-wheel` decides and checks. The build itself takes too long."""

import subprocess
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tools.build import compose, upstream
from tools.build.source import __main__ as source
from tools.build.source import linking, parts, toolchain
from tools.build.source.parts import Choice
from tools.build.upstream import BuildError


@pytest.fixture(autouse=True)
def no_local_folders(monkeypatch):
    for download in (parts.CUTLASS, *parts.DOWNLOADS):
        monkeypatch.delenv(download.setting, raising=False)


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with CUDA 12.8 and GCC 13, and nothing that could fetch others."""
    for name in toolchain.TOOLKIT:
        program(toolchain._place(tmp_path / "cuda", name), "release 12.8, V12.8.93")
    for name in ("git", "nm", "g++-13"):
        program(tmp_path / "bin" / name, "13.2.0")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "USUAL_HOME", tmp_path / "absent")
    return tmp_path


def test_an_installed_toolchain_is_taken(machine):
    program(machine / "bin/g++", "15.1.0")
    assert toolchain.find() == toolchain.Toolchain(
        machine / "cuda", machine / "bin/g++-13"
    )


def test_all_that_is_missing_is_named_at_once(machine):
    next(machine.rglob("cublas_v2.h")).unlink()
    (machine / "bin/nm").unlink()
    program(machine / "bin/g++-13", "12.2.0")
    with pytest.raises(BuildError) as stop:
        toolchain.find()
    for words in ("binutils", "lacks include/cublas_v2.h", "GCC 13 or 14"):
        assert words in str(stop.value)


def test_another_nvcc_is_refused(machine):
    program(machine / "cuda/bin/nvcc", "release 13.0, V13.0.88")
    with pytest.raises(BuildError, match="lacks nvcc 12.8"):
        toolchain.find()


@pytest.mark.parametrize(
    "online, same_cuda", [(False, False), (True, False), (True, True)]
)
def test_each_binary_of_the_release_is_accounted_for(online, same_cuda):
    """So a new extension of upstream's cannot pass for one that was compiled."""
    choice = Choice(online, same_cuda)
    with zipfile.ZipFile(upstream.wheel()) as archive:
        binaries = [name for name in archive.namelist() if name.endswith(".so")]
    gone = [f"{pattern}*" for each in choice.left_out() for pattern in each.files]
    kept = [name for name in binaries if not any(fnmatch(name, p) for p in gone)]
    stems = {Path(name).name.partition(".")[0] for name in kept}
    stems = {"_deep_gemm_C" if stem == "_C_extension" else stem for stem in stems}
    borrowed = set() if online else {"_vllm_fa2_C"}
    assert stems | {"gguf_kernels"} == {*choice.targets(), *borrowed}
    text = "\n".join(choice.lines())
    assert ("Taken from the release: FlashAttention 2" in text) == bool(borrowed)
    assert all(f"Left out: {each.name}, since" in text for each in choice.left_out())


def test_with_a_network_cmake_fetches_upstreams_pins(tmp_path):
    folders = Choice(online=True, torch_has_our_cuda=False).local_folders(tmp_path)
    assert folders.keys().isdisjoint(
        {"VLLM_CUTLASS_SRC_DIR", "VLLM_FLASH_ATTN_SRC_DIR"}
    )


def test_without_one_it_fetches_nothing(tmp_path):
    folders = Choice(online=False, torch_has_our_cuda=False).local_folders(tmp_path)
    assert Path(folders["VLLM_CUTLASS_SRC_DIR"], "include/cute/tensor.hpp").exists()
    assert folders.keys() == {d.setting for d in (parts.CUTLASS, *parts.DOWNLOADS)}


def test_what_our_models_use_is_never_left_out(monkeypatch):
    with pytest.raises(BuildError, match="VLLM_FLASH_ATTN_SRC_DIR"):
        Choice(online=False, torch_has_our_cuda=True)
    monkeypatch.setenv("VLLM_FLASH_ATTN_SRC_DIR", "checkout")
    assert "_vllm_fa2_C" in Choice(online=False, torch_has_our_cuda=True).targets()


def test_compiled_libraries_take_the_releases_place(tmp_path):
    tree, built = tmp_path / "tree", tmp_path / "built"
    for name in ("_C.so", "_flashmla_C.so", "gemm/api.py", "kept.py"):
        program(tree / "vllm" / name, "theirs")
    program(built / "vllm/_C.so", "ours")
    (built / compose.LEFT_OUT).write_text("vllm/_flashmla_*\nvllm/gemm")
    compose.take_compiled(built, tree)
    assert sorted(path.name for path in tree.glob("vllm/*")) == ["_C.so", "kept.py"]
    assert "ours" in (tree / "vllm/_C.so").read_text()


def test_a_call_into_the_other_runtime_is_found(tmp_path):
    code = """
    extern "C" int cudaGetDevice(int*), cuInit(int), cublasHgemm(), aoti_torch_sum();
    namespace at::cuda { void* getCurrentDeviceProperties(); }
    void f() {
      cudaGetDevice(0), cuInit(0), cublasHgemm(), aoti_torch_sum();
      at::cuda::getCurrentDeviceProperties();
    }"""
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o"]
    subprocess.run([*command, tmp_path / "a.so"], input=code, text=True, check=True)
    assert sorted(linking.calls_across_runtimes(tmp_path / "a.so")) == [
        "at::cuda::getCurrentDeviceProperties()",
        "cudaGetDevice",
    ]


def test_only_changed_files_get_a_new_time(tmp_path, monkeypatch):
    """Ninja goes by those times, so this is what lets the build resume."""
    files = {"same.cu": "1", "changed.cu": "1", "removed.cu": "1"}

    def write(project, tree):
        tree.mkdir()
        for name, text in files.items():
            (tree / name).write_text(text)
        source.full_tree.patches.start_history(tree, "A tree")

    monkeypatch.setattr(source.full_tree, "write", write)
    source.refresh(tree := tmp_path / "tree")
    (tree / "generated.cu").touch()
    before = (tree / "same.cu").stat().st_mtime_ns
    files = {"same.cu": "1", "changed.cu": "2"}
    source.refresh(tree)
    assert (tree / "same.cu").stat().st_mtime_ns == before
    found = {path.stem: path.read_text() for path in tree.glob("*.cu")}
    assert found == {"same": "1", "changed": "2", "generated": ""}
