# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""JSON files that cache measurements, and that several processes may write at once."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)


def get_cache_root() -> Path:
    """`envs.VLLM_CACHE_ROOT`, which a bare checkout cannot import."""
    cache_home = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.getenv("VLLM_CACHE_ROOT") or f"{cache_home}/vllm").expanduser()


def compute_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Process IDs are not unique among containers or nodes that share the directory.
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        temporary.write_text(text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_measurements(path: Path, parse: Callable[[Any], T]) -> T | None:
    """Returns None if `path` is missing, and with a warning if it is unusable."""
    try:
        saved = json.loads(path.read_text())
        if saved["digest"] != compute_digest(saved["measurements"]):
            raise ValueError("its content has changed")
        return parse(saved["measurements"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning("Cannot use %s (%s), so measuring again.", path, error)
        return None


def write_measurements(path: Path, content: object) -> None:
    """Logs a warning if `path` cannot be written."""
    saved = {"measurements": content, "digest": compute_digest(content)}
    try:
        write_atomically(path, json.dumps(saved))
    except OSError as error:
        line = "Cannot write %s (%s), so the next start measures again."
        logger.warning(line, path, error.strerror)
