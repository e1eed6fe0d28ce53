# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The environment variable that controls the start-up autotuner."""

from vllm import envs
from vllm.transformers_utils.gguf import GGUFError

_MODES = ("auto", "measure", "off")


def get_autotune_mode() -> str:
    """`auto` reads the cache or else measures, and `measure` ignores the cache."""
    if (mode := envs.VLLM_GGUF_AUTOTUNE) not in _MODES:
        hint = f"Set it to one of {', '.join(_MODES)}"
        raise GGUFError("VLLM_GGUF_AUTOTUNE", f"{mode!r} is not known", hint)
    return mode
