# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The wait for the engines counts from a load's last progress."""

import logging
import os

import pytest

from vllm.utils import gguf_progress, startup_folder

TIMEOUT_MS = 600_000


class Socket:
    """The engines' socket, and the clock. Each poll takes a minute."""

    def __init__(self, ready_at, each_minute):
        self.minutes, self.ready_at, self.each_minute = 0, ready_at, each_minute

    def monotonic(self):
        return 60 * self.minutes

    def poll(self, timeout):
        self.minutes += 1
        self.each_minute(self.minutes)
        return self.minutes >= self.ready_at


@pytest.fixture
def progress(tmp_path, monkeypatch):
    monkeypatch.setenv(startup_folder.CAUSE_PATH_VARIABLE, str(tmp_path / "failure"))
    return tmp_path / "progress"


@pytest.mark.parametrize(
    "stalls_at, is_ready, waited", [(99, True, 60), (25, False, 35), (0, False, 10)]
)
def test_only_a_stalled_load_times_out(
    progress, monkeypatch, stalls_at, is_ready, waited
):
    def load(minute):
        if minute <= stalls_at:
            gguf_progress.note()
            os.utime(progress, (minute, minute))

    monkeypatch.setattr(gguf_progress, "time", socket := Socket(60, load))
    assert gguf_progress.WhileLoading(socket).poll(TIMEOUT_MS) == is_ready
    assert socket.minutes == waited


def test_a_line_of_the_log_is_progress(progress, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])
    gguf_progress.follow_the_log()
    logging.getLogger("vllm.compilation").warning("Compiling a graph.")
    assert progress.exists()


def test_a_note_during_the_folders_removal_does_not_fail_the_start(
    monkeypatch, tmp_path
):
    import os
    import tempfile

    from vllm.v1.engine.startup_failure import reported_by

    remove = os.rmdir

    def note_and_remove(path, **options):
        (tmp_path / path / "progress").touch()
        remove(path, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", note_and_remove)
        assert list(reported_by(lambda: iter(["started"]))()) == ["started"]
    assert list(tmp_path.glob("*/progress"))
