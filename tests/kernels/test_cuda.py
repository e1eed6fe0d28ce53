# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The CUDA kernels: run on the host and on a GPU, and read as compiled code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.build import cuda_toolkit
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.cuda_partition import MAX_SHARED_BYTES
from vllm.utils.gguf_formats import BY_NAME

ROOT = Path(__file__).parents[2]
CASES = [
    f"tests/kernels/{name}_cases.py" for name in ("cuda", "fused", "moe", "prefill")
]
GEMMS = {
    f"{kernel}_{name}": format
    for kernel in ("gemm_8", "gemm_32", "moe_gemm")
    for name, format in BY_NAME.items()
    if name != "F32"
}
KERNELS = (
    *GEMMS,
    *("add_norm", "score", "select_absorb", "attend", "merge", "moe_route"),
    *("unpack", "grouped", "attend_whole", "score_prompt"),
    *("ask", "collect"),
)
pytestmark = pytest.mark.xdist_group("cuda")
needs_library = pytest.mark.skipif(
    not cuda.LIBRARY.exists(), reason="the build found no nvcc"
)


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def run_cases(*options, python=(), **env):
    command = [sys.executable, *python, "-m", "pytest", "-q", "--capture=sys"]
    command += ["-p", "no:cacheprovider", *CASES, *options]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | env
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    return result.returncode, (result.stdout + result.stderr)[-8000:]


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    """Runs the cases under AddressSanitizer, which then also guards torch's tensors."""
    library = tmp_path_factory.mktemp("cuda") / "emulated.so"
    flags = "-std=c++17 -O1 -g1 -shared -fPIC -Wno-psabi -x c++"
    flags += " -fsanitize=address,alignment,bounds,signed-integer-overflow"
    flags += " -fno-sanitize-recover=all"
    includes = f"-I{ROOT}/tests/kernels/emulated_cuda", f"-I{ROOT}/csrc"
    sources = sorted(ROOT.glob("csrc/cuda/*.cu"))
    source = library.with_suffix(".cpp")  # one translation unit compiles sooner
    source.write_text("".join(f'#include "{path}"\n' for path in sources))
    output("g++", *flags.split(), *includes, source, "-o", library)
    runtimes = (
        output("g++", f"-print-file-name=lib{n}.so") for n in ("asan", "stdc++")
    )
    env = {
        "EMULATED_CUDA": str(library),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"
        ":malloc_context_size=0:protect_shadow_gap=0:quarantine_size_mb=16",
        "CUDA_VISIBLE_DEVICES": "",
        # Without `site`, the kernels import as from a bare checkout, and much faster.
        "PYTHONPATH": str(Path(torch.__file__).parents[1]),
    }
    return lambda *options, **more: run_cases(*options, python=["-S"], **env, **more)


def test_the_device_code_on_the_host(on_the_host):
    status, log = on_the_host()
    assert status == 0, log


@pytest.mark.slow
def test_a_million_tokens_on_the_host(on_the_host):
    status, log = on_the_host("-k", "million", LONG="1")
    assert status == 0 and "1 passed" in log, log


def test_the_sanitizer_sees_an_overrun(on_the_host):
    status, log = on_the_host("-k", "too_short", OVERRUN="1")
    assert status != 0 and "AddressSanitizer: heap-buffer-overflow" in log, log


@needs_library
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_the_gpu():
    status, log = run_cases()
    assert status == 0, log


@pytest.fixture(scope="module")
def dump():
    if (nvcc := cuda_toolkit.find_nvcc()) is None:
        pytest.skip("reading the library needs the CUDA toolkit")
    # cuobjdump looks for its disassembler on the path.
    tools = f"PATH={nvcc.parent}{os.pathsep}{os.environ['PATH']}"

    def by_kernel(option, gpu):
        text = output("env", tools, "cuobjdump", option, "-arch", gpu, cuda.LIBRARY)
        _, *parts = re.split(r"Function ?:? (\w+)", text)
        assert sorted(parts[::2]) == sorted(KERNELS)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    return by_kernel


def test_install_contains_the_cuda_library():
    if sys.modules["vllm"].__file__ is None:
        pytest.skip("a bare checkout has no build")
    assert cuda.LIBRARY.exists(), "The tests need nvcc 12.8. See docs/building.md."
    assert cuda.library().cuda_version() == 12_080
    assert b"Cuda compilation tools, release 12.8" in cuda.LIBRARY.read_bytes()
    nvcc = cuda_toolkit.find_nvcc()
    # GPUs that the library has no code for need this PTX, with its dependent launch.
    assert "sm_90" in output(nvcc.with_name("cuobjdump"), "--list-ptx", cuda.LIBRARY)
    # Either would clash with torch's own CUDA runtime.
    assert "libcuda" not in output("readelf", "--dynamic", cuda.LIBRARY)
    assert "cudaLaunchKernel" not in output("nm", "--dynamic", cuda.LIBRARY)


@needs_library
@pytest.mark.parametrize("gpu", ["sm_120", "sm_90", "sm_80"])
def test_no_kernel_spills(dump, gpu):
    for usage in dump("-res-usage", gpu).values():
        assert " STACK:0 " in usage and " LOCAL:0 " in usage, usage


@needs_library
def test_gemm_static_and_dynamic_shared_memory_fit_sm_120(dump):
    usages = dump("-res-usage", "sm_120")
    for name in (*GEMMS, "select_absorb"):
        # The report includes the 1 KB that the driver reserves for each thread block.
        static_bytes = int(re.search(r"SHARED:(\d+)", usages[name])[1])
        assert static_bytes + MAX_SHARED_BYTES <= 100 << 10, name


@needs_library
@pytest.mark.parametrize("gpu", ["sm_120", "sm_90", "sm_80"])
def test_the_instructions_that_the_kernels_are_built_on(dump, gpu):
    kernels = dump("-sass", gpu)
    for name, format in GEMMS.items():
        assert ("IMMA.16832.S8.S8" in kernels[name]) != format.is_float, name
        assert ("LDGSTS" if gpu == "sm_80" else "UBLKCP") in kernels[name], name
        # A bulk copy that the GPU lacks would become a call into the driver.
        assert "CALL.ABS" not in kernels[name], name
    for name in ("score", "attend", "grouped", "attend_whole", "score_prompt"):
        assert "HMMA.16816.F32.BF16" in kernels[name]
    for name in ("attend", "attend_whole", "grouped", "score_prompt"):
        assert "LDGSTS" in kernels[name]
    assert "LDSM.16.MT88.4" in kernels["attend"]
    for name, code in kernels.items():
        # The wait for earlier kernels, and the start of the next.
        assert ("ACQBULK" in code and "PREEXIT" in code) == (gpu != "sm_80"), name
    assert ("UBLKPF" in kernels["moe_gemm_Q5_K"]) == (gpu != "sm_80")
