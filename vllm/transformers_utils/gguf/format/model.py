# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model's headers, joined into one, with checked access to its metadata."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.header import (
    HeaderDigest,
    Tensor,
    opened,
)
from vllm.transformers_utils.gguf.format.shards import (
    SAME_DOWNLOAD,
)

T = TypeVar("T")

# The one tensor whose values, and not only its header, go into the config.
FREQUENCY_FACTORS = "rope_freqs.weight"
CONVERT_AGAIN = "Download the file again, or convert the model with a newer llama.cpp"


@dataclass(frozen=True)
class GGUFModel:
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    digests: dict[str, HeaderDigest] = field(default_factory=dict)

    @property
    def remedy(self) -> str:
        """What to tell the user when a tensor is missing or has the wrong shape."""
        is_split = len(self.paths) > 1
        return f"{SAME_DOWNLOAD}. {CONVERT_AGAIN}" if is_split else CONVERT_AGAIN

    def error(self, cause: str, remedy: str = CONVERT_AGAIN) -> GGUFError:
        return GGUFError(self.paths[0], cause, remedy)

    def find(self, key: str, kind: type[T]) -> T | None:
        """A key's value, checked for its type. `{arch}` stands for the architecture."""
        key = self._expand(key)
        value: Any = self.metadata.get(key)
        is_by_layer = kind is int and type(value) is list and value
        if is_by_layer and value.count(value[0]) == len(value):
            value = value[0]
        if type(value) is int and kind in (bool, float):
            value = kind(value)  # type: ignore[call-arg]
        if value is not None and type(value) is not kind:
            raise self.error(f"its key {key} is not of type {kind.__name__}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.find(key, kind)) is None:
            raise self.error(f"its header lacks the key {self._expand(key)}")
        return value

    def items(self, key: str, *kinds: type) -> list[Any]:
        """An array that must be there, with items of these types."""
        values = self.require(key, list)
        if not set(map(type, values)) <= set(kinds):
            name = kinds[0].__name__
            raise self.error(f"its key {self._expand(key)} is not an array of {name}")
        return values

    def floats(self, name: str, count: int) -> np.ndarray:
        """The values of a small tensor that belongs in the config, such as RoPE's."""
        tensor = self.tensors[name]
        if tensor.shape != (count,) or tensor.type_name not in ("F32", "F16", "BF16"):
            raise self.error(f"tensor {name} is not a vector of {count} floats")
        with opened(tensor.path) as file:
            file.seek(tensor.offset)
            raw = np.frombuffer(file.read(tensor.nbytes), np.uint8)
        return gguf.dequantize(raw, gguf.GGMLQuantizationType(tensor.type))

    def _expand(self, key: str) -> str:
        return key.format(arch=self.metadata.get("general.architecture"))
