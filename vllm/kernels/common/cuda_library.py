# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Loads the library of CUDA kernels, and launches them."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm.kernels.common import kernel_set, tuning
from vllm.kernels.common.native import convert

# Links are not followed: in an editable install, this file is a link into the checkout,
# and the library lies in the install.
LIBRARY = Path(__file__).parents[1] / "gguf/_cuda.so"
MAX_DECODE_TOKENS = 512
"""The largest batch that the decode kernels support."""
DEFAULT_DECODE_TOKENS = 128
"""The crossover to the prefill kernels, until the autotuner has measured it."""
USES_CUDA = "uses_cuda"
"""The tuned setting that selects a CUDA kernel or its Triton counterpart."""

# By device type: a process drives one GPU, and names it with or without its index.
_max_decode_tokens: dict[str, int] = {}


class LaunchError(RuntimeError):
    """CUDA did not start a kernel."""


@functools.cache
def library() -> ctypes.CDLL | None:
    return ctypes.CDLL(str(LIBRARY)) if LIBRARY.exists() else None


def stream_of(device: torch.device) -> int | None:
    """The handle of the device's current CUDA stream, or None if it is no GPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).cuda_stream


def takes(x: torch.Tensor) -> bool:
    """Whether the kernels are there, and wanted, for this device and dtype."""
    return (
        stream_of(x.device) is not None
        and x.element_size() == 2
        and kernel_set.choice() != "triton"
        and library() is not None
    )


def get_max_decode_tokens(device: torch.device) -> int:
    """The largest batch for the decode kernels. The prefill kernels take the rest."""
    return _max_decode_tokens.get(device.type, DEFAULT_DECODE_TOKENS)


def set_max_decode_tokens(device: torch.device, num_tokens: int) -> None:
    if not 0 <= num_tokens <= MAX_DECODE_TOKENS:
        raise ValueError(f"num_tokens={num_tokens} must be in 0..{MAX_DECODE_TOKENS}.")
    _max_decode_tokens[device.type] = num_tokens


@contextlib.contextmanager
def override_max_decode_tokens(device: torch.device, num_tokens: int) -> Iterator[None]:
    previous = get_max_decode_tokens(device)
    set_max_decode_tokens(device, num_tokens)
    try:
        yield
    finally:
        set_max_decode_tokens(device, previous)


def beats_triton(device: torch.device, case: str) -> bool:
    """Unless a tuner has found otherwise."""
    return tuning.choose(device, f"{USES_CUDA}: {case}", (True, False), True)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if its rows do not all start on a 16-byte boundary."""
    *outer, inner = x.stride()
    if x.data_ptr() % 16 or inner != 1 or any(stride % 8 for stride in outer):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def struct(name: str, **fields: Any) -> Any:
    """Without slots, ctypes would accept a misspelt field and leave the true one 0."""
    members = {"__slots__": (), "_fields_": list(fields.items())}
    return type(name, (ctypes.Structure,), members)


def alike(kind: Any, names: str) -> dict[str, Any]:
    """Fields of one type, for `struct`."""
    return dict.fromkeys(names.split(), kind)


def launch(
    name: str,
    problem: ctypes.Structure,
    blocks: int,
    threads: int,
    device: torch.device,
    shared_bytes: int = 0,
) -> None:
    """Queues a kernel of csrc/cuda on the device's current stream."""
    kernels = library()
    assert kernels is not None
    sizes = ctypes.sizeof(problem), blocks, threads, shared_bytes
    may_start_early = kernel_set.choice() != "serial"
    stream = ctypes.c_void_p(stream_of(device))
    arguments = map(convert, (name.encode(), problem, *sizes, may_start_early, stream))
    if error := kernels.cuda_launch(*arguments):
        kernels.cuda_error_text.restype = ctypes.c_char_p
        text = kernels.cuda_error_text(convert(error)).decode()
        raise LaunchError(f"{name} did not start ({text})")
