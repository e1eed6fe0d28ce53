# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tile settings: a default from the launcher, unless a tuner has measured this GPU.

A choice follows from shapes alone and times nothing, so it is safe in a CUDA graph. A
tuned setting applies only to the very case that was measured. The settings that
`python -m benchmarks.kernels --tune` has stored take precedence over the autotuner's.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from vllm.kernels.common import cache_file

T = TypeVar("T")

VERSION = 1
# Of an RTX PRO 6000, for tensors that are on no GPU.
_MULTIPROCESSORS = 188

_autotuned: Mapping[str, str] = {}
_forced: Mapping[str, Any] = {}
_keeps_tuned = False
_asked: dict[str, Sequence[Any]] | None = None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def path_for(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    # Upstream forbids `re`, and a bare checkout of the kernels has no `regex`.
    runs = itertools.groupby(name, lambda letter: letter.isalnum() or letter == "_")
    stem = "".join("".join(run) if is_word else "_" for is_word, run in runs)
    return cache_file.get_cache_root() / "tiles" / f"{stem}.json"


@functools.cache
def tuned(device: torch.device) -> dict[str, str]:
    """The text of each measured setting, by case."""
    if not (path := path_for(device)).exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise ValueError(f"its version is {content['version']!r}")
        settings = dict(content["settings"])
        for case, text in settings.items():
            if not isinstance(text, str):
                raise ValueError(f"{case} has the value {json.dumps(text)}")
        return settings
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path}: these are not tile settings ({error}). Delete the file, or tune "
            "again."
        ) from None


def save(device: torch.device, settings: Mapping[str, Any]) -> Path:
    path = path_for(device)
    texts = {case: str(setting) for case, setting in sorted(settings.items())}
    content = {"version": VERSION, "settings": texts}
    cache_file.write_atomically(path, json.dumps(content, indent=1))
    tuned.cache_clear()
    return path


def set_autotuned(settings: Mapping[str, str]) -> None:
    """Replaces the autotuner's choices: the text of an option, by case."""
    global _autotuned
    _autotuned = settings


def choose(device: torch.device, case: str, options: Sequence[T], default: T) -> T:
    """One of `options`. A case is the name of the setting, a colon, and the shapes."""
    if _asked is not None:
        _asked[case] = [default, *(option for option in options if option != default)]
        for key in (case, case.partition(":")[0]):
            if key in _forced:
                return _forced[key]
        if not _keeps_tuned:
            return default
    stored = tuned(device).get(case)
    if (text := _autotuned.get(case) if stored is None else stored) is None:
        return default
    for option in options:
        if str(option) == text:
            return option
    if stored is None:  # the options can differ among the batch sizes of one case
        return default
    raise ValueError(
        f"{path_for(device)}: {text} is no setting for {case}. Delete the file, or "
        "tune again."
    )


@contextlib.contextmanager
def trying(
    settings: Mapping[str, Any], keep_tuned: bool = False
) -> Iterator[dict[str, Sequence[Any]]]:
    """Uses these settings, by case or by name, and otherwise the defaults.

    With `keep_tuned`, the other cases get what they get in serving.
    Yields the cases that are asked for, each with its options, the default first.
    """
    global _forced, _keeps_tuned, _asked
    before = _forced, _keeps_tuned, _asked
    _forced, _keeps_tuned, _asked = settings, keep_tuned, {}
    try:
        yield _asked
    finally:
        _forced, _keeps_tuned, _asked = before
