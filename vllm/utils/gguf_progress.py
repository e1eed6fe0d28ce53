# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps the API servers waiting while a GGUF model's start makes progress.

With data parallelism they are processes of their own, which give up on the engines
after VLLM_ENGINE_READY_TIMEOUT_S. Workers touch a file for each piece that they load
and each line that they log, and the timeout counts from the last touch.
"""

import contextlib
import logging
import time

from zmq.sugar.socket import Socket

from vllm.utils.startup_folder import shared_folder

_FILE = "progress"
_POLL_MS = 1000


def note() -> None:
    if folder := shared_folder():
        with contextlib.suppress(FileNotFoundError):  # the start is over
            (folder / _FILE).touch()


class _NoteEachLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note()


_HANDLER = _NoteEachLine(logging.INFO)


def follow_the_log() -> None:
    """Compiling and capturing come after the load, and show only in the log."""
    logging.getLogger("vllm").addHandler(_HANDLER)


def _last_note() -> int | None:
    if folder := shared_folder():
        with contextlib.suppress(FileNotFoundError):
            return (folder / _FILE).stat().st_mtime_ns
    return None


class WhileLoading:
    """A socket whose timeout counts from a load's last progress."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket

    def poll(self, timeout: float) -> bool:
        """Waits for a message. False after `timeout` milliseconds without progress."""
        seen, since = _last_note(), time.monotonic()
        while not self.socket.poll(min(timeout, _POLL_MS)):
            if (latest := _last_note()) != seen:
                seen, since = latest, time.monotonic()
            elif 0 <= timeout <= 1000 * (time.monotonic() - since):
                return False
        return True
