# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Edit the patch series as commits.

checkout  writes build/patched: upstream's Python files, then one commit per patch.
export    rewrites patches/ from the commits there.
"""

import argparse
import email
import email.policy
import re
from pathlib import Path

from tools.build.compose import PATCHES, apply_patch, patched_files, series, unpack
from tools.build.git import commit, commits, git, require_settled
from tools.build.upstream import ROOT, BuildError, sdist, unpack_source, wheel

BASE = "upstream"
PATCHED = ROOT / "build/patched"


def message_of(patch: Path) -> str:
    head = patch.read_text("utf-8").partition("\n---\n")[0]
    message = email.message_from_string(head, policy=email.policy.default)
    return f"{message['Subject']}\n\n{message.get_payload()}"


def unpack_patchable(tree: Path, binary: Path, source: Path) -> None:
    """A release's Python modules, and the other files that the series changes."""
    unpack(tree, ".py", binary)
    names = {name for patch in series() for name in patched_files(patch)}
    others = {name for name in names if not (tree / name).exists()}
    unpack_source(source, tree, others.__contains__)


def start_history(tree: Path, message: str) -> None:
    git(tree, "init", "--quiet", "--initial-branch=main")
    commit(tree, message)
    git(tree, "tag", BASE)


def checkout(tree: Path) -> None:
    if tree.exists():
        raise BuildError(f"{tree} exists. Export its commits, then delete it.")
    unpack_patchable(tree, wheel(), sdist())
    start_history(tree, "The pinned release")
    for patch in series():
        apply_patch(patch, tree)
        commit(tree, message_of(patch))


def render(tree: Path, tip: str = "HEAD") -> dict[str, str]:
    """The series by file name: what each commit changes in upstream's files."""
    stock = set(git(tree, "ls-tree", "-r", "--name-only", BASE).splitlines())
    patches: dict[str, str] = {}
    for revision in commits(tree, f"{BASE}..{tip}"):
        compare = ("diff-tree", "-r", "--no-commit-id", revision)
        touched = git(tree, *compare, "--name-only").splitlines()
        if not (names := [name for name in touched if name in stock]):
            continue
        diff = git(tree, *compare, "--unified=0", "--full-index", "--", *names)
        # git quotes the enclosing function after each range. That text is upstream's.
        diff = re.sub(r"^(@@ .*? @@).*", r"\1", diff, flags=re.MULTILINE)
        name = git(tree, "log", "-1", "--format=%f", revision).strip().lower()
        head = git(tree, "log", "-1", "--format=Subject: %s%n%n%b", revision).strip()
        patches[f"{len(patches) + 1:04}-{name}.patch"] = f"{head}\n---\n{diff}"
    return patches


def write(patches: dict[str, str], folder: Path) -> None:
    for stale in folder.glob("*.patch"):
        if stale.name not in patches:
            stale.unlink()
    for name, text in patches.items():
        path = folder / name
        # Rewriting an unchanged patch would cause `make` to reinstall.
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")


def export(tree: Path, folder: Path) -> None:
    require_settled(tree)
    if added := git(tree, "diff", "--name-only", "--diff-filter=A", BASE).split():
        raise BuildError(
            f"{tree / added[0]} is not upstream's, so no patch can hold it. Move it "
            "to this repository, or make the change in the tree of `make tree`."
        )
    write(render(tree), folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["checkout", "export"])
    if parser.parse_args().action == "checkout":
        checkout(PATCHED)
    else:
        export(PATCHED, PATCHES)


if __name__ == "__main__":
    main()
