# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Defaults for sampling: the file's, and those of a `generation_config.json`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.transformers_utils.gguf.configs.keys import Fate, Skipped
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.model import GGUFModel

_PREFIX = "general.sampling."


class _Setting(NamedTuple):
    key: str | None
    kind: type
    is_valid: Callable[[Any], bool]


# All that vLLM takes from a generation config. A bad one would fail every request.
_SETTINGS = {
    "temperature": _Setting("temp", float, lambda n: 0 <= n < math.inf),
    "top_p": _Setting("top_p", float, lambda n: 0 < n <= 1),
    "top_k": _Setting("top_k", int, lambda n: n >= -1),
    "min_p": _Setting("min_p", float, lambda n: 0 <= n <= 1),
    "repetition_penalty": _Setting("penalty_repeat", float, lambda n: 0 < n < math.inf),
    "presence_penalty": _Setting(None, float, lambda n: -2 <= n <= 2),
    "frequency_penalty": _Setting(None, float, lambda n: -2 <= n <= 2),
    "max_new_tokens": _Setting(None, int, lambda n: n > 0),
    "skip_special_tokens": _Setting(None, bool, lambda flag: True),
}
_TOKEN = _Setting(None, int, lambda n: n >= 0)


def read_sampling(model: GGUFModel) -> tuple[dict[str, Any], dict[str, Skipped]]:
    """The fields of a generation config, and the keys that could not go into it."""
    settings: dict[str, Any] = {}
    skipped = {}
    for name, (key, kind, is_valid) in _SETTINGS.items():
        if key is None or (value := model.find(_PREFIX + key, kind)) is None:
            continue
        if name in ("temperature", "top_k"):  # llama.cpp takes less than 0 as 0
            value = max(value, kind(0))
        if is_valid(value):
            settings |= {name: value, "do_sample": True}
        else:
            skipped[_PREFIX + key] = Skipped(Fate.NOTED, f"{value} is out of range")
    window = model.find(window_key := _PREFIX + "penalty_last_n", int)
    if window == 0:  # no token is penalized
        settings.pop("repetition_penalty", None)
    elif window not in (None, -1) and settings.get("repetition_penalty", 1) != 1:
        reason = "vLLM's repetition penalty covers the whole context"
        skipped[window_key] = Skipped(Fate.NOTED, reason)
    return settings, skipped


def _as_stated(value: Any, setting: _Setting) -> Any:
    """A JSON value in the setting's type, or None if it is no valid one."""
    _, kind, is_valid = setting
    is_number = type(value) in (int, float) and abs(value) < 1e38
    fits = type(value) is bool if kind is bool else is_number and kind(value) == value
    return kind(value) if fits and is_valid(value) else None


def checked_generation_config(original: dict[str, Any], where: str) -> dict[str, Any]:
    """A `generation_config.json` without its nulls, and with a list of stop tokens."""

    def checked(name: str, value: Any, setting: _Setting) -> Any:
        if (result := _as_stated(value, setting)) is None:
            cause = f"its generation_config.json has {original[name]!r} for {name}"
            raise GGUFError(where, cause, "Correct that, or drop --hf-config-path")
        return result

    result = {name: value for name, value in original.items() if value is not None}
    for name in result.keys() & _SETTINGS.keys():
        result[name] = checked(name, result[name], _SETTINGS[name])
    stops = result.get(name := "eos_token_id", [])
    stops = stops if isinstance(stops, list) else [stops]
    return result | {name: [checked(name, stop, _TOKEN) for stop in stops]}
