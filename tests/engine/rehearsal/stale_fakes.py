# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints each name that the simulator patches, but that its module does not define.

Run it in a fresh process, as `python -m tests.engine.rehearsal.stale_fakes`.
"""

import importlib
import inspect
import json
import pkgutil

from tools.check import rehearsal


def get_names(module):
    """The module's attributes, and those of the classes that it defines."""
    names = set(vars(module))
    for name, value in list(vars(module).items()):
        if type(value) is not type or value.__module__ != module.__name__:
            continue
        names |= {f"{name}.{attribute}" for attribute in dir(value)}
    return names


def find_stale_names():
    stale, resolve_name = [], pkgutil.resolve_name

    def resolve_and_watch(name):
        fake = resolve_name(name)

        def apply_fake(module):
            before = get_names(module)
            fake(module)
            if module.__name__.startswith("vllm."):
                added = get_names(module) - before
                stale.extend(f"{module.__name__}:{each}" for each in sorted(added))

        return apply_fake if name.startswith(rehearsal.__name__) else fake

    pkgutil.resolve_name = resolve_and_watch
    rehearsal.install()
    for name in rehearsal._FAKES:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            stale.append(f"{name}: {error}")
    return stale


def find_stale_stand_ins():
    """Those that cannot take the arguments of upstream's operation."""
    import torch

    from tools.check.stand_ins.registry import STAND_INS

    for name, stand_in in STAND_INS.items():
        try:
            schema = torch._C._get_schema(name, "")
            inspect.signature(stand_in).bind(*schema.arguments)
        except (RuntimeError, TypeError) as error:
            yield f"{name}: {error}"


if __name__ == "__main__":
    print(json.dumps([*find_stale_names(), *find_stale_stand_ins()]))
