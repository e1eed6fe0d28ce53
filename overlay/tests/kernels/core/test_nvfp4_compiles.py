# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""NVFP4's quantization compiles for sm_120 with the toolkit in CUDA_HOME."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

CSRC = Path(__file__).parents[3] / "csrc"
NVCC = Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
TORCH = Path(torch.__file__).parent


@pytest.mark.skip_global_cleanup
@pytest.mark.skipif(not (NVCC.exists() and CSRC.exists()), reason="needs nvcc and csrc")
@pytest.mark.parametrize("name", ["nvfp4_quant", "activation_nvfp4_quant_fusion"])
def test_it_compiles(tmp_path, name):
    # All that they need of cuBLAS, which a bare compiler lacks.
    (tmp_path / "cublas_v2.h").write_text("using cublasHandle_t = void*;")
    folders = CSRC, tmp_path, TORCH / "include", sysconfig.get_path("include")
    flags = ["-std=c++20", "-arch=sm_120a", "-DUSE_CUDA", "--expt-relaxed-constexpr"]
    flags += [f"-I{folder}" for folder in folders]
    source = CSRC / f"quantization/fp4/{name}_kernels.cu"
    command = [NVCC, *flags, "--ptx", source, "-o", tmp_path / "kernels.ptx"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "e2m1x2" in (tmp_path / "kernels.ptx").read_text()
