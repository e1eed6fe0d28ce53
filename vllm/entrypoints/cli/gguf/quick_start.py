# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Shortens the start of a server without a GPU, which is mostly imports."""

import gc
import importlib
import os

_SERVER = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.preload",
    "vllm.model_executor.kernels.linear",
)


def allow_forks() -> None:
    """Lets workers inherit this process's imports. Only CUDA needs them spawned."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")


def import_server() -> None:
    """Imports with the garbage collector off, and then freezes what was imported.

    Otherwise each collection would visit all of the modules' objects. vLLM calls
    `gc.freeze` too, but only once it has started.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for name in _SERVER:
            importlib.import_module(name)
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()
