# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Changes a module as soon as it has been imported, in whichever process does so.

A `sitecustomize` runs in every helper process too, so it cannot import torch itself.
"""

import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ThenCall(Loader):
    def __init__(self, loader: Any, function: str) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        pkgutil.resolve_name(self._function)(module)


class _Finder(MetaPathFinder):
    def __init__(self, functions: Mapping[str, str]) -> None:
        self._functions = dict(functions)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if (function := self._functions.pop(name, None)) is None:
            return None
        try:  # without its entry, the other finders get the name
            spec = importlib.util.find_spec(name)
        finally:
            self._functions[name] = function
        if spec is not None:
            spec.loader = _ThenCall(spec.loader, function)
        return spec


def after_import(functions: Mapping[str, str]) -> None:
    """By a module's name, the function that gets it, as `package.module:function`."""
    sys.meta_path.insert(0, _Finder(functions))
