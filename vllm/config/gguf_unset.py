# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells which options of dual batch overlap the user has left alone.

A GGUF model has other defaults for them, and a user may ask for upstream's own values.
"""

from typing import Any, NamedTuple

from vllm.config.parallel import ParallelConfig
from vllm.transformers_utils.gguf import is_gguf_model


class Unset(int):
    """Equals upstream's default. Validation makes a plain int or bool of it."""


class _Off(Unset):
    def __repr__(self) -> str:
        return "False"


class _Options(NamedTuple):
    enable_dbo: Any
    dbo_decode_token_threshold: Any
    dbo_prefill_token_threshold: Any


DBO = _Options(
    _Off(ParallelConfig.enable_dbo),
    Unset(ParallelConfig.dbo_decode_token_threshold),
    Unset(ParallelConfig.dbo_prefill_token_threshold),
)


def pass_on(arguments: Any, model_config: Any, parallel: ParallelConfig) -> None:
    """Marks them again after validation, for `take`."""
    if is_gguf_model(model_config):
        for name in DBO._fields:
            if isinstance(value := getattr(arguments, name), Unset):
                setattr(parallel, name, value)


def take(parallel: ParallelConfig) -> _Options:
    """What the user chose, with None for the rest. Leaves the config without marks."""
    chosen = []
    for name in DBO._fields:
        is_unset = isinstance(value := getattr(parallel, name), Unset)
        chosen.append(None if is_unset else value)
        if is_unset:
            setattr(parallel, name, getattr(ParallelConfig, name))
    return _Options(*chosen)
