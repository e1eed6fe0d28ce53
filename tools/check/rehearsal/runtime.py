# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""torch's interface to CUDA."""

import collections
import contextlib
import ctypes
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tools.check.rehearsal import card, graphs, libraries, memory, streams


def _answer(value: Any = None) -> Callable[..., Any]:
    """A new function each time, since Dynamo tells some of these apart by identity."""
    return lambda *_, **__: value


def _poison_new_memory() -> None:
    """torch then fills it with NaNs, which as integers are far out of any range."""
    c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_cpu_allocator_do_junk_fill").value = True


def _mm_into(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return a.to(dtype) @ b.to(dtype)


def install(module: ModuleType) -> None:
    libraries.load_absent_driver()
    _poison_new_memory()
    for interface in (torch.cuda, torch.accelerator):
        vars(interface).update(
            device_count=_answer(card.COUNT),
            current_stream=lambda device=None: streams.get_current_stream(),
            set_stream=lambda stream: streams.set_current_stream(stream),
            synchronize=lambda device=None: streams.synchronize_device(),
            empty_cache=_answer(),
            reset_peak_memory_stats=_answer(),
            memory_stats=_answer(collections.defaultdict(int)),
            memory_allocated=_answer(0),
            memory_reserved=_answer(0),
            max_memory_allocated=_answer(0),
        )
    vars(torch.accelerator).update(
        current_device_index=_answer(0),
        set_device_index=_answer(),
        device_index=_answer(contextlib.nullcontext()),
        get_memory_info=memory.free_and_total,
    )
    vars(torch.cuda).update(
        is_available=_answer(False),  # or torch itself would reach for the driver
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        default_stream=_answer(streams.DEFAULT_STREAM),
        current_device=_answer(0),
        current_blas_handle=_answer(0),
        set_device=_answer(),
        set_per_process_memory_fraction=_answer(),
        get_device_name=_answer(card.NAME),
        get_device_capability=_answer(card.CAPABILITY),
        get_device_properties=_answer(card.PROPERTIES),
        mem_get_info=memory.free_and_total,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        graph_pool_handle=graphs.new_pool_handle,
        is_current_stream_capturing=graphs.is_capturing,
    )
    vars(module).update(Event=streams.Event)
    vars(torch.cuda.memory).update(get_allocator_backend=_answer("rehearsal"))
    vars(torch._C).update(_cuda_clearCublasWorkspaces=_answer())
    torch.Tensor.record_stream = streams.record_stream  # type: ignore[method-assign,assignment]
    torch.Tensor.pin_memory = lambda self: self.clone()  # type: ignore[method-assign,misc,assignment]
    torch.library.impl("aten::mm.dtype", "CPU", _mm_into)
