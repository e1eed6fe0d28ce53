# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Records a release's public functions, classes and make targets, or checks them.

released.py record LIST.json    in a checkout of the release
released.py check LIST.json     in any later checkout, with its environment's Python
"""

import ast
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path


def make_targets():
    makefile = Path("Makefile").read_text()
    return sorted(set(re.findall(r"^([a-z][a-z-]*):", makefile, re.M)))


def public_names(path):
    """Each class, and each function with its parameters, but for Triton's kernels."""
    names = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            names[node.name] = None
        elif isinstance(node, ast.FunctionDef) and not any(
            "jit" in ast.unparse(decorator) for decorator in node.decorator_list
        ):
            names[node.name] = [a.arg for a in node.args.args + node.args.kwonlyargs]
    return {name: found for name, found in names.items() if not name.startswith("_")}


def record(target):
    command = ["git", "ls-files", "vllm/*.py", "tools/*.py", "benchmarks/*.py"]
    rows = []
    for file in subprocess.check_output(command, text=True).split():
        module = re.sub(r"(/__init__)?\.py$", "", file).replace("/", ".")
        rows.append(f"  {json.dumps(module)}: {json.dumps(public_names(Path(file)))}")
    targets, modules = json.dumps(make_targets()), ",\n".join(rows)
    target.write_text(f'{{"make": {targets},\n "modules": {{\n{modules}\n}}}}\n')


def takes(function, parameters):
    """Whether these are still its first parameters, and later ones have defaults."""
    named = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    first, added = named[: len(parameters)], named[len(parameters) :]
    return [parameter.name for parameter in first] == parameters and all(
        parameter.default is not parameter.empty for parameter in added
    )


def broken(release):
    """What the checkout in the current folder no longer offers of a release's list."""
    found = [f"make {name}" for name in release["make"] if name not in make_targets()]
    for module_name, names in release["modules"].items():
        try:
            module = importlib.import_module(module_name)
        except ImportError as error:
            found.append(f"{module_name} ({error})")
            continue
        for name, parameters in names.items():
            if not hasattr(module, name) or not (
                parameters is None or takes(getattr(module, name), parameters)
            ):
                found.append(f"{module_name}.{name}")
    return found


def check(source):
    release = json.loads(source.read_text())
    sys.path.append(".")
    found, count = broken(release), sum(map(len, release["modules"].values()))
    print(f"{len(found)} broken of {count} names", *found, sep="; ")
    sys.exit(bool(found))


if __name__ == "__main__":
    {"record": record, "check": check}[sys.argv[1]](Path(sys.argv[2]))
