# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The full tree, its export and the pin's rebase, on a project of two files."""

import dataclasses
import hashlib
import shutil

import pytest

from tools.build import patches, pin
from tools.build.git import commit, git
from tools.build.upstream import Archive, BuildError
from tools.submit import manifest, tree
from tools.submit.projects import PROJECTS, VLLM

LINES = "".join(f"line {number}\n" for number in range(20))
REQUEST = """
title = "[Bugfix] Hook"
purpose = ""
test_plan = ""
related = ""
tests = []
patches = { "hook-*" = ["vllm/hook*"] }
"""


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def snapshot(root):
    paths = (path for path in root.rglob("*") if ".git" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def full(tmp_path):
    return tmp_path / "tree"


@pytest.fixture
def project(tmp_path, full, monkeypatch):
    """Its series has two patches, which were made in its tree."""
    for name in ("a", "b"):
        put(tmp_path / f"release/vllm/{name}.py", LINES)
    archive = shutil.make_archive(tmp_path / "release", "gztar", tmp_path, "release")
    monkeypatch.setenv("TEST_SDIST", archive)
    with open(archive, "rb") as file:
        source = Archive("TEST_SDIST", "", hashlib.sha256(file.read()).hexdigest())
    root = tmp_path / "repository"
    put(root / "prs/01-hook.toml", REQUEST)
    put(root / "docs/page.md", "A page.\n")
    (root / "patches").mkdir()
    project = dataclasses.replace(VLLM, source=source, root=root)
    tree.write(project, full)
    put(full / "vllm/hook.py", "logic\n")
    for name in ("a", "b"):
        put(full / f"vllm/{name}.py", LINES.replace("line 5\n", "hook\n"))
        commit(full, f"Hook {name}\n\nA reason.")
    tree.export(project, full)
    tree.write(project, full)
    return project


def test_each_fix_is_a_commit_with_its_files(project, full):
    log = git(full, "log", "--format=%s", "--name-only", f"{patches.BASE}..")
    assert [line for line in log.splitlines() if line] == [
        "Add the fork's own tests, benchmarks and docs",
        "extensions/gguf/docs/page.md",
        "Hook b",
        "vllm/b.py",
        "Hook a",
        "vllm/a.py",
        "vllm/hook.py",
    ]
    first = project.series()[0]
    assert first.name == "0001-hook-a.patch"
    assert first.read_text().endswith("@@ -6 +6 @@\n-line 5\n+hook\n")


def test_an_unchanged_tree_changes_nothing_and_undoes_nothing(project, full):
    put(project.root / "vllm/hook.py", "newer logic\n")
    project.series()[1].unlink()
    before = snapshot(project.root)
    assert tree.export(project, full) == []
    assert snapshot(project.root) == before


def test_each_change_returns_to_its_place(project, full):
    (full / "vllm/hook.py").rename(full / "vllm/moved.py")
    put(full / "tests/test_hook.py", "a test\n")
    put(full / "extensions/gguf/docs/page.md", "A better page.\n")
    put(full / "vllm/a.py", "rewritten\n")
    commit(full, "Rewrite a")
    tree.export(project, full)
    assert not (project.root / "vllm/hook.py").exists()
    assert (project.root / "vllm/moved.py").read_text() == "logic\n"
    assert (project.root / "overlay/tests/test_hook.py").read_text() == "a test\n"
    assert project.series()[-1].name == "0003-rewrite-a.patch"
    content = git(full, "rev-parse", "HEAD^{tree}")
    tree.write(project, full)
    assert git(full, "rev-parse", "HEAD^{tree}") == content


@pytest.mark.parametrize(
    "here, there", [("vllm/hook.py",) * 2, ("patches", "vllm/a.py")]
)
def test_a_change_in_both_places_stops_the_export(project, full, here, there):
    put(project.series()[1] if here == "patches" else project.root / here, "ours\n")
    put(full / there, "theirs\n")
    put(full / "vllm/other.py", "harmless\n")
    commit(full, "Change")
    before = snapshot(project.root)
    with pytest.raises(BuildError, match=f"{here} changed both here and in"):
        tree.export(project, full)
    assert snapshot(project.root) == before


def test_work_in_the_tree_is_never_overwritten(project, full):
    put(full / "vllm/hook.py", "unfinished\n")
    for action in (tree.write, tree.export):
        with pytest.raises(BuildError, match="uncommitted changes"):
            action(project, full)
    commit(full, "Finish")
    with pytest.raises(BuildError, match="not exported"):
        tree.write(project, full)


@pytest.mark.parametrize(
    "name, text, failures",
    [
        ("a", "moved down\n" + LINES, {}),
        ("a", LINES.replace("line 5", "changed"), {"0001-hook-a.patch": ["vllm/a.py"]}),
        ("b", LINES.replace("line 5", "hook"), {"0002-hook-b.patch": []}),
    ],
)
def test_a_new_release_names_each_patch_that_fails(project, full, name, text, failures):
    git(full, "reset", "--hard", "HEAD^")
    git(full, "checkout", "--detach", patches.BASE)
    put(full / f"vllm/{name}.py", text)
    commit(full, "The next release")
    assert pin.rebase(full, git(full, "rev-parse", "HEAD").strip()) == failures
    if any(failures.values()):
        with pytest.raises(BuildError, match="in a rebase"):
            patches.export(full, project.root / "patches")
    elif not failures:
        assert "@@ -7 +7 @@" in patches.render(full)["0001-hook-a.patch"]


def test_a_stray_patch_or_module_is_named(project):
    manifest.require_complete(project)
    put(project.root / "vllm/stray.py", "")
    put(project.root / "patches/0003-stray.patch", "")
    with pytest.raises(BuildError, match="patches/0003-stray.patch, vllm/stray.py"):
        manifest.require_complete(project)


@pytest.mark.parametrize("name", PROJECTS)
def test_every_patch_and_module_belongs_to_a_pull_request(name):
    manifest.require_complete(PROJECTS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTS)
def test_the_real_tree_gives_the_same_series_and_files(name, full):
    project = PROJECTS[name]
    tree.write(project, full)
    assert patches.render(full) == {p.name: p.read_text() for p in project.series()}
    added = git(full, "diff", "--name-only", "--diff-filter=A", patches.BASE, "HEAD")
    returned = {path: project.in_repository(path) for path in added.splitlines()}
    assert returned == project.files()
    shutil.rmtree(full)
