# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Downloads one file of a release with pip, through the user's package index."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# `pip download` runs a source archive's build backend to get its metadata, and vLLM's
# needs torch. This backend takes its place and answers from the archive's PKG-INFO, so
# nothing in a download runs before its hash has been checked.
_METADATA_BACKEND = """
import email, pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    text = pathlib.Path("PKG-INFO").read_bytes()
    name = email.message_from_bytes(text)["Name"].replace("-", "_")
    info = pathlib.Path(folder, f"{name}.dist-info")
    info.mkdir()
    (info / "METADATA").write_bytes(text)
    return info.name
"""


def cache() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-upstream")


@contextlib.contextmanager
def download(name: str, version: str, platform: str | None) -> Iterator[Path | None]:
    """A temporary file in the cache, or None if pip failed.

    It is the wheel for `platform`, or without one the source archive.
    """
    cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache()) as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--dest", f"{folder}/files", f"{name}==={version}"]
        # The file is not for this interpreter to run. An installer checks its version.
        command.append("--ignore-requires-python")
        environment = dict(os.environ)
        # pip finds its own configuration, but not uv's.
        if index := os.getenv("UV_DEFAULT_INDEX") or os.getenv("UV_INDEX_URL"):
            command += ["--index-url", index]
        if platform:
            command += ["--only-binary=:all:", "--platform", platform]
        else:
            command += ["--no-binary=:all:", "--no-build-isolation"]
            package = Path(folder, "setuptools")
            package.mkdir()
            (package / "__init__.py").touch()
            (package / "build_meta.py").write_text(_METADATA_BACKEND)
            search = filter(None, [folder, os.getenv("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(search)
            environment["SETUPTOOLS_USE_DISTUTILS"] = "stdlib"
        failed = subprocess.run(command, env=environment).returncode
        yield None if failed else next(Path(folder, "files").iterdir())
