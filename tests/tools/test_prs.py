# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the check of a pull request refuses. `make prs` runs it on the real ones."""

import ast
import dataclasses
import re
import tarfile

import pytest

from tools.build.git import commit, git
from tools.build.patches import BASE
from tools.build.upstream import ROOT, BuildError
from tools.submit import description, manifest, pre_commit, prs, tree
from tools.submit.projects import PLUGIN, VLLM
from tools.submit.workbench import TestRun as Run
from tools.submit.workbench import Workbench

REQUEST = """
project = "vllm-gguf-plugin"
title = "[Bugfix] Say more"
purpose = "A reason."
test_plan = "A plan."
related = "None."
tests = ["tests/test_more.py"]
environment = { PYTEST_DISABLE_PLUGIN_AUTOLOAD = "1" }
patches = { "say-*" = ["tests/*"] }
"""


def check(tmp_path, condition):
    """Checks a pull request that adds a line to the plugin's README."""
    root, full = tmp_path / "repository", tmp_path / "tree"
    for folder in ("prs", PLUGIN.patches):
        (root / folder).mkdir(parents=True)
    (root / "prs/01-more.toml").write_text(REQUEST)
    project = dataclasses.replace(PLUGIN, root=root)
    tree.write(project, full)
    with (full / "README.md").open("a") as file:
        file.write("One more line.\n")
    (full / "tests/test_more.py").write_text(
        f"def test_it():\n    text = open('README.md').read()\n    assert {condition}\n"
    )
    commit(full, "Say more")
    tree.export(project, full)
    (request,) = manifest.pull_requests(root)
    bench, folder = Workbench(project, tmp_path), tmp_path / "01-more"
    prs.write_change(request, bench, folder)
    return request, bench, prs.check(request, folder, bench, None)


def test_the_description_quotes_the_run(tmp_path):
    request, bench, (before, after) = check(tmp_path, "'One more line' in text")
    text = prs.describe(request, {}, before, after)
    assert "| Before the change | 1 failed in" in text
    assert "| After it | 1 passed in" in text
    message = git(bench.path, "log", "--format=%B", f"{BASE}..")
    assert message.startswith("[Bugfix] Say more\n") and "Signed-off-by" not in message
    assert prs.DISCLOSURE in message and prs.DISCLOSURE in text


@pytest.mark.parametrize(
    "condition, complaint",
    [("text", "must run and fail without"), ("not text", "must all pass with")],
)
def test_a_test_that_ignores_the_change_is_refused(tmp_path, condition, complaint):
    with pytest.raises(BuildError, match=complaint):
        check(tmp_path, condition)


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_module_imports_only_what_its_pull_request_depends_on():
    series, _ = manifest.fixes(VLLM)
    owners = {name: fix.request for fix in series if fix.request for name in fix.files}
    files, strays = VLLM.files(), []
    # Until a later request replaces it, a request's own file stands for the fork's.
    stand_ins = {
        request.name: {
            n: p for n, p in request.own_files(ROOT).items() if n.endswith(".py")
        }
        for request in manifest.pull_requests()
    }
    modules = [(name, files[name], request) for name, request in owners.items()]
    for request in manifest.pull_requests():
        modules += [(*each, request) for each in stand_ins[request.name].items()]
    unsent = {name for fix in series if fix.is_unsent for name in fix.files}
    for name, path, request in modules:
        own = {n for r in (request.name, *request.depends) for n in stand_ins[r]}
        for module in imported_modules(path) if name.endswith(".py") else ():
            stem = module.replace(".", "/")
            if f"{stem}.py" in own:
                continue
            owner = owners.get(f"{stem}.py") or owners.get(f"{stem}/__init__.py")
            assert unsent.isdisjoint((f"{stem}.py", f"{stem}/__init__.py")), name
            if owner and owner.name not in (request.name, *request.depends):
                strays.append(
                    f"{name} of {request.name} needs {module} of {owner.name}"
                )
    assert not strays, "Move these modules between prs/*.toml, or state the dependency"


