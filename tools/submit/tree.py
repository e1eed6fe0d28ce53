# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The full tree: upstream's source at the pin, and one commit per fix.

write   makes that git repository in build/.
export  brings the commits made there back into this repository.
"""

import argparse
import shutil
from pathlib import Path

from tools.build import patches
from tools.build.compose import add_file, apply_patch
from tools.build.git import commit, git, require_settled, run
from tools.build.patches import BASE
from tools.build.upstream import ROOT, BuildError, unpack_source
from tools.submit import manifest
from tools.submit.projects import PLUGIN, VLLM, Project

# A ref in the full tree: its last commit whose changes this repository already has.
EXPORTED = "refs/exported"
_LAST_COMMIT = """Add the fork's own tests, benchmarks and docs

They belong to no single fix, and go into no pull request."""


def _remove(tree: Path) -> None:
    """Deletes an earlier tree, unless that would lose work."""
    if run(tree, "rev-parse", "--verify", EXPORTED).returncode:
        raise BuildError(f"{tree} is not a finished tree of ours. Delete it.")
    require_settled(tree)
    if git(tree, "rev-list", "--all", "--not", EXPORTED, BASE):
        raise BuildError(
            f"{tree} has commits that were not exported. Export them, or delete it."
        )
    shutil.rmtree(tree)


def write(project: Project, tree: Path) -> None:
    series, unclaimed = manifest.fixes(project)
    files, source = project.files(), project.source.fetch()
    if tree.exists():
        _remove(tree)
    try:
        unpack_source(source, tree)
        patches.start_history(tree, f"{project.name} {project.version}")
        git(
            tree, "tag", f"v{project.version}"
        )  # upstream's build reads its version here
        for fix in series:
            apply_patch(fix.patch, tree)
            for name in fix.files:
                add_file(files[name], tree, name)
            commit(tree, patches.message_of(fix.patch))
        for name in unclaimed:
            add_file(files[name], tree, name)
        if unclaimed:
            commit(tree, _LAST_COMMIT)
        git(tree, "update-ref", EXPORTED, "HEAD")
    except BaseException:
        shutil.rmtree(tree, ignore_errors=True)
        raise


def _content(tree: Path, revision: str, name: str) -> bytes | None:
    result = run(tree, "cat-file", "blob", f"{revision}:{name}")
    return None if result.returncode else result.stdout


def _changed_in_both(path: Path, tree: Path) -> BuildError:
    return BuildError(
        f"{path} changed both here and in {tree}, so nothing was exported. Undo the "
        "change here, or merge the two and put the result in both places."
    )


def export(project: Project, tree: Path) -> list[Path]:
    """Copies the tree's changes into this repository, and returns the changed paths.

    A file that has changed only in this repository since `write` is left as it is.
    """
    require_settled(tree)
    stock = set(git(tree, "ls-tree", "-r", "--name-only", BASE).splitlines())
    changes = git(tree, "diff", "--name-only", "--no-renames", EXPORTED, "HEAD")
    # Each path's content before and after; None where there is no file.
    updates: dict[Path, tuple[bytes | None, bytes | None]] = {
        project.in_repository(name): (
            _content(tree, EXPORTED, name),
            _content(tree, "HEAD", name),
        )
        for name in changes.splitlines()
        if name not in stock
    }
    for path, versions in list(updates.items()):
        current = path.read_bytes() if path.exists() else None
        if current not in versions:
            raise _changed_in_both(path, tree)

    changed = sorted(updates)
    folder = project.root / project.patches
    before, after = patches.render(tree, EXPORTED), patches.render(tree)
    if before != after:
        here = {patch.name: patch.read_text("utf-8") for patch in project.series()}
        if here not in (before, after):
            raise _changed_in_both(folder, tree)
        patches.write(after, folder)
        changed += sorted({folder / name for name, _ in here.items() ^ after.items()})
    for path, (_, content) in updates.items():
        if content is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    git(tree, "update-ref", EXPORTED, "HEAD")
    return changed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["write", "export"])
    parser.add_argument(
        "--plugin", action="store_true", help="the same for vllm-gguf-plugin"
    )
    args = parser.parse_args()
    project = PLUGIN if args.plugin else VLLM
    tree = ROOT / "build" / ("plugin-tree" if args.plugin else "tree")
    if args.action == "write":
        write(project, tree)
        print(git(tree, "log", "--reverse", "--format=%h %s"), end="")
        print(f"Wrote {tree}.")
    else:
        changed = [str(path.relative_to(ROOT)) for path in export(project, tree)]
        print("\n".join(changed) or "Nothing has changed.")


if __name__ == "__main__":
    main()
