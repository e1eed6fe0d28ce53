# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs a project's own pre-commit hooks on a commit, with no need of GitHub.

pre-commit clones most hooks from there. Each of those only wraps a package, so it
becomes a local hook over that package, at the version that the project names.
"""

import re
import sys
from dataclasses import dataclass
from typing import Any

import yaml

from tools.build.download import cache
from tools.build.upstream import BuildError
from tools.submit.workbench import Workbench

CONFIG = ".pre-commit-config.yaml"
_PYTHON = {"types_or": ["python", "pyi"], "require_serial": True}
# A hook's package, and what its repository would have said of it.
_PACKAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "ruff-check": ("ruff", _PYTHON | {"entry": "ruff check --force-exclude"}),
    "ruff-format": ("ruff", _PYTHON | {"entry": "ruff format --force-exclude"}),
    "typos": ("typos", {"entry": "typos", "types": ["text"]}),
    "clang-format": ("clang-format", {"entry": "clang-format -i"}),
}
# The files of the hooks that are not run, where the project's config leaves that open.
_FILES: dict[str, dict[str, Any]] = {
    "markdownlint-cli2": {"types": ["markdown"]},
    "actionlint": {"files": r"^\.github/workflows/"},
    "shellcheck": {"types": ["shell"]},
    "ty": {"types": ["python"]},
}
# These draw or print something, and cannot fail.
_NO_CHECKS = ("update-dockerfile-graph", "suggestion")
# It reads links that the source archive lacks, and so fails without any change.
_NEEDS_A_CLONE = "check-label-rules"
_NOT_RUN = "not run: "


@dataclass(frozen=True)
class Hooks:
    """The hooks that have files in a commit."""

    passed: list[str]
    not_run: list[str]


def _local(hook: dict[str, Any], version: str | None) -> dict[str, Any]:
    """`version` is that of the hook's repository, unless the hook is the project's."""
    name = hook.get("alias", hook["id"])
    if version is None and hook["language"] != "node" and name != _NEEDS_A_CLONE:
        return hook | {"name": name}
    if hook["id"] in _PACKAGES:
        package, defaults = _PACKAGES[hook["id"]]
        needs = [f"{package}=={version}", *hook.get("additional_dependencies", ())]
        own = {"name": name, "language": "python", "additional_dependencies": needs}
        return defaults | hook | own
    files = {key: hook[key] for key in ("files", "exclude", "types") if key in hook}
    marker = {
        "id": name,
        "name": _NOT_RUN + name,
        "language": "system",
        "entry": "true",
    }
    return _FILES.get(name, {}) | files | marker


def localized(text: str) -> dict[str, Any]:
    """The config in `text`, with local hooks alone."""
    config = yaml.safe_load(text)
    frozen = dict(re.findall(r"rev: (\w+) +# frozen: (\S+)", text))
    hooks = []
    for repository in config["repos"]:
        revision = repository.get("rev")
        version = revision and frozen.get(revision, revision).removeprefix("v")
        wanted = (hook for hook in repository["hooks"] if hook["id"] not in _NO_CHECKS)
        hooks += [_local(hook, version) for hook in wanted]
    return config | {"repos": [{"repo": "local", "hooks": hooks}]}


def check(name: str, bench: Workbench) -> Hooks:
    """Checks the files of the last commit, which is the request `name`."""
    project = bench.project
    source = project.root / project.hooks if project.hooks else bench.path / CONFIG
    config = bench.path.with_name(f"{project.name}{CONFIG}")
    config.write_text(yaml.safe_dump(localized(source.read_text("utf-8"))))
    command = [sys.executable, "-m", "pre_commit", "run", f"--config={config}"]
    command += ["--from-ref=HEAD^", "--to-ref=HEAD", "--show-diff-on-failure"]
    caches = {"PRE_COMMIT_HOME": str(cache() / "pre-commit")}
    result = bench.run([*command, "--color=never"], caches)
    if result.returncode:
        raise BuildError(f"{result.stdout}\n{name}: a pre-commit hook fails.")
    names = re.findall(r"^(.+?)\.+Passed$", result.stdout, re.MULTILINE)
    return Hooks(
        [name for name in names if not name.startswith(_NOT_RUN)],
        [name.removeprefix(_NOT_RUN) for name in names if name.startswith(_NOT_RUN)],
    )
