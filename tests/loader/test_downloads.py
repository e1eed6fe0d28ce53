# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Downloads go through huggingface_hub, and leave its cache consistent."""

import contextlib
import hashlib
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants, file_download, utils

from tests.hub import REPOSITORY
from tests.loader.hub_files import FILES, SINGLE
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.sources.opening import open_model

CONTENT = FILES[SINGLE]
PREFIX = CONTENT[:1000]


def download_model():
    (path,) = open_model(f"{REPOSITORY}:Q8_0").paths
    return path


def list_partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def write_partial_file(content):
    name = f"{hashlib.sha256(CONTENT).hexdigest()}.incomplete"
    path = Path(constants.HF_HUB_CACHE, "models--org--Model-GGUF/blobs", name)
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def xet_get(hub, monkeypatch):
    """A stub for the library's transfer from Xet storage."""

    def write_content(incomplete_path, **_):
        incomplete_path.write_bytes(CONTENT)

    hub.has_xet = True
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with mock.patch.object(file_download, "xet_get", side_effect=write_content) as stub:
        yield stub


def test_download_of_xet_file_uses_xet(hub, xet_get):
    assert download_model().read_bytes() == CONTENT
    assert xet_get.call_count == 1 and hub.downloads == []


def test_download_with_xet_disabled_uses_http_and_checksum(hub, xet_get, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    hub.faults = ["corrupt"]
    with pytest.raises(GGUFError, match="does not match the hub's checksum"):
        download_model()
    xet_get.assert_not_called()


def test_download_with_xet_error_raises_gguf_error(xet_get):
    xet_get.side_effect = RuntimeError("CAS service error")
    with pytest.raises(GGUFError, match=r"download failed \(CAS service error\)"):
        download_model()


def test_download_with_full_disk_warns(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.warns(UserWarning, match="Not enough free disk space"):
        download_model()


def test_download_after_failure_leaves_no_partial_file(hub):
    hub.faults = ["drop", "refuse"]
    with pytest.raises(GGUFError, match="the download failed .* run this again"):
        download_model()
    assert list_partial_files() == []
    assert download_model().read_bytes() == CONTENT


@pytest.mark.parametrize("has_partial_file", [False, True])
def test_concurrent_downloads_with_ineffective_lock_use_separate_files(
    hub, monkeypatch, has_partial_file
):
    """On Lustre and some NFS mounts, flock(2) succeeds for every caller."""
    for module in (utils, file_download):
        monkeypatch.setattr(module, "WeakFileLock", contextlib.nullcontext)
    if has_partial_file:
        write_partial_file(PREFIX)
    barrier, file_names = threading.Barrier(2, timeout=60), set()
    http_get, has_one_finished = file_download.http_get, threading.Event()

    def get_concurrently(url, file, **options):
        file_names.add(file.name)
        is_last = barrier.wait()
        http_get(url, file, **options)
        if is_last:  # the library replaces a symlink in two steps, which could race
            assert has_one_finished.wait(60)

    monkeypatch.setattr(file_download, "http_get", get_concurrently)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(download_model) for _ in range(2)]
        for future in futures:
            future.add_done_callback(lambda _: has_one_finished.set())
    assert [future.result().read_bytes() for future in futures] == [CONTENT] * 2
    assert len(file_names) == 2 and list_partial_files() == []


def test_partial_file_after_failed_resume_is_kept(hub):
    partial = write_partial_file(PREFIX)
    hub.faults = ["drop", "refuse"]
    with pytest.raises(GGUFError, match="the download failed"):
        download_model()
    offset = partial.stat().st_size
    assert offset > len(PREFIX)
    assert download_model().read_bytes() == CONTENT
    assert hub.downloads[-1] == (SINGLE, offset) and list_partial_files() == []


@pytest.mark.parametrize("size", [len(PREFIX), len(CONTENT) + 1])
def test_partial_file_with_wrong_checksum_is_downloaded_again(hub, size):
    write_partial_file(bytes(size))
    assert download_model().read_bytes() == CONTENT
    assert hub.downloads[-1] == (SINGLE, 0) and list_partial_files() == []


@pytest.mark.parametrize("has_partial_file", [False, True])
def test_download_on_ctrl_c_cancels_and_cleans_up(
    hub, monkeypatch, request, has_partial_file
):
    # A shell's background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    expected_files = [write_partial_file(PREFIX)] if has_partial_file else []
    aborted, http_get = threading.Event(), file_download.http_get

    def interrupt_and_get(*arguments, **options):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        aborted.wait(timeout=60)
        http_get(*arguments, **options)

    monkeypatch.setattr(file_download, "http_get", interrupt_and_get)
    monkeypatch.setattr("huggingface_hub.utils._xet.abort_xet_session", aborted.set)
    with pytest.raises(KeyboardInterrupt):
        download_model()
    assert aborted.is_set()
    assert list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*")) == expected_files
