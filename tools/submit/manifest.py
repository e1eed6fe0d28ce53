# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads prs/*.toml: which patches and files make up each pull request."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tools.build.upstream import ROOT, BuildError
from tools.submit.projects import EXTENSION, Project

_RFC_PARTS = {"title", "project", "motivation", "proposal", "questions"}


@dataclass(frozen=True)
class PullRequest:
    name: str
    title: str
    purpose: str
    test_plan: str
    related: str
    tests: list[str]
    patches: dict[str, list[str]]
    """From a pattern of patch names to patterns of the files that go with it."""
    project: str = "vllm"
    depends: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    """For its tests, on a machine without a GPU."""
    build: list[str] = field(default_factory=list)
    """Commands that the tests need first, once the change is applied."""
    changes: str = ""
    """What it changes, where `purpose` says why."""
    overtaken: str = ""
    """Why it should no longer be sent."""
    rfc: dict[str, str] = field(default_factory=dict)
    replaces: list[str] = field(default_factory=list)
    """Dependencies whose own files give way to the fork's."""

    def own_files(self, root: Path) -> dict[str, Path]:
        """What only this request holds, by its path in the project.

        These are smaller versions of the fork's modules, and patches that only
        upstream needs.
        """
        folder = root / "prs" / self.name
        paths = sorted([*folder.rglob("*.py"), *folder.glob("*.patch")])
        return {str(path.relative_to(folder)): path for path in paths}


@dataclass
class Fix:
    """One commit of the full tree."""

    patch: Path
    request: PullRequest | None
    is_unsent: bool = False
    files: list[str] = field(default_factory=list)


def pull_requests(root: Path = ROOT) -> list[PullRequest]:
    requests: dict[str, PullRequest] = {}
    for path in sorted((root / "prs").glob("*.toml")):
        try:
            request = PullRequest(path.stem, **tomllib.loads(path.read_text("utf-8")))
        except (tomllib.TOMLDecodeError, TypeError) as error:
            raise BuildError(f"{path}: {error}. See docs/submitting.md.") from None
        for name in request.depends:
            if name not in requests:
                raise BuildError(
                    f"{path} depends on {name}, which is no earlier pull request. "
                    "Correct the name, or renumber the files."
                )
        if request.rfc and request.rfc.keys() != _RFC_PARTS:
            raise BuildError(
                f"{path}: [rfc] must have {', '.join(sorted(_RFC_PARTS))}."
            )
        requests[request.name] = request
    return list(requests.values())


def _closest(name: str, patterns: Iterable[str]) -> str | None:
    matching = (pattern for pattern in patterns if fnmatchcase(name, pattern))
    return max(matching, key=len, default=None)


def fixes(project: Project) -> tuple[list[Fix], list[str]]:
    """A fix for each patch, and the files that belong to none.

    If several patterns match a patch or a file, the longest one decides.
    """
    owners = {
        pattern: request
        for request in pull_requests(project.root)
        if request.project == project.name
        for pattern in request.patches
    }
    contents = {pattern: owners[pattern].patches[pattern] for pattern in owners}
    contents |= project.unsent
    series: list[Fix] = []
    claims: dict[str, Fix] = {}
    for patch in project.series():
        pattern = _closest(patch.stem.partition("-")[2], contents) or ""
        series.append(Fix(patch, owners.get(pattern), pattern in project.unsent))
        for files in contents.get(pattern, ()):
            claims.setdefault(files, series[-1])
    unclaimed: list[str] = []
    for name in sorted(project.files()):
        claim = _closest(name, claims)
        (claims[claim].files if claim else unclaimed).append(name)
    return series, unclaimed


def require_complete(project: Project) -> None:
    """Stops if a patch or a module would reach no pull request."""
    series, unclaimed = fixes(project)
    strays = [fix.patch for fix in series if not (fix.request or fix.is_unsent)]
    strays += [
        project.in_repository(name)
        for name in unclaimed
        if not name.startswith(EXTENSION)
    ]
    if strays:
        names = ", ".join(str(path.relative_to(project.root)) for path in strays)
        raise BuildError(
            f"No pull request holds {names}. Add a pattern under [patches] in one of "
            "prs/*.toml; see docs/submitting.md."
        )
