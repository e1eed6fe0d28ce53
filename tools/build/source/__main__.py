# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles the full tree for sm_120, and writes a wheel. See docs/source-build.md."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.build import compose
from tools.build.cuda_toolkit import RELEASE
from tools.build.git import git
from tools.build.source import linking, parts, toolchain
from tools.build.source.cmake import NEWER_CCCL, Project
from tools.build.source.linking import Torch
from tools.build.source.parts import Choice
from tools.build.source.toolchain import Toolchain
from tools.build.upstream import ROOT, BuildError
from tools.submit import tree as full_tree
from tools.submit.projects import VLLM

WORK = ROOT / "build/source"
OUTPUT = ROOT / "dist/source"
UV = Path(sys.executable).with_name("uv")


def refresh(tree: Path) -> None:
    """Brings `tree` up to date. git leaves the times of unchanged files alone."""
    tree.mkdir(parents=True, exist_ok=True)
    git(tree, "init", "--quiet")
    with tempfile.TemporaryDirectory(dir=tree.parent) as folder:
        full_tree.write(VLLM, Path(folder, "tree"))
        git(tree, "fetch", "--quiet", Path(folder, "tree"))
    git(tree, "reset", "--quiet", "--hard", "FETCH_HEAD")


def _uv(*args: str | Path, **settings: str) -> None:
    if subprocess.run([UV, *args], cwd=ROOT, env=os.environ | settings).returncode:
        raise BuildError("uv failed, for the reason above.")


def environment(tree: Path) -> Path:
    """A Python with upstream's build requirements, the pinned torch among them."""
    python = WORK / "venv/bin/python"
    if not python.exists():
        _uv("venv", "--python", sys.executable, WORK / "venv")
    upstreams = tree / "requirements/build/cuda.txt"
    needs = "--requirements", upstreams, "patchelf", NEWER_CCCL
    _uv("pip", "install", "--quiet", "--python", python, *needs)
    return python


def account(tools: Toolchain, torch: Torch, choice: Choice) -> str:
    """Which toolkit did what, and where each part comes from."""
    gcc = toolchain.gcc_version(tools.gcc)
    lines = [
        f"Compiler: nvcc {RELEASE} with GCC {gcc}, for sm_120.",
        f"Linked in: CUDA {RELEASE}'s runtime.",
        f"Linked to: torch {torch.version}, and its cuBLAS of CUDA {torch.cuda}.",
        *choice.lines(),
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configure-only", action="store_true")
    parser.add_argument("--without-github", action="store_true")
    args = parser.parse_args()
    tools = toolchain.find()
    refresh(tree := WORK / "tree")
    torch = Torch.of(environment(tree))
    online = not args.without_github and parts.reaches_github()
    choice = Choice(online, torch.has_our_cuda)
    print(text := account(tools, torch, choice), flush=True)
    folders = choice.local_folders(WORK)
    project = Project(tree, WORK / "objects", torch.python, tools, folders)
    project.configure(linking.settings(tools))
    if args.configure_only:
        return
    project.build(choice.targets())
    project.install(choice.targets(), prefix := WORK / "compiled")
    linking.finish(prefix, tools, torch)
    (prefix / "vllm/SOURCE_BUILD.txt").write_text(text)
    left_out = [pattern for each in choice.left_out() for pattern in each.files]
    (prefix / compose.LEFT_OUT).write_text("\n".join(left_out))
    for earlier in OUTPUT.glob("vllm-*.whl"):
        earlier.unlink()
    _uv("build", "--wheel", "--out-dir", OUTPUT, **{compose.COMPILED: str(prefix)})
    print(f"\n{text}", end="")


if __name__ == "__main__":
    main()
