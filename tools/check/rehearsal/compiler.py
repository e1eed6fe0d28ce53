# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Builds the rehearsal's own libraries, once for each source, in the user's cache."""

import hashlib
import subprocess

from filelock import FileLock

from tools.build import download


def shared_library(source: str, *flags: str) -> str:
    """A file that `source` includes must also show in it, at least as a hash."""
    folder = download.cache() / "rehearsal"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()}.so"
    with FileLock(path.with_suffix(".lock")):  # all ranks want it at the same moment
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = ["c++", "-std=c++17", "-shared", "-fPIC", *flags, f"-o{partial}"]
            subprocess.run([*command, "-xc++", "-"], input=source.encode(), check=True)
            partial.replace(path)
    return str(path)
