# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The repository's files as text, and what its Python modules import."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FOLDERS = (
    *("benchmarks", "csrc", "docs", "examples", "overlay", "patches", "plugin"),
    *("prs", "tests", "tools", "vllm"),
)
_BINARY = (".gguf", ".npz", ".png", ".pyc", ".so")


@functools.cache
def texts():
    """By path from the root."""
    paths = [ROOT / name for name in ("CMakeLists.txt", "README.md", "setup.py")]
    paths += [path for folder in _FOLDERS for path in (ROOT / folder).rglob("*")]
    return {
        str(path.relative_to(ROOT)): path.read_text("utf-8", errors="replace")
        for path in sorted(paths)
        if path.is_file() and path.suffix not in _BINARY
    }


def python_files(*folders):
    return {
        name: text
        for name, text in texts().items()
        if name.endswith(".py") and name.split("/")[0] in folders
    }


def imports(name, text):
    """Each imported thing's local name and full dotted name, also in functions."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.split(".")[0], alias.name
        elif isinstance(node, ast.ImportFrom):
            package = name.split("/")[: -node.level] if node.level else []
            for alias in node.names:
                parts = filter(None, (*package, node.module, alias.name))
                yield alias.asname or alias.name, ".".join(parts)
