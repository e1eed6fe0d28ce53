# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What huggingface_hub does not do for a blob in its cache: verify it, and resume it.

A blob's name is the SHA-256 of its content.
"""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO


def has_sha256(path: Path, expected: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == expected


def resume_blob(blob: Path, append_remainder: Callable[[BinaryIO], None]) -> None:
    """Completes `<blob>.incomplete` into `blob`, if that partial download exists.

    A partial download with a wrong checksum is deleted, and `blob` stays absent.
    """
    from huggingface_hub.utils import WeakFileLock

    repository = blob.parents[1]
    lock = repository.parent / ".locks" / repository.name / f"{blob.name}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    partial = blob.with_suffix(".incomplete")
    # On Lustre and some NFS mounts, flock(2) succeeds for every caller. The rename is
    # atomic there too, so at most one process appends to the file.
    claimed = blob.with_suffix(f".{uuid.uuid4().hex[:8]}.incomplete")
    with WeakFileLock(lock):
        try:
            partial.rename(claimed)
        except FileNotFoundError:
            return
        try:
            with claimed.open("ab") as file:
                append_remainder(file)
            is_valid = has_sha256(claimed, blob.name)
        except BaseException:
            claimed.rename(partial)
            raise
        if is_valid:
            claimed.replace(blob)
        else:
            claimed.unlink()
