# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Records kernel launches instead of running them."""

import ast
import contextlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from triton.runtime.jit import KernelInterface

from vllm.kernels.common import cuda_library


class Launch(NamedTuple):
    kernel: str
    grid: tuple = ()


@contextlib.contextmanager
def recorded(with_cuda=False):
    launches = []

    def triton_launcher(kernel, grid):
        return lambda *_, **__: launches.append(Launch(kernel.__name__, grid))

    def cuda_launcher(name, params, blocks, threads, device, shared_bytes=0):
        launches.append(Launch(name, (blocks,)))

    library = mock.Mock()
    with (
        mock.patch.object(KernelInterface, "__getitem__", triton_launcher),
        mock.patch.object(
            cuda_library, "library", lambda: library if with_cuda else None
        ),
        mock.patch.object(cuda_library, "launch", cuda_launcher),
        mock.patch.object(cuda_library, "stream_of", lambda device: 0),
    ):
        yield launches


def triton_kernels():
    """The Triton functions in the source that return nothing and that none calls."""
    functions = [
        node
        for path in Path(cuda_library.__file__).parents[1].glob("*/triton_*.py")
        if (path.parent / "operations").exists()
        for node in ast.parse(path.read_bytes()).body
        if any("jit" in ast.unparse(d) for d in getattr(node, "decorator_list", ()))
    ]
    called = {
        ast.unparse(node.func).rpartition(".")[2]
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
    }
    return {f.name for f in functions if ast.unparse(f.returns) == "None"} - called
