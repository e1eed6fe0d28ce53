# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The projects that we change, and where each file of ours lies in their trees."""

import tempfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from tools.build import upstream
from tools.build.git import git
from tools.build.upstream import ROOT, Archive

# Our tests, tools and docs have names that upstream has too, such as tests/conftest.py.
# In a folder of their own they keep their imports and links.
EXTENSION = "extensions/gguf/"


@dataclass(frozen=True)
class Project:
    name: str
    version: str
    source: Archive
    patches: str
    """The folder of its series, in this repository."""
    layout: dict[str, str]
    """From each prefix of paths in the full tree to its prefix in this repository."""
    contents: tuple[str, ...]
    """Git's pathspecs for the files of this repository that the tree holds."""
    root: Path = ROOT
    unsent: dict[str, list[str]] = field(default_factory=dict)
    """Patches and files that only the fork needs, as in a pull request's `patches`."""
    hooks: str = ""
    """Our account of its pre-commit hooks, if its source archive lacks their config."""

    def series(self) -> list[Path]:
        return sorted((self.root / self.patches).glob("*.patch"))

    def in_repository(self, name: str) -> Path:
        start = max(filter(name.startswith, self.layout), key=len)
        return self.root / (self.layout[start] + name.removeprefix(start))

    def _listing(self) -> list[str]:
        """What .gitignore allows, committed or not. `root` need not be a clone."""
        with tempfile.TemporaryDirectory() as empty:
            git(Path(empty), "init", "--quiet", "--bare")
            where = (f"--git-dir={empty}", "--work-tree=.")
            listing = ("ls-files", "--others", "--exclude-standard", *self.contents)
            return git(self.root, *where, *listing).splitlines()

    def files(self) -> dict[str, Path]:
        """Our files, by their path in the tree."""
        starts = {ours: theirs for theirs, ours in self.layout.items()}
        files = {}
        for name in self._listing():
            start = max(filter(name.startswith, starts), key=len)
            files[starts[start] + name.removeprefix(start)] = self.root / name
        return files


# The tools that combine this repository with a release. The full tree is their result,
# so it leaves them out.
_PACKAGING = (
    "submit",
    "build/source",
    *(f"build/{name}.py" for name in ("compose", "git", "patches", "pin")),
)
VLLM = Project(
    name="vllm",
    version=upstream.PIN["version"],
    source=upstream.SDIST,
    patches="patches",
    layout={"vllm/": "vllm/", EXTENSION: "", "": "overlay/"},
    contents=(
        *("vllm", "overlay", "csrc", "CMakeLists.txt", ".clang-format"),
        *("benchmarks", "docs", "examples", "requirements", "tests", "tools"),
        *("NOTICE", "README.md", "pyproject.toml", "upstream.toml"),
        *(
            ":!tests/compatibility",
            ":!tests/design",
            ":!tests/release",
            ":!tests/tools",
        ),
        *(f":!tools/{name}" for name in _PACKAGING),
    ),
    unsent={
        "keep-released-names": [
            "vllm/kernels/portable/__init__.py",
            "vllm/moved_names.py",
            "vllm/retired/*",
        ]
    },
)

_PLUGIN_PIN = "plugin/upstream.toml"
_plugin = tomllib.loads((ROOT / _PLUGIN_PIN).read_text())
PLUGIN = Project(
    name="vllm-gguf-plugin",
    version=_plugin["version"],
    source=Archive("VLLM_GGUF_PLUGIN_SDIST", **_plugin["sdist"], pinned_in=_PLUGIN_PIN),
    patches="plugin/patches",
    layout={"": "plugin/overlay/"},
    contents=("plugin/overlay",),
    hooks="plugin/hooks.yaml",
)

PROJECTS = {project.name: project for project in (VLLM, PLUGIN)}
