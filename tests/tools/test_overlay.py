# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the pull requests' own tests, as they are, on the installed fork.

`make prs` runs each on a tree of its own, before and after its change. Here, those with
the same environment share one process, which saves most of the time.
"""

import os
import shutil
import subprocess
import sys
from collections import defaultdict
from xml.etree import ElementTree

import pytest
import torch

from tools.build import compose, upstream
from tools.build.upstream import ROOT
from tools.check.server import LOOPBACK
from tools.submit import description, manifest
from tools.submit.projects import PLUGIN, PROJECTS, VLLM
from tools.submit.workbench import toolkit

pytestmark = pytest.mark.xdist_group("overlay")
OVERLAYS = {VLLM.name: ROOT / "overlay", PLUGIN.name: ROOT / "plugin/overlay"}
# All that our tests take from upstream's. Its conftest.py only cleans up a GPU.
UPSTREAMS_HELPERS = ("tests/models/registry.py", "csrc/")
SETTINGS = "[pytest]\nmarkers = skip_global_cleanup\n"


def files_by_run():
    """The test files of each project and environment."""
    runs = defaultdict(dict)
    for request in manifest.pull_requests():
        environment = tuple(sorted(description.settings(request).items()))
        runs[request.project, environment] |= dict.fromkeys(request.tests)
    return runs


RUNS = files_by_run()


def lay_out(project, tree):
    """Upstream's files that the tests need, with our overlay on top."""
    if project is VLLM:
        upstream.unpack_source(upstream.sdist(), tree, is_a_helper)
    else:
        upstream.unpack_source(project.source.fetch(), tree, is_in_the_plugin)
    for patch in project.series():
        for folder in ("tests/", "csrc/") if project is VLLM else ("",):
            compose.apply_patch(patch, tree, within=folder)
    shutil.copytree(OVERLAYS[project.name], tree, dirs_exist_ok=True)
    for path in (tree / "tests").glob("**/"):
        (path / "__init__.py").touch()
    (tree / "pytest.ini").write_text(SETTINGS)


def is_a_helper(name):
    return name.startswith(UPSTREAMS_HELPERS)


def is_in_the_plugin(name):
    return name.startswith("vllm_gguf_plugin/")


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlay")
    for name, project in PROJECTS.items():
        lay_out(project, folder / name)
    return folder


@pytest.mark.parametrize("project", PROJECTS)
def test_a_pull_request_names_each_test_file(project):
    overlay = OVERLAYS[project]
    present = {str(p.relative_to(overlay)) for p in overlay.rglob("test_*.py")}
    named = {n for (owner, _), names in RUNS.items() if owner == project for n in names}
    assert present == named


@pytest.mark.slow
@pytest.mark.parametrize(
    "project, environment",
    RUNS,
    ids=["-".join([project, *dict(settings)]) for project, settings in RUNS],
)
def test_they_pass(trees, tmp_path, project, environment):
    files, tree, report = RUNS[project, environment], trees / project, tmp_path / "xml"
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTEST_", "TRITON_INTERPRET"))
    }
    env |= toolkit()
    env |= LOOPBACK | dict(environment) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTHONPATH"] = str(tree)
    if "TRITON_INTERPRET" in env:  # its sitecustomize.py speeds up the interpreter
        env["VLLM_GGUF_KERNELS"] = "triton"  # where the fork would take its C++ ones
        env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests/interpreter'}"
    command = [sys.executable, "-m", "pytest", f"--junitxml={report}", *files]
    result = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    cases = list(ElementTree.parse(report).iter("testcase"))
    modules = {name.removesuffix(".py").replace("/", ".") for name in files}
    assert {case.get("classname") for case in cases} == modules
    assert torch.cuda.is_available() or all(c.find("skipped") is None for c in cases)