REQUESTS = {request.name: request for request in manifest.pull_requests()}


@pytest.fixture(scope="module")
def upstreams():
    """The template and the hooks of the pinned release."""
    wanted = {description.TEMPLATE, pre_commit.CONFIG}
    found = {}
    with tarfile.open(VLLM.source.fetch()) as archive:
        for member in archive:
            if (name := member.name.partition("/")[2]) in wanted:
                found[name] = archive.extractfile(member).read().decode()
            if found.keys() == wanted:
                return found


def size(request):
    project = VLLM if request.project == VLLM.name else PLUGIN
    series, files = manifest.fixes(project)[0], project.files()
    own = [fix for fix in series if fix.request == request]
    paths = [files[n] for fix in own for n in fix.files if not n.startswith("tests/")]
    lines = sum(
        p.read_text().count("\n") for p in (*paths, *request.own_files(ROOT).values())
    )
    patches = "".join(fix.patch.read_text() for fix in own)
    return lines + len(re.findall(r"^[-+](?![-+]{2})", patches, re.M))


def test_only_a_request_with_an_rfc_is_large_or_has_a_tall_stack():
    small = {name: r for name, r in REQUESTS.items() if not r.rfc}
    assert max(map(size, small.values())) <= prs.RFC_LINES
    stacks = {name: r.depends for name, r in small.items() if r.depends}
    assert stacks == {"02-generic-indexer": ["01-triton-mla-sparse"]}
    with pytest.raises(BuildError, match="wants an RFC"):
        prs._require_rfc(small["03-startup-failure"], prs.RFC_LINES + 1)


@pytest.mark.parametrize("name", REQUESTS)
def test_upstreams_template_is_filled_in(upstreams, name):
    request, run = REQUESTS[name], Run(0, "= 1 passed =", {})
    titles = {name: each.title for name, each in REQUESTS.items()}
    template = upstreams[description.TEMPLATE]
    text = prs.describe(request, titles, run, run, None, template)
    assert text.count("<!--") == 1  # its setting for markdownlint
    assert f"### Motivation\n\n{request.purpose.strip()}" in text
    assert request.changes and f"### Modifications\n\n{request.changes.strip()}" in text
    assert text.count("- [x]") == (3 if request.rfc else 5)
    assert "- [ ] I used" in text  # which only the submitter can say
    assert ("do not send" in text) == (name == "06-plugin-weight-rename")
    assert not request.rfc or "### Proposed Change." in description.rfc(request)
    with pytest.raises(BuildError, match="no section Result"):
        prs.describe(request, titles, run, run, None, template.replace("Result", "X"))


def test_upstreams_hooks_keep_their_versions_and_need_no_clone(upstreams):
    text = upstreams[pre_commit.CONFIG]
    (repository,) = pre_commit.localized(text)["repos"]
    hooks = {hook["name"]: hook for hook in repository["hooks"]}
    version = re.search(r"ruff-pre-commit\n.*frozen: v(\S+)", text)[1]
    assert f"ruff=={version}" in hooks["ruff-check"]["additional_dependencies"]
    assert repository["repo"] == "local" and "not run: pip-compile" in hooks
    assert "not run: ty" in hooks
    assert hooks["check-forbidden-strings"]["entry"].endswith("forbidden_strings.py")


@pytest.mark.slow
def test_a_request_that_fails_a_hook_is_refused(tmp_path):
    bench = Workbench(PLUGIN, tmp_path)
    assert pre_commit.check("last", bench).passed == [
        "ruff-check",
        "ruff-format",
        "typos",
    ]
    (bench.path / "tests/test_new.py").write_text("import os\n")
    commit(bench.path, "Add an unused import")
    with pytest.raises(BuildError, match="F401"):
        pre_commit.check("new", bench)
