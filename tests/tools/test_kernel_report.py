# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The report of the CUDA kernels' resources, on a library with known contents."""

import re
import subprocess

import pytest

from tools.build import cuda_toolkit
from tools.check.kernel_report import KernelResources, format_kernels, read_kernels

SOURCE = """
extern "C" __global__ void reverse(float* x) {
  __shared__ float tile[1024];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[1023 - threadIdx.x];
}
extern "C" __global__ void polynomial(float* x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 300; ++i) sum = sum * *x + i;
  *x = sum;
}
"""
INSTRUCTION_BYTES = 16


@pytest.fixture(scope="module")
def nvcc():
    if (path := cuda_toolkit.find_nvcc()) is None:
        pytest.skip("this needs the CUDA toolkit")
    return path


@pytest.fixture(scope="module")
def library(nvcc, tmp_path_factory):
    source = tmp_path_factory.mktemp("kernels") / "kernels.cu"
    source.write_text(SOURCE)
    output = source.with_suffix(".fatbin")
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 120)]
    subprocess.run([nvcc, "-fatbin", *targets, source, "-o", output], check=True)
    return output


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_code_size_matches_the_disassembly(nvcc, library, architecture):
    command = ["cuobjdump", "-sass", "-arch", architecture, library]
    text = subprocess.check_output(command, env={"PATH": str(nvcc.parent)}, text=True)
    _, *parts = re.split(r"Function : (\w+)", text)
    expected = {
        name: INSTRUCTION_BYTES * len(re.findall(r"/\*[\da-f]{4}\*/", code))
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }
    kernels = read_kernels(library, architecture)
    assert {kernel.name: kernel.code_bytes for kernel in kernels} == expected
    assert expected["polynomial"] > 300 * INSTRUCTION_BYTES


def test_shared_memory_and_registers_are_per_kernel(library):
    polynomial, reverse = read_kernels(library, "sm_80")
    assert (polynomial.shared_bytes, reverse.shared_bytes) == (0, 4096)
    assert 0 < reverse.registers < 32 and reverse.stack_bytes == 0


def test_missing_architecture_or_file_is_an_error(library):
    with pytest.raises(SystemExit, match="no machine code for sm_90"):
        read_kernels(library, "sm_90")
    with pytest.raises(SystemExit, match="Cannot read .*missing.so"):
        read_kernels(library.with_name("missing.so"), "sm_120")


def test_table_ends_with_the_total_code_size():
    kernels = [KernelResources(name, 2048, 40, 4096, 0) for name in ("a", "b")]
    *_, row, total = format_kernels(kernels).splitlines()
    assert (row, total) == ("| b | 2,048 | 40 | 4,096 | 0 |", "| All 2 | 4,096 | | | |")
