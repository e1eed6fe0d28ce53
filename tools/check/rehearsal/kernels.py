# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Our own kernels on a faked card: the C++ ones, or with a switch the GPU's."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.check.rehearsal import streams
from tools.check.rehearsal.compiler import shared_library

SWITCH = "REHEARSE_GPU_KERNELS"
_ROOT = Path(__file__).parents[3]
_HEADERS = _ROOT / "tests/kernels/emulated_cuda"


def _uses_gpu_kernels() -> bool:
    return os.environ.get(SWITCH, "0") != "0"


def kernel_set(module: Any) -> None:
    """All above the kernels takes a GPU's branches, with either set."""
    module.uses_triton = lambda device: True
    name = "Triton (on the host)" if _uses_gpu_kernels() else "C++, in the GPU's place"
    module.describe = lambda device: name


def dispatch(module: Any) -> None:
    if not _uses_gpu_kernels():
        module.uses_triton = lambda device: False


def _copy_parameters(argument: Any) -> Any:
    """A launch takes its parameter struct by value, so the caller may then reuse it."""
    original = getattr(argument, "_obj", None)
    if not isinstance(original, ctypes.Structure):
        return argument
    return ctypes.byref(type(original).from_buffer_copy(original))


def _launch(function: Callable[..., None], *arguments: object) -> None:
    if streams.get_queue() is None:
        function(*arguments)
        return
    copies = tuple(map(_copy_parameters, arguments))
    # `arguments` keep alive the ctypes objects that the structs point to.
    streams.launch(lambda originals=arguments: function(*copies))  # type: ignore[misc]


def record(native: Any) -> None:
    native._run = functools.partial(_launch, native._run)


def _as_launch(kernel: Any) -> Callable[..., int]:
    def run(*arguments: object) -> None:
        if error := kernel(*arguments):
            raise RuntimeError(
                f"{kernel.__name__} failed asynchronously, with {error}."
            )

    def launch(*arguments: object) -> int:
        if streams.get_queue() is None:
            return kernel(*arguments)
        _launch(run, *arguments)
        return 0

    return launch


def emulated_cuda() -> str:
    files = sorted([*_HEADERS.rglob("*.h"), *(_ROOT / "csrc").rglob("*.*")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    includes = [f'#include "{file}"' for file in files if file.suffix == ".cu"]
    source = "\n".join([f"// {digest}", *includes, ""]).replace(f"{_ROOT}/csrc/", "")
    flags = "-O1", "-Wno-psabi", f"-I{_HEADERS}", f"-I{_ROOT / 'csrc'}"
    return shared_library(source, *flags)


class _EmulatedLibrary:
    """Built at first use. A kernel holds the GIL, which no host thread may need."""

    @functools.cached_property
    def _library(self) -> ctypes.PyDLL:
        return ctypes.PyDLL(emulated_cuda())

    @functools.cached_property
    def cuda_launch(self) -> Callable[..., int]:
        return _as_launch(self._library.cuda_launch)

    @property
    def cuda_error_text(self) -> Any:
        return self._library.cuda_error_text


def cuda(module: Any) -> None:
    """Without the switch it serves only the hand-over, which has no twin in C++."""
    module.library = functools.cache(_EmulatedLibrary)
    if _uses_gpu_kernels():
        module.stream_of = lambda device: 0
