# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Moves the pin to another release, and names each patch that no longer applies."""

import argparse
import shutil
import zipfile
from pathlib import Path

from tools.build import compose, patches, upstream
from tools.build.download import cache, download
from tools.build.git import commits, git, run
from tools.build.patches import BASE, PATCHED
from tools.build.upstream import ROOT, BuildError

_PIN = """\
# The release of vLLM that this fork is laid over. `make pin` moves it.
version = "{version}"
"""
_FILE = """
[{kind}]
filename = "{path.name}"
sha256 = "{digest}"
"""


def _fetch(version: str, platform: str | None) -> Path:
    with download("vllm", version, platform) as file:
        if file is None:
            kind = f"wheel for {platform}" if platform else "source archive"
            raise BuildError(
                f"Could not download vLLM {version}'s {kind}, so the pin has not "
                "moved. Check the version and your package index."
            )
        return file.replace(cache() / file.name)


def rebase(tree: Path, base: str) -> dict[str, list[str]]:
    """Moves the series onto `base`, and returns each patch that fails, with its files.

    If one fails, `tree` is left in a rebase that has stopped there.
    """
    old_base = git(tree, "rev-parse", BASE).strip()
    git(tree, "checkout", "--quiet", "--detach", base)
    failures = {}
    series = zip(
        patches.render(tree, "main"), commits(tree, f"{BASE}..main"), strict=True
    )
    for name, revision in series:
        if run(tree, "cherry-pick", revision).returncode:
            conflicts = git(tree, "diff", "--name-only", "--diff-filter=U")
            failures[name] = conflicts.splitlines()
            git(tree, "cherry-pick", "--skip")
    git(tree, "tag", "--force", BASE, base)
    run(tree, "rebase", "--onto", BASE, old_base, "main")
    return failures


def _commit_release(tree: Path, version: str, binary: Path, source: Path) -> str:
    git(tree, "checkout", "--quiet", "--detach", BASE)
    git(tree, "rm", "-r", "--quiet", ".")
    patches.unpack_patchable(tree, binary, source)
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--allow-empty", "--message", f"vllm {version}")
    return git(tree, "rev-parse", "HEAD").strip()


def move(version: str) -> None:
    if PATCHED.exists():
        raise BuildError(f"{PATCHED} exists. Export its commits, then delete it.")
    platform = Path(upstream.WHEEL.filename).stem.rpartition("-")[2]
    binary, source = _fetch(version, platform), _fetch(version, platform=None)
    patches.checkout(PATCHED)
    failures = rebase(PATCHED, _commit_release(PATCHED, version, binary, source))

    pin = _PIN.format(version=version)
    for kind, path in (("wheel", binary), ("sdist", source)):
        pin += _FILE.format(kind=kind, path=path, digest=upstream.sha256(path))
    (ROOT / "upstream.toml").write_text(pin)
    print(f"The pin is now {version}.")

    with zipfile.ZipFile(binary) as archive:
        taken = set(archive.namelist()) & set(map(str, compose.our_files()))
    for name in sorted(taken):
        print(f"{name} is now a file of upstream's too. Rename ours, or drop it.")
    for name, files in failures.items():
        cause = f"conflicts in {', '.join(files)}" if files else "upstream has it"
        print(f"{name} no longer applies: {cause}.")
    if any(failures.values()):
        raise BuildError(
            f"Finish the rebase in {PATCHED.relative_to(ROOT)}, then run "
            "`.venv/bin/python -m tools.build.patches export`. See "
            "docs/moving-the-pin.md."
        )
    patches.export(PATCHED, compose.PATCHES)
    shutil.rmtree(PATCHED)
    print(f"{len(compose.series())} patches apply, and have been rewritten for it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="a release of vLLM, such as 0.37.0")
    move(parser.parse_args().version.removeprefix("v"))


if __name__ == "__main__":
    main()
