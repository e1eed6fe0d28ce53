# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Folders of generated files, named by their content. Any of them may be deleted."""

import atexit
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from vllm import envs
from vllm.logger import init_logger
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.version import __version__

logger = init_logger(__name__)


def _holds(folder: Path, files: dict[str, bytes]) -> bool:
    try:
        return all((folder / name).read_bytes() == data for name, data in files.items())
    except OSError:
        return False


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Each file appears whole. Two launches at once write the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as staging:
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            Path(staging, "file").write_bytes(data)
            Path(staging, "file").replace(folder / name)


def _write_elsewhere(folder: Path, files: dict[str, bytes], fault: OSError) -> Path:
    try:
        spare = Path(tempfile.mkdtemp(prefix="vllm-gguf-"))
        atexit.register(shutil.rmtree, spare, ignore_errors=True)
        _write(spare / folder.name, files)
    except OSError as error:
        cause = (
            f"the model's config cannot be written here ({fault.strerror}) or to a "
            f"temporary folder ({error.strerror})"
        )
        remedy = "Set VLLM_CACHE_ROOT to a writable folder with free space"
        raise GGUFError(folder, cause, remedy) from None
    logger.warning("Cannot write %s (%s). Using %s.", folder, fault.strerror, spare)
    return spare / folder.name


def store(texts: dict[str, str]) -> Path:
    key = hashlib.sha256(json.dumps([__version__, texts]).encode()).hexdigest()[:24]
    files = {name: text.encode() for name, text in texts.items()}
    folder = Path(envs.VLLM_CACHE_ROOT, "gguf", key).absolute()
    if _holds(folder, files):
        return folder
    try:
        _write(folder, files)
    except OSError as error:
        return _write_elsewhere(folder, files, error)
    return folder
