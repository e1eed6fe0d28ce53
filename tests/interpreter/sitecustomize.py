# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes Triton's interpreter several times faster, for a process that imports this.

On each call of a device function, the interpreter swaps the language's builtins for its
own again. Once per launch and module has the same effect. It also computes checks for
overflow that it drops outside debug mode.
"""

import dataclasses

from triton.runtime import interpreter

_launch, _patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
_patched = set()


def _patch_once(function):
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        return _patch(function)


def _launch_afresh(*args, **kwargs):
    _patched.clear()
    try:
        return _launch(*args, **kwargs)
    finally:
        _patched.clear()


interpreter._patch_lang = _patch_once
interpreter.GridExecutor.__call__ = _launch_afresh
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
