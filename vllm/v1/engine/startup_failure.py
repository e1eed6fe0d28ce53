# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Carries the first error of a failed start from a child process to the front end.

Each process in between knows only that its child has exited. So the process that fails
first leaves its error in a file, and the front end raises that as its own last word.
"""

import contextlib
import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from vllm.utils.startup_folder import CAUSE_PATH_VARIABLE
from vllm.utils.system_utils import set_env_var

P = ParamSpec("P")
T = TypeVar("T")

# Python's resource tracker frees the shared memory of processes that were cut short.
# It outlives them all, so its warning about that would follow the cause.
_QUIET_TRACKER = "ignore:resource_tracker:UserWarning"


class StartupError(RuntimeError):
    """The engine did not start. The message ends with the first cause."""


def record(process: str) -> None:
    """Notes the exception being handled, unless another process has noted one."""
    if not (path := os.environ.get(CAUSE_PATH_VARIABLE)):
        return
    error = sys.exception()
    if isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause  # Ray wraps a worker's error
    text = "".join(traceback.format_exception_only(error)).strip()
    with contextlib.suppress(OSError), open(path, "x", encoding="utf-8") as file:
        file.write(f"{process} failed first, with {text}")


def reported_by(launch: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """Wraps the generator that launches the engine's processes and waits for them."""

    @functools.wraps(launch)
    def reporting(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        filters = filter(None, (os.environ.get("PYTHONWARNINGS"), _QUIET_TRACKER))
        # A started engine may still note progress there while the folder is removed.
        with (
            tempfile.TemporaryDirectory(
                prefix="vllm-start-", ignore_cleanup_errors=True
            ) as folder,
            set_env_var(CAUSE_PATH_VARIABLE, str(path := Path(folder, "cause"))),
            set_env_var("PYTHONWARNINGS", ",".join(filters)),
        ):
            try:
                yield from launch(*args, **kwargs)
            except RuntimeError as error:
                if not path.exists():
                    raise
                raise StartupError(f"{error}\n{path.read_text('utf-8')}") from None

    return reporting
