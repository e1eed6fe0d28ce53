# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs huggingface_hub's downloads in parallel, with progress bars and Ctrl-C."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from multiprocessing.pool import ThreadPool
from typing import Any

from tqdm import tqdm

_MAX_PARALLEL_DOWNLOADS = 4


def download_in_parallel(
    download: Callable[[str, type[tqdm]], None], names: Sequence[str]
) -> None:
    """Calls `download(name, tqdm_class)` for each name, and raises the first error.

    huggingface_hub deletes a temporary file only if its thread unwinds. So Ctrl-C
    cancels each transfer and joins the threads. They are daemon threads, so a second
    Ctrl-C exits without waiting for a stalled connection.
    """
    from huggingface_hub.utils import are_progress_bars_disabled
    from huggingface_hub.utils._xet import abort_xet_session

    cancelled = threading.Event()

    def raise_if_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    class ProgressBar(tqdm):
        """Also prints without a terminal, for a service's log."""

        def __init__(self, **options: Any) -> None:
            super().__init__(
                **options, disable=are_progress_bars_disabled(), mininterval=1
            )

        def update(self, n: float | None = 1) -> bool | None:
            raise_if_cancelled()
            return super().update(n)

    def download_unless_cancelled(name: str) -> None:
        raise_if_cancelled()
        download(name, ProgressBar)

    with ThreadPool(_MAX_PARALLEL_DOWNLOADS) as pool:
        try:
            pool.map(download_unless_cancelled, names, chunksize=1)
        except KeyboardInterrupt:
            cancelled.set()
            abort_xet_session()
            pool.close()
            pool.join()
            raise
