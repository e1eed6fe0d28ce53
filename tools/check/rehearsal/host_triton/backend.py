# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""NVIDIA's Triton backend, cut short after its first stage, and a driver for it."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import triton
from triton._C.libtriton import ir
from triton.backends import Backend
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tools.check.rehearsal import card, streams
from tools.check.rehearsal.compiler import shared_library
from tools.check.rehearsal.host_triton.translate import translate

_TARGET = GPUTarget("cuda", 10 * card.CAPABILITY[0] + card.CAPABILITY[1], 32)
_FLAGS = "-O1", "-fno-strict-aliasing", "-fno-math-errno", "-w"
_FLOATS = {"fp32": "<f4x", "fp64": "<d"}


class HostBackend(CUDABackend):
    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return True  # Inductor names the device of its tensors

    def __init__(self, target: GPUTarget) -> None:
        super().__init__(_TARGET)
        self.binary_ext = "generic"

    def hash(self) -> str:
        return "host"

    def add_stages(self, stages: dict[str, Any], options: Any, language: Any) -> None:
        def generic_text(module: Any, metadata: dict[str, Any]) -> bytes:
            self.make_ttir(module, metadata, options, _TARGET.arch)
            metadata.update(name=module.get_entry_func_name(), shared=0)
            # MLIR prints a module in its generic form if it is invalid.
            module.set_attr("invalid", ir.builder(module.context).get_bool_attr(True))
            return module.str_nodebug().encode()

        stages["ttir"] = lambda module, metadata: module
        stages[self.binary_ext] = generic_text


def _slots(types: Any, values: Any) -> Iterator[bytes]:
    for type, value in zip(types, values, strict=True):
        if isinstance(type, tuple):
            yield from _slots(type, value)
        elif type in _FLOATS:
            yield struct.pack(_FLOATS[type], value)
        elif type != "constexpr":
            number = value.data_ptr() if hasattr(value, "data_ptr") else int(value or 0)
            yield struct.pack("<Q", number % 2**64)


@functools.cache
def _entry_point(binary: bytes) -> Any:
    # PyDLL keeps the GIL, which guards the kernel's static arrays.
    library = ctypes.PyDLL(shared_library(translate(binary.decode()), *_FLAGS))
    library.launch.restype = ctypes.c_char_p
    return library.launch


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.name = metadata.name
        self.types = [source.signature[name] for name in source.fn.arg_names]

    def __call__(
        self, x: int, y: int, z: int, stream: int, binary: bytes, *others: Any
    ) -> None:
        if max(y, z) > 65_535:
            raise RuntimeError(f"CUDA refuses the grid {x, y, z} of {self.name}.")
        arguments = b"".join(_slots(self.types, others[4:]))  # after metadata and hooks
        function, grid = _entry_point(binary), struct.pack("<3i", x, y, z)

        def run() -> None:
            if failure := function(grid, arguments):
                raise RuntimeError(f"{self.name} asserted: {failure.decode()}")

        streams.launch(run)


class HostDriver:
    launcher_cls = _Launcher

    def __init__(self) -> None:
        self.utils = self

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return _TARGET

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": card.SHARED_MEMORY,
            "multiprocessor_count": card.MULTIPROCESSORS,
        }

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Every setting of an autotuned kernel runs, and none is the faster."""
        return lambda run, quantiles: [run(), 1.0][1:] * len(quantiles)

    def load_binary(self, name: str, binary: bytes, *_: int) -> tuple[Any, ...]:
        """A module, a function, registers, spills, and the most threads."""
        return name, binary, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass


class _ForCpuTensors(HostBackend):
    """Inductor asks for a backend of this name. The other one does its work."""

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return False


def install(module: ModuleType) -> None:
    backends = triton.backends.backends
    backends.clear()
    backends["nvidia"] = Backend(HostBackend, HostDriver)
    backends["cpu"] = Backend(_ForCpuTensors, HostDriver)
    triton.runtime.driver.set_active(HostDriver())
