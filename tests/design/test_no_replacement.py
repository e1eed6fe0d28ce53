# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The product replaces nothing at run time. It subclasses, registers, or has a hook.

This reads the source, so it finds the usual forms of a replacement and not every one.
"""

import ast
import re

import pytest

from tests.design.sources import imports, python_files

# What looks like a replacement and is none, by file.
ALLOWED = {
    # It notes each operation of torch's, and then runs that operation unchanged.
    "vllm/v1/worker/cpu/recording.py": {"TorchDispatchMode", "TorchFunctionMode"},
}
INTERCEPTORS = re.compile(r"Torch(Function|Dispatch)Mode|MethodType|mock")
CHANGES_A_MAPPING = ("update", "setdefault", "pop", "clear", "__setitem__")


def root_of(node):
    """`a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def is_foreign(node, imported):
    """Whether this is an imported thing or some object's class, or lies within one."""
    root, text = root_of(node), ast.unparse(node)
    if text.startswith("os.environ"):
        return False
    is_imported = isinstance(root, ast.Name) and root.id in imported
    return is_imported or text.startswith("type(") or "__class__" in text


def is_function(node, functions):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("partial", "__get__"))
    return isinstance(node, ast.Lambda) or ast.unparse(node) in functions


def replacements(name, text):
    nodes, found = list(ast.walk(ast.parse(text))), []
    imported = dict(imports(name, text))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        match node:
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ) if is_foreign(node, imported):
                found.append(ast.unparse(node))
            case ast.Attribute(owner, attr, ast.Store()) if (
                attr.startswith("forward") and ast.unparse(owner) != "self"
            ):
                found.append(ast.unparse(node))
            case ast.Assign([ast.Attribute(owner) as target], value) if ast.unparse(
                owner
            ) != "self" and is_function(value, functions - parameters):
                found.append(ast.unparse(target))
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, *rest]) if (
                is_foreign(owner, imported) or is_function(rest[-1], functions)
            ):
                found.append(ast.unparse(node))
            case ast.Call(ast.Attribute(owner, method)) if (
                ast.unparse(owner) == "sys.modules" and method in CHANGES_A_MAPPING
            ):
                found.append(ast.unparse(node))
            case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word) if (
                INTERCEPTORS.fullmatch(word)
            ):
                found.append(word)
    return set(found) - ALLOWED.get(name, set())


def test_the_product_replaces_nothing():
    found = {name: replacements(name, t) for name, t in python_files("vllm").items()}
    assert {name: places for name, places in found.items() if places} == {}


@pytest.mark.parametrize(
    "text",
    [
        "import torch\ntorch.zeros = fast",
        "import torch.nn as nn\nnn.Linear.reset_parameters = None",
        "def f():\n from vllm import envs\n envs.a, b = 1, 2",
        "from vllm.v1 import Runner\ndel Runner.sample",
        "from vllm.v1 import Runner\nsetattr(Runner, name, other)",
        "import sys\nsys.modules['triton'] = None",
        "import sys\nsys.modules.setdefault('triton', None)",
        "layer.forward = other.run",
        "runner.sample = lambda: None",
        "runner.sample = functools.partial(sample, runner)",
        "def sample(): ...\nrunner.sample = sample",
        "type(layer).apply = other",
        "layer.__class__ = Fused",
        "class Zeros(torch.overrides.TorchFunctionMode): ...",
        "from unittest import mock",
    ],
)
def test_a_replacement_is_found(text):
    assert replacements("vllm/new.py", text)


@pytest.mark.parametrize(
    "text",
    [
        "import os\nos.environ['A'] = '1'",
        "self.run = functools.partial(run, 1)",
        "config.max_model_len = 4",
        "import sys\nloaded = sys.modules.get('triton')",
    ],
)
def test_ordinary_code_is_no_replacement(text):
    assert not replacements("vllm/new.py", text)
