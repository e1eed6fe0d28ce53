# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lay this repository over the pinned release: unpack, patch, add our files."""

import hashlib
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from tools.build.upstream import ROOT, BuildError, wheel

PATCHES = ROOT / "patches"
# The Apache licence requires this in each changed file. It goes at the end, so that
# line numbers stay as they are.
CHANGE_NOTICE = "\n# This file was changed for the GGUF fork of vLLM. See its NOTICE.\n"
# The source build names a folder in this setting. It holds files to lay over the tree,
# and in LEFT_OUT the patterns of those to remove.
COMPILED, LEFT_OUT = "VLLM_GGUF_COMPILED", "left-out.txt"
_FILE_HEADER = re.compile(r"^diff --git a/(\S+) \S+\nindex (\w+)\.\.", re.MULTILINE)


def series() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


def our_files() -> list[Path]:
    """Our modules, relative to the repository and so to the composed tree."""
    return sorted(path.relative_to(ROOT) for path in (ROOT / "vllm").rglob("*.py"))


def patched_files(patch: Path) -> dict[str, str]:
    """Each file that a patch changes, with git's hash of it before the change."""
    return dict(_FILE_HEADER.findall(patch.read_text("utf-8")))


def unpack(tree: Path, suffix: str = "", release: Path | None = None) -> None:
    """Replace `tree/vllm` with upstream's files whose names end in `suffix`."""
    shutil.rmtree(tree / "vllm", ignore_errors=True)
    with zipfile.ZipFile(release or wheel()) as archive:
        for member in archive.infolist():
            if member.filename.startswith("vllm/") and member.filename.endswith(suffix):
                path = archive.extract(member, tree)
                if member.external_attr >> 16 & 0o111:
                    os.chmod(path, 0o755)


def _blob_id(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def apply_patch(patch: Path, tree: Path, within: str = "") -> None:
    """Applies the changes to the files whose paths start with `within`."""
    # Without context lines, an insertion would apply to any file that is long enough.
    for name, blob in patched_files(patch).items():
        if not name.startswith(within):
            continue
        if not (tree / name).is_file() or not _blob_id(tree / name).startswith(blob):
            raise BuildError(
                f"{patch.name} does not apply: {name} is not the file that it was "
                "made for. Export the series again; see docs/patches.md."
            )
    result = subprocess.run(
        ["git", "apply", "--unidiff-zero", f"--include={within}*", str(patch)],
        cwd=tree,
        # Inside another repository, git would skip these paths without a word.
        env=os.environ | {"GIT_CEILING_DIRECTORIES": str(tree.resolve().parent)},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise BuildError(f"{patch.name} does not apply: {result.stderr.strip()}")


def add_file(source: Path, tree: Path, name: str | Path) -> None:
    if (tree / name).exists():
        raise BuildError(
            f"{name} would overwrite a file of upstream's. Rename it, or make the "
            "change a patch."
        )
    (tree / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, tree / name)


def add_files(files: list[Path], tree: Path) -> None:
    for path in files:
        add_file(ROOT / path, tree, path)


def compose(tree: Path, version: str) -> None:
    unpack(tree)
    changed: set[str] = set()
    for patch in series():
        apply_patch(patch, tree, within="vllm/")  # the rest is for the full tree
        changed.update(patched_files(patch))
    for name in changed:
        if name.startswith("vllm/") and name.endswith(".py"):
            with (tree / name).open("a") as file:
                file.write(CHANGE_NOTICE)
    add_files(our_files(), tree)
    with (tree / "vllm/_version.py").open("a") as file:
        file.write(f"\n__version__ = version = {version!r}\n")


def take_compiled(folder: Path, tree: Path) -> None:
    """Puts the source build's libraries in place of the release's."""
    for pattern in (folder / LEFT_OUT).read_text().split():
        for path in list(tree.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    shutil.copytree(folder / "vllm", tree / "vllm", dirs_exist_ok=True)
