# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Leaves vllm-gguf-plugin unloaded, where it is installed too.

It would replace our loader and quantization method, and rewrite the engine's arguments.
"""

import os
from collections.abc import Iterable
from importlib.metadata import EntryPoint

from vllm.logger import init_logger

logger = init_logger(__name__)

_PACKAGE = "vllm_gguf_plugin"
# Every process of an engine loads the plugins. They inherit this from the first.
_ANNOUNCED = "_VLLM_GGUF_PLUGIN_ANNOUNCED"


def without_gguf_plugin(plugins: Iterable[EntryPoint]) -> list[EntryPoint]:
    kept = []
    for plugin in plugins:
        if plugin.module.partition(".")[0] != _PACKAGE:
            kept.append(plugin)
        elif _ANNOUNCED not in os.environ:
            os.environ[_ANNOUNCED] = "1"
            logger.warning(
                "vllm-gguf-plugin is installed, but is not loaded: this vLLM handles "
                "GGUF itself. Uninstall the plugin to silence this."
            )
    return kept
