# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Loads the C++ kernels for this processor, and calls them.

The structures and codes here mirror csrc/arrays.h and csrc/cpu/api.h, which explain
their fields. Each structure has empty `__slots__`, since ctypes would otherwise accept
a misspelt keyword and leave the field zero.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path

import torch

# The instruction sets for which csrc/cpu is compiled, each into a library of its own.
LEVELS = ("scalar", "avx2", "avx512", "avx512_vnni")
SETTING = "VLLM_GGUF_CPU_LEVEL"

_FORMER_LEVELS = {"portable": "scalar"}
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}
_FAILURES = {
    1: "the weight's format is unknown",
    2: "out of memory",
    3: "the system allows no more threads",
}
_steps: ContextVar[list[Callable[[], object]] | None] = ContextVar(
    "steps", default=None
)


class Array(ctypes.Structure):
    """A strided tensor, [outer, inner, width]."""

    __slots__ = ()
    _fields_ = [
        ("data", c_void_p),
        ("dtype", c_int64),
        ("outer", c_int64),
        ("inner", c_int64),
        ("width", c_int64),
        ("outer_stride", c_int64),
        ("inner_stride", c_int64),
    ]


class Packed(ctypes.Structure):
    """A stack of packed matrices, [count, rows, columns]."""

    __slots__ = ()
    _fields_ = [
        ("data", c_void_p),
        ("format", c_int64),
        ("count", c_int64),
        ("rows", c_int64),
        ("columns", c_int64),
        ("panel_bytes", c_int64),
        ("grid", c_void_p),
        ("factors", c_void_p),
    ]


class Context(ctypes.Structure):
    """Where each token finds its context in a paged cache."""

    __slots__ = ()
    _fields_ = [
        ("requests", c_void_p),
        ("lengths", c_void_p),
        ("block_table", c_void_p),
        ("block_table_stride", c_int64),
    ]


def library_path(level: str) -> Path:
    # Links are not followed: in an editable install, this file is a link into the
    # checkout, and the libraries lie beside the link.
    return Path(__file__).with_name(f"_cpu_{_FORMER_LEVELS.get(level, level)}.so")


@functools.cache
def library(level: str) -> ctypes.CDLL:
    path = library_path(level)
    if not path.exists():
        raise RuntimeError(f"{path} has not been built. Run `make install`.")
    return ctypes.CDLL(str(path))


@functools.cache
def supported_levels() -> tuple[str, ...]:
    return LEVELS[: library("scalar").best_vector_level() + 1]


def level() -> str:
    """The level in use: the one in the setting, or else the processor's best."""
    supported = supported_levels()
    chosen = os.environ.get(SETTING) or supported[-1]
    chosen = _FORMER_LEVELS.get(chosen, chosen)
    if chosen not in supported:
        raise ValueError(
            f"{SETTING} is {chosen!r}, but this processor runs only "
            f"{', '.join(supported)}. Choose one of those, or unset it."
        )
    return chosen


def array(tensor: torch.Tensor) -> Array:
    """Describes [outer, width] or [outer, inner, width]. The caller keeps it alive."""
    shape, stride = tensor.shape, tensor.stride()
    if stride[-1] != 1 and shape[-1] > 1 and tensor.numel():
        raise ValueError(f"The last axis must be dense, but the strides are {stride}.")
    inner, inner_stride = (shape[1], stride[1]) if len(shape) == 3 else (1, 0)
    return Array(
        data=tensor.data_ptr(),
        dtype=_DTYPES[tensor.dtype],
        outer=shape[0],
        inner=inner,
        width=shape[-1],
        outer_stride=stride[0],
        inner_stride=inner_stride,
    )


def pointer(tensor: torch.Tensor, dtype: torch.dtype) -> c_void_p:
    """The address of a tensor whose element type the kernel fixes."""
    if tensor.dtype != dtype:
        raise TypeError(f"Expected a tensor of {dtype}, not {tensor.dtype}.")
    return c_void_p(tensor.data_ptr())


def convert(argument: object) -> object:
    """As csrc/ takes it: a structure by address, and a number in 64 bits."""
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    if isinstance(argument, int):
        return c_int64(argument)
    return c_double(argument) if isinstance(argument, float) else argument


@contextlib.contextmanager
def recorded_in(steps: list[Callable[[], object]]) -> Iterator[None]:
    """Within this context, each `call` also adds to `steps` a function that repeats it.

    The repeat reads and writes the same addresses, as a CUDA graph does.
    """
    token = _steps.set(steps)
    try:
        yield
    finally:
        _steps.reset(token)


def _run(level: str, name: str, *arguments: object) -> None:
    if status := getattr(library(level), name)(*arguments):
        raise RuntimeError(f"{name} failed: {_FAILURES[status]}.")


def call(name: str, *arguments: object) -> None:
    """Calls a function of csrc/cpu/api.h, with its arguments in the order there."""
    step = functools.partial(_run, level(), name, *map(convert, arguments))
    if (steps := _steps.get()) is not None:
        steps.append(step)
    step()
