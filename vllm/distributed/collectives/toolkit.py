# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets FlashInfer compile on a machine that has no usable CUDA toolkit of its own.

The wheels that vLLM depends on hold nvcc, but not in a toolkit's directory layout.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from vllm import envs
from vllm.logger import init_logger
from vllm.utils.system_utils import set_env_var

logger = init_logger(__name__)

_MIN_NVCC_VERSION = (12, 8)  # the first that compiles for sm_120


def _get_unsupported_reason() -> str | None:
    """Why FlashInfer cannot build with the toolkit that it finds by itself."""
    from vllm.utils.deep_gemm import _nvcc_version
    from vllm.utils.flashinfer import _flashinfer_nvcc_path

    if (nvcc := _flashinfer_nvcc_path()) is None:
        return "the machine's CUDA toolkit is missing or has no nvcc"
    if (_nvcc_version(nvcc) or (0, 0)) < _MIN_NVCC_VERSION:
        return f"{nvcc} is not release {'.'.join(map(str, _MIN_NVCC_VERSION))} or newer"
    # FlashInfer links from here, even if nvcc is a symlink or a wrapper script.
    if not (runtime := Path(nvcc).parents[1] / "lib64/libcudart.so").exists():
        return f"{runtime} does not exist"
    return None


def _locate_wheel_file(distribution: str, pattern: str) -> Path:
    files = importlib.metadata.files(distribution) or []
    (file,) = (file for file in files if file.match(pattern))
    return Path(file.locate())


def _link_wheel_toolkit() -> Path:
    """Returns a CUDA_HOME that consists of symlinks into the wheels."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # The libcudart that is loaded may be the machine's, so it cannot locate the wheels.
    root = _locate_wheel_file("nvidia-cuda-nvcc", "bin/nvcc").parents[1]
    runtime = _locate_wheel_file("nvidia-cuda-runtime", "libcudart.so.*")
    targets = {name: str(root / name) for name in ("bin", "include", "nvvm")}
    targets["lib64/libcudart.so"] = str(runtime)
    targets["lib64/libcuda.so"] = load_nvidia_dynamic_lib("cuda").abs_path
    # At a path that stays the same, FlashInfer compiles only once.
    digest = hashlib.sha256(repr(targets).encode()).hexdigest()[:24]
    toolkit = Path(envs.VLLM_CACHE_ROOT, "gguf", f"toolkit-{digest}").absolute()
    (toolkit / "lib64").mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        with contextlib.suppress(FileExistsError):
            (toolkit / name).symlink_to(target)
    return toolkit


@contextlib.contextmanager
def build_tools() -> Iterator[None]:
    """Within it, FlashInfer finds a usable nvcc, and ninja in an inactive virtualenv.

    CUDA_HOME is restored on exit, since upstream enables other JIT kernels by it.
    """
    # A worker has imported FlashInfer by now, and the import selects the build
    # directory. So the probe also imports it first, and the workers reuse its build.
    from flashinfer.jit import core, cpp_ext

    def refresh_flashinfer() -> None:
        """Its import caches the toolkit's path, its version and the target archs."""
        cpp_ext.get_cuda_path.cache_clear()
        cpp_ext.get_cuda_version.cache_clear()
        core.refresh_current_compilation_context()

    path = os.getenv("PATH", os.defpath) + os.pathsep + sysconfig.get_path("scripts")
    with contextlib.ExitStack() as stack:
        if reason := _get_unsupported_reason():
            logger.info_once("FlashInfer uses the nvcc wheel, since %s.", reason)
            stack.callback(refresh_flashinfer)
            stack.enter_context(set_env_var("CUDA_HOME", str(_link_wheel_toolkit())))
            refresh_flashinfer()
        stack.enter_context(set_env_var("PATH", path))
        yield
