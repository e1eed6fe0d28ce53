# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks an adapter in the front end, before the engine hears of it.

A worker loads an adapter in the middle of a step, again after each eviction, and a
failure there would end the engine.
"""

import os
from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMNotFoundError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.transformers_utils.gguf import GGUFError, is_gguf_model, printable

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig
    from vllm.transformers_utils.gguf.adapters.targets import Base


def base_of(model: "ModelConfig", options: "LoRAConfig") -> "Base":
    from vllm.transformers_utils.gguf.adapters.targets import Base
    from vllm.transformers_utils.gguf.planning.plan import LoadPlan

    return Base(model, LoadPlan.read(model.model), options)


def not_enabled(path: str) -> GGUFError:
    return GGUFError(path, "this engine takes no adapters", "Start with --enable-lora")


def _version(files: list[Path]) -> Hashable:
    return tuple((s.st_size, s.st_ino, s.st_mtime_ns) for s in map(os.stat, files))


class AdapterAdmission:
    """For a model that is not GGUF, it does nothing."""

    def __init__(self, vllm_config: "VllmConfig") -> None:
        model, options = vllm_config.model_config, vllm_config.lora_config
        self.is_gguf = is_gguf_model(model)
        self.base = base_of(model, options) if self.is_gguf and options else None
        self.checked: dict[str, Hashable] = {}
        """By path, the version of the files that last passed."""
        self.changes: Counter[str] = Counter()
        """By path, how often the weights may have changed since its first check."""

    def check(self, request: LoRARequest) -> None:
        """Reads the adapter whole, unless its files are as they were the last time."""
        if not self.is_gguf:
            return
        from vllm.transformers_utils.gguf.adapters import loading

        path = request.lora_path
        try:
            if self.base is None:
                raise not_enabled(path)
            version = _version(loading.files_of(path))
            if version != self.checked.get(path):
                loading.load(path, self.base)
                self.changes[path] += path in self.checked
                self.checked[path] = version
            elif request.load_inplace and self.changes[path]:
                self.changes[path] += 1
        except (GGUFError, OSError) as error:
            is_missing = isinstance(error, loading.MissingAdapterError)
            kind = VLLMNotFoundError if is_missing else VLLMValidationError
            # The server strips whole paths from its replies.
            start = f"Cannot load {Path(path).name} as the LoRA {request.lora_name}."
            raise kind(printable(f"{start} {error}")) from None

    def salt(
        self, request: LoRARequest | None, prompt: Mapping[str, Any]
    ) -> str | None:
        """The cache's salt: an overwritten adapter must not find its old prefixes.

        Upstream tells adapters' prefixes apart by the name and the path alone.
        """
        given = prompt.get("cache_salt")
        if request is None or not (changes := self.changes[request.lora_path]):
            return given
        return f"lora:{request.lora_int_id}:{changes}:{given or ''}"
