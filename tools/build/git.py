# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs git in the repositories that the tools make."""

import functools
import os
import subprocess
from pathlib import Path

from tools.build.upstream import ROOT, BuildError

# The user's signing, hooks and line endings must not change what is written.
_SETTINGS = (
    "commit.gpgSign=false",
    "tag.gpgSign=false",
    "core.hooksPath=/dev/null",
    "core.autocrlf=false",
    "core.quotePath=false",
    "gc.auto=0",
)


@functools.cache
def _options() -> list[str]:
    """git's settings. Commits get the user's name if git has one, or else a default."""
    settings = list(_SETTINGS)
    for key, fallback in (("user.name", "build"), ("user.email", "build@localhost")):
        known = subprocess.run(["git", "config", key], cwd=ROOT, capture_output=True)
        settings.append(f"{key}={known.stdout.decode().strip() or fallback}")
    return [word for setting in settings for word in ("-c", setting)]


def run(tree: Path, *args: str | Path) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(
        ["git", *_options(), *args],
        cwd=tree,
        # If `tree` were no repository, git would work on the one around it.
        env=os.environ | {"GIT_CEILING_DIRECTORIES": str(tree.resolve().parent)},
        capture_output=True,
    )


def git(tree: Path, *args: str | Path) -> str:
    result = run(tree, *args)
    if result.returncode:
        cause = (result.stderr or result.stdout).decode(errors="replace").strip()
        raise BuildError(f"git failed in {tree}: {cause}")
    return result.stdout.decode()


def commit(tree: Path, message: str) -> None:
    # Upstream tracks some files that its .gitignore matches.
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--message", message)


def commits(tree: Path, span: str) -> list[str]:
    return git(tree, "rev-list", "--reverse", span).split()


def require_settled(tree: Path) -> None:
    """Stops unless all the work in `tree` is in its commits."""
    if not (tree / ".git").is_dir():
        raise BuildError(f"{tree} has not been written; see docs/patches.md.")
    if any((tree / ".git").glob("rebase-*")):
        raise BuildError(f"{tree} is in a rebase. Finish or abort it first.")
    if git(tree, "status", "--porcelain"):
        raise BuildError(f"{tree} has uncommitted changes. Commit or discard them.")
