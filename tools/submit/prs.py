# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes each pull request to build/prs, after checking it on a clean copy.

The check applies the request's stated dependencies to its project's release, and runs
its tests before and after `git am`. They must fail, then pass, and so must the
project's pre-commit hooks.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from tools.build.compose import add_file, apply_patch
from tools.build.git import commits, git, run
from tools.build.patches import BASE
from tools.build.upstream import ROOT, BuildError
from tools.submit import description, manifest, pre_commit
from tools.submit.description import DISCLOSURE, TEMPLATE, describe
from tools.submit.manifest import PullRequest
from tools.submit.projects import PROJECTS, VLLM
from tools.submit.workbench import TestRun, Workbench

PATCH = "change.patch"
# Upstream wants an RFC before a change of more lines than this.
RFC_LINES = 500


def make_patch(request: PullRequest, bench: Workbench) -> str:
    """One commit, on top of the request's dependencies and nothing else."""
    root, (series, _) = bench.project.root, manifest.fixes(bench.project)
    history = list(zip(series, commits(bench.path, f"{BASE}..main"), strict=False))
    requests = {each.name: each for each in manifest.pull_requests(root)}

    def add(each: PullRequest) -> None:
        for name in each.replaces:
            git(bench.path, "rm", "--quiet", *requests[name].own_files(root))
            git(bench.path, "commit", "--quiet", "--message", f"Replace {name}")
        for fix, revision in history:
            if (
                fix.request == each
                and run(bench.path, "cherry-pick", revision).returncode
            ):
                raise BuildError(
                    f"{fix.patch.name} does not apply with only what "
                    f"prs/{request.name}.toml depends on. Add to its `depends`."
                )
        for name, path in each.own_files(root).items():
            if path.suffix == ".patch":
                apply_patch(path, bench.path)
                git(bench.path, "add", "--update")
            else:
                add_file(path, bench.path, name)
                git(bench.path, "add", name)
        git(bench.path, "commit", "--quiet", "--allow-empty", "--message", each.name)

    bench.reset(BASE)
    for name in sorted(request.depends):
        add(requests[name])
    start = git(bench.path, "rev-parse", "HEAD").strip()
    add(request)
    git(bench.path, "reset", "--soft", start)
    parts = request.title, request.purpose, request.changes, DISCLOSURE
    message = "\n\n".join(part.strip() for part in parts if part)
    git(bench.path, "commit", "--quiet", "--message", message)
    # With this, `git am --keep` gives the title back with its [Tag].
    options = ["--stdout", "--keep-subject", "--no-signature", "--no-signoff"]
    return git(bench.path, "format-patch", *options, "-1")


def _apply(patch: Path, bench: Workbench) -> None:
    git(bench.path, "am", "--keep", patch)


def check(
    request: PullRequest, folder: Path, bench: Workbench, beside: Workbench | None
) -> tuple[TestRun, TestRun]:
    """`folder` holds the request's patch, and its siblings those of the others."""
    bench.reset(BASE)
    for name in sorted(request.depends):
        _apply(folder.with_name(name) / PATCH, bench)
    start = git(bench.path, "rev-parse", "HEAD").strip()
    shutil.copytree(folder / "tests", bench.path / "tests", dirs_exist_ok=True)
    before = bench.test(request.tests, description.settings(request), beside)
    if before.status != 1 or "failed" not in before.outcomes.values():
        raise BuildError(
            f"{before.output[-4000:]}\n{request.name}: its tests must run and fail "
            f"without the change, but pytest says: {before.summary}."
        )
    bench.reset(start)
    _apply(folder / PATCH, bench)
    for command in request.build:
        bench.build(command)
    after = bench.test(request.tests, description.settings(request), beside)
    if after.status or set(after.outcomes.values()) != {"passed"}:
        raise BuildError(
            f"{after.output[-8000:]}\n{request.name}: its tests must all pass with "
            f"the change, but pytest says: {after.summary}."
        )
    return before, after


def write_change(request: PullRequest, bench: Workbench, folder: Path) -> int:
    """Writes the patch and its tests. Returns its size in lines, less the tests."""
    patch = make_patch(request, bench)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PATCH).write_text(patch, "utf-8")
    shutil.rmtree(folder / "tests", ignore_errors=True)
    lines = 0
    for row in git(bench.path, "diff", "--numstat", "HEAD^", "HEAD").splitlines():
        added, removed, name = row.split("\t")
        if name.startswith("tests/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(bench.path / name, folder / name)
        elif added != "-":
            lines += int(added) + int(removed)
    return lines


def _require_rfc(request: PullRequest, size: int) -> None:
    if size > RFC_LINES and not request.rfc:
        raise BuildError(
            f"{request.name} has {size} lines besides its tests, and upstream wants an "
            f"RFC above {RFC_LINES}. Split it, or add [rfc] to prs/{request.name}.toml."
        )


def _verdict(request: PullRequest) -> str:
    if request.overtaken:
        return "; overtaken, so do not send it"
    return "; file its rfc.md first" if request.rfc else ""


def _finish(
    request: PullRequest,
    titles: dict[str, str],
    folder: Path,
    bench: Workbench,
    stock: Workbench | None,
) -> None:
    """Checks a request, and writes its texts only if it holds."""
    for stale in folder.glob("*.md"):
        stale.unlink()
    if stock:
        stock.reset(BASE)
    before, after = check(request, folder, bench, stock)
    print(f"  before: {before.summary}\n  after:  {after.summary}", flush=True)
    hooks = pre_commit.check(request.name, bench)
    not_run = f"; not run: {', '.join(hooks.not_run)}" if hooks.not_run else ""
    print(f"  hooks:  {len(hooks.passed)} passed{not_run}", flush=True)
    path = bench.path / TEMPLATE
    template = path.read_text("utf-8") if path.exists() else None
    texts = {
        "before.log": before.output,
        "after.log": after.output,
        "description.md": describe(request, titles, before, after, hooks, template),
    }
    if request.rfc:
        texts["rfc.md"] = description.rfc(request)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")


def write(patterns: list[str], output: Path) -> None:
    requests = manifest.pull_requests()
    titles = {request.name: request.title for request in requests}
    chosen = [
        request
        for request in requests
        if request.name.startswith(tuple(patterns) or "")
    ]
    if not chosen:
        raise BuildError(f"No such pull request. Choose from {', '.join(titles)}.")
    for project in PROJECTS.values():
        manifest.require_complete(project)
    if not patterns:
        shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as work:
        benches = {name: Workbench(p, Path(work)) for name, p in PROJECTS.items()}
        needed = {name for r in chosen for name in (r.name, *r.depends)}
        sizes = {
            r.name: write_change(r, benches[r.project], output / r.name)
            for r in requests
            if r.name in needed
        }
        for request in chosen:
            _require_rfc(request, size := sizes[request.name])
            stock = benches[VLLM.name] if request.project != VLLM.name else None
            print(f"{request.name}: {size} lines{_verdict(request)}", flush=True)
            _finish(
                request, titles, output / request.name, benches[request.project], stock
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", help="the start of a name, such as 03")
    write(parser.parse_args().only, ROOT / "build/prs")


if __name__ == "__main__":
    main()
