# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The options of `vllm serve` that change memory, and the command that gives them."""

import json
import shlex
from dataclasses import dataclass, fields
from typing import Any

from vllm.transformers_utils.gguf.planning.context_parallel import default_block_size
from vllm.transformers_utils.gguf.planning.footprint import (
    ALL_LAYERS,
    Layout,
    StorageOptions,
)

DTYPE_BYTES = dict.fromkeys(("auto", "half", "float16", "bfloat16"), 2)
DTYPE_BYTES |= dict.fromkeys(("float", "float32"), 4)
CACHE_VALUE_BYTES = dict.fromkeys(("float16", "bfloat16"), 2)
CACHE_VALUE_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), 1)
SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "decode_context_parallel_size": "-dcp",
    "enable_expert_parallel": "-ep",
}
"""The options that make up a layout."""
# `serve` has another default for the utilization, and would take the whole context.
_ALWAYS_GIVEN = "tensor_parallel_size", "max_model_len", "gpu_memory_utilization"


@dataclass(frozen=True)
class Options:
    """Each field is named after its flag, and the command has them in this order."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    max_model_len: int | None = None
    """None asks for as much as fits."""
    gpu_memory_utilization: float = 0.9
    revision: str | None = None
    hf_config_path: str | None = None
    hf_overrides: dict[str, Any] | None = None
    speculative_config: dict[str, Any] | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    block_size: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    performance_mode: str = "balanced"
    enable_chunked_prefill: bool = True
    cpu_offload_gb: float = 0
    cpu_offload_params: list[str] | None = None
    cpu_moe: bool = False
    n_cpu_moe: int = 0
    enforce_eager: bool = False
    enable_dbo: bool | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16

    @property
    def draft_method(self) -> str | None:
        return self.speculative_config["method"] if self.speculative_config else None

    @property
    def draft_tokens(self) -> int:
        return (self.speculative_config or {}).get("num_speculative_tokens", 0)

    @property
    def block_slots(self) -> int:
        """The tokens in a block of one rank."""
        return self.block_size or default_block_size(self.decode_context_parallel_size)

    @property
    def layout(self) -> Layout:
        return Layout(
            tensor_parallel=self.tensor_parallel_size,
            pipeline_parallel=self.pipeline_parallel_size,
            expert_parallel=self.enable_expert_parallel,
            mtp=self.draft_method == "mtp",
            context_parallel=self.decode_context_parallel_size,
            data_parallel=self.data_parallel_size,
        )

    @property
    def storage(self) -> StorageOptions:
        float_bytes = DTYPE_BYTES[self.dtype]
        return StorageOptions(
            float_bytes=float_bytes,
            cache_value_bytes=CACHE_VALUE_BYTES.get(self.kv_cache_dtype, float_bytes),
            offload_bytes=int(self.cpu_offload_gb * (1 << 30)),
            offload_names=tuple(self.cpu_offload_params or ()),
            adapter_rank=self.max_loras * self.max_lora_rank * self.enable_lora,
            host_layers=ALL_LAYERS if self.cpu_moe else self.n_cpu_moe,
        )

    def differences(self, other: "Options") -> list[str]:
        names = (field.name for field in fields(self))
        return [name for name in names if getattr(self, name) != getattr(other, name)]

    def words(self, name: str, short: bool = False) -> list[str]:
        """One option, as it is typed."""
        flag, value = long_flag(name), getattr(self, name)
        if value is False:
            return [flag.replace("--", "--no-", 1)]
        flag = SHORT_FLAGS.get(name, flag) if short else flag
        match value:
            case True:
                return [flag]
            case list():
                return [flag, *value]
            case dict():
                return [flag, json.dumps(value)]
            case float() if value.is_integer():
                return [flag, str(int(value))]
        return [flag, str(value)]

    def flags(self, names: list[str]) -> str:
        return shlex.join(w for name in names for w in self.words(name, short=True))

    def command(self, reference: str) -> str:
        given = {*_ALWAYS_GIVEN, *self.differences(Options())}
        names = (field.name for field in fields(self) if field.name in given)
        words = (word for name in names for word in self.words(name))
        return shlex.join(["vllm", "serve", reference, *words])


def long_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
