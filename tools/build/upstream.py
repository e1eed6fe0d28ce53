# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The pinned release of vLLM: find its files, verify them, and read its metadata."""

import configparser
import email
import functools
import hashlib
import os
import re
import tarfile
import tomllib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tools.build.download import cache, download

ROOT = Path(__file__).resolve().parents[2]
PIN = tomllib.loads((ROOT / "upstream.toml").read_text())
LOCAL_COPY = "VLLM_UPSTREAM_WHEEL"


class BuildError(SystemExit):
    """Stops the build with its message, and no traceback."""


@dataclass(frozen=True)
class Metadata:
    requires_python: str
    requirements: list[str]
    extras: dict[str, list[str]]
    entry_points: dict[str, list[str]]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Archive:
    """A pinned file of a release: a wheel, or the source."""

    setting: str
    """The environment variable that names a local copy."""
    filename: str
    sha256: str
    pinned_in: str = "upstream.toml"

    def verify(self, path: Path) -> Path:
        if not path.is_file():
            raise BuildError(f"{path} does not exist. Correct or unset {self.setting}.")
        if (digest := sha256(path)) != self.sha256:
            raise BuildError(
                f"{path} has SHA-256 {digest}, but {self.pinned_in} pins "
                f"{self.sha256}. Delete it, or set {self.setting} to a good copy of "
                f"{self.filename}."
            )
        return path

    def fetch(self) -> Path:
        """The verified file, downloaded once into the user's cache."""
        if local := os.getenv(self.setting):
            return self.verify(Path(local))
        path = cache() / self.filename
        if path.exists():
            return self.verify(path)
        stem = self.filename.removesuffix(".whl").removesuffix(".tar.gz")
        name, version, *tags = stem.split("-")
        with download(name, version, tags[-1] if tags else None) as file:
            if file is None:
                raise BuildError(
                    f"Could not download {self.filename}. Check your package index, "
                    f"or set {self.setting} to a local copy."
                )
            return self.verify(file).replace(path)


WHEEL = Archive(LOCAL_COPY, **PIN["wheel"])
SDIST = Archive("VLLM_UPSTREAM_SDIST", **PIN["sdist"])


def verify(path: Path) -> Path:
    return WHEEL.verify(path)


@functools.cache
def wheel() -> Path:
    return WHEEL.fetch()


@functools.cache
def sdist() -> Path:
    return SDIST.fetch()


def unpack_source(
    archive: Path, tree: Path, wanted: Callable[[str], bool] = bool
) -> None:
    """Extracts a source archive, less the metadata that packing it added."""
    with tarfile.open(archive) as files:
        for member in files:
            name = member.name.partition("/")[2]
            top = name.partition("/")[0]
            packing = top in ("PKG-INFO", "setup.cfg") or top.endswith(".egg-info")
            if wanted(name) and not packing:
                files.extract(member.replace(name=name), tree, filter="data")


def metadata() -> Metadata:
    info = zipfile.Path(wheel(), f"vllm-{PIN['version']}.dist-info/")
    fields = email.message_from_string((info / "METADATA").read_text("utf-8"))
    requirements = []
    extras: dict[str, list[str]] = {e: [] for e in fields.get_all("Provides-Extra", [])}
    for line in fields.get_all("Requires-Dist", []):
        if match := re.fullmatch(r'(.*)(?:;| and) extra == "(.*)"', line):
            extras[match[2]].append(match[1])
        else:
            requirements.append(line)
    groups = configparser.ConfigParser()
    groups.read_string((info / "entry_points.txt").read_text("utf-8"))
    entry_points = {
        group: [f"{name} = {target}" for name, target in groups.items(group)]
        for group in groups.sections()
    }
    return Metadata(fields["Requires-Python"], requirements, extras, entry_points)
