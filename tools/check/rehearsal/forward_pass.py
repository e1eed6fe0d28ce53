# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes vLLM's forward passes asynchronous, from the end of the worker's warm-up on.

Earlier passes compile the model, which Dynamo does not do under a dispatch mode.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from tools.check.rehearsal import deferred, recorder

_warmed_up = threading.Event()


def patch_worker(module: Any) -> None:
    warm_up = module.Worker.compile_or_warm_up_model

    @functools.wraps(warm_up)
    def warm_up_and_enable(*args: Any, **kwargs: Any) -> Any:
        _warmed_up.clear()
        result = warm_up(*args, **kwargs)
        _warmed_up.set()
        return result

    module.Worker.compile_or_warm_up_model = warm_up_and_enable


def patch_forward_context(module: Any) -> None:
    override = module.override_forward_context

    @contextlib.contextmanager
    def override_and_defer(forward_context: Any) -> Iterator[None]:
        with override(forward_context), contextlib.ExitStack() as stack:
            if _warmed_up.is_set():
                stack.enter_context(deferred.defer_launches())
            yield

    module.override_forward_context = override_and_defer


def patch_microbatch_context(module: Any) -> None:
    """DBO runs each microbatch on its own thread, and a dispatch mode is per thread."""
    context_class = module.UBatchContext
    enter, leave = context_class.__enter__, context_class.__exit__

    def enter_and_record(context: Any) -> Any:
        enter(context)  # returns once it is this thread's turn
        context.recording = recorder.join_recording()
        context.recording.__enter__()
        return context

    def stop_recording_and_leave(context: Any, *exception: Any) -> Any:
        context.recording.__exit__(None, None, None)
        return leave(context, *exception)

    context_class.__enter__ = enter_and_record
    context_class.__exit__ = stop_recording_and_leave
