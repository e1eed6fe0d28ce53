# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A layer of routed experts on llama.cpp's CPU kernels, through ggml's C interface."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from benchmarks import llama_cpp

_FLOAT32, _INT32 = 0, 26
_DESCRIPTIONS_BYTES = 1 << 20


class _Context(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("memory", c_void_p), ("has_no_data", c_bool)]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(llama_cpp.build("libggml.so")))


def _call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Integers go as 64 bits, which holds an address too."""
    function = getattr(_library(), f"ggml_{name}")
    function.restype = result
    return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))


def _context() -> int:
    return _call("init", _Context(_DESCRIPTIONS_BYTES, None, True))


def _put(tensor: int, values: torch.Tensor) -> None:
    _call("backend_tensor_set", tensor, values.data_ptr(), 0, values.nbytes)


class Peer:
    """Its threads, and the layouts in which it can hold weights."""

    def __init__(self, threads: int) -> None:
        self._backend = _call("backend_cpu_init")
        _call("backend_cpu_set_n_threads", self._backend, threads)
        self._device = _call("backend_get_device", self._backend)
        self._plain = _call("backend_cpu_buffer_type")
        self._buffers: list[int] = []
        name = b"ggml_backend_dev_get_extra_bufts"
        address = _call("backend_reg_get_proc_address", _call("backend_cpu_reg"), name)
        extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        self.layouts = [self._plain, *iter(iter(extra(self._device)).__next__, None)]
        """As the file has them, and reordered in the ways that suit this processor."""

    def _allocate(self, context: int, layout: int) -> None:
        self._buffers.append(
            _call("backend_alloc_ctx_tensors_from_buft", context, layout)
        )

    def free(self) -> None:
        while self._buffers:
            _call("backend_buffer_free", self._buffers.pop())

    def experts(
        self,
        layout: int,
        format: int,
        stacks: list[torch.Tensor],
        x: torch.Tensor,
        routes: int,
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """A function from ids, int32 [tokens, routes], to each route's result.

        `stacks` are gate, up and down as a file has them, and `x` is float32. None if
        the layout is not for this format.
        """
        (tokens, hidden), (count, width, _) = x.shape, stacks[0].shape
        of_weights, of_steps = _context(), _context()
        gate, up, down = (
            _call("new_tensor_3d", of_weights, format, *shape, count)
            for shape in ((hidden, width), (hidden, width), (width, hidden))
        )
        self._allocate(of_weights, layout)
        inputs = _call("new_tensor_3d", of_steps, _FLOAT32, hidden, 1, tokens)
        chosen = _call("new_tensor_2d", of_steps, _INT32, routes, tokens)
        halves = (_call("mul_mat_id", of_steps, w, inputs, chosen) for w in (gate, up))
        between = _call("swiglu_split", of_steps, *halves)
        results = _call("mul_mat_id", of_steps, down, between, chosen)
        if not _call("backend_dev_supports_op", self._device, results, result=c_bool):
            return None
        self._allocate(of_steps, self._plain)
        for tensor, values in zip((gate, up, down, inputs), (*stacks, x), strict=True):
            _put(tensor, values)
        graph = _call("new_graph", of_steps)
        _call("build_forward_expand", graph, results)
        out = torch.empty(tokens, routes, hidden)

        def run(ids: torch.Tensor) -> torch.Tensor:
            _put(chosen, ids)
            if _call("backend_graph_compute", self._backend, graph, result=c_int):
                raise RuntimeError("llama.cpp's experts failed.")
            _call("backend_tensor_get", results, out.data_ptr(), 0, out.nbytes)
            return out

        return run
