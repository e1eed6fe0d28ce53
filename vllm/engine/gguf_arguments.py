# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The arguments for routed experts in host memory. EngineArgs inherits them."""

import argparse
from dataclasses import dataclass, fields
from typing import Any, Literal

from vllm.config import ModelConfig, OffloadConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf import GGUFError, is_gguf_model

logger = init_logger(__name__)

_LEAST = {"n_cpu_moe": 0, "cpu_moe_threads": 1, "cpu_moe_upload_tokens": 1}


def _layers(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@dataclass(kw_only=True)
class HostExpertArgs:
    cpu_moe: bool = False
    n_cpu_moe: int | Literal["auto"] = 0
    cpu_moe_threads: int | None = None
    cpu_moe_upload_tokens: int | None = None

    @staticmethod
    def _add_host_flags(group: Any) -> None:
        group.add_argument(
            "--cpu-moe",
            "-cmoe",
            action=argparse.BooleanOptionalAction,
            default=False,
            help="Keep all routed experts of a GGUF model in host memory. The host's "
            "cores compute small batches, and large ones upload each layer to the GPU.",
        )
        group.add_argument(
            "--n-cpu-moe",
            "-ncmoe",
            type=_layers,
            default=0,
            metavar="N|auto",
            help="Do so for the first N layers, counting dense ones. `auto` takes as "
            "few as leave room for --max-model-len.",
        )
        group.add_argument(
            "--cpu-moe-threads",
            type=int,
            metavar="N",
            help="Threads for those experts, for all ranks of a machine together. By "
            "default one for each core, as far as the server's own processes allow.",
        )
        group.add_argument(
            "--cpu-moe-upload-tokens",
            type=int,
            metavar="N",
            help="Upload them for batches of at least N tokens. By default, rates "
            "that are measured at the start decide.",
        )

    def _check_host_values(self, source: str) -> None:
        for name, least in _LEAST.items():
            value, is_layers = getattr(self, name), name == "n_cpu_moe"
            if value is None or (is_layers and value == "auto"):
                continue
            if type(value) is not int or value < least:
                cause = f"--{name.replace('_', '-')} is {value!r}"
                remedy = f"Give a whole number from {least} up{', or auto' * is_layers}"
                raise GGUFError(source, cause, remedy)
        if self.cpu_moe and self.n_cpu_moe:
            cause = "--cpu-moe puts all experts on the host, and --n-cpu-moe only some"
            raise GGUFError(source, cause, "Drop one of the two")

    def _host_layers(self, source: str, model: ModelConfig, drafts: Any) -> int:
        from vllm.entrypoints.cli.gguf.plan.automatic import host_layers_for_engine
        from vllm.transformers_utils.gguf.planning.footprint import ALL_LAYERS
        from vllm.transformers_utils.gguf.planning.plan import LoadPlan

        if not is_gguf_model(model):
            cause = "only a GGUF model's experts can be computed on the host"
            raise GGUFError(source, cause, "Use --cpu-offload-gb for other formats")
        if not current_platform.is_cuda():
            logger.info("Without a GPU, all experts are on the host already.")
            return 0
        layers = ALL_LAYERS if self.cpu_moe else self.n_cpu_moe
        if layers == "auto":
            layers = host_layers_for_engine(self, model, drafts)
            logger.info("For this context, `auto` means --n-cpu-moe %d.", layers)
        first = min(LoadPlan.read(model.model).expert_layers, default=ALL_LAYERS)
        if 0 < layers <= first:
            which = (
                "it has" if first == ALL_LAYERS else f"its first {first} layers have"
            )
            logger.warning(
                "%s: %s no routed experts to keep on the host.", source, which
            )
        return layers if layers > first else 0

    def _hosted(
        self, offload: OffloadConfig, model: ModelConfig, drafts: Any
    ) -> OffloadConfig:
        """`drafts` is the SpeculativeConfig, or None."""
        source = model.model_weights or model.model
        self._check_host_values(source)
        if not (self.cpu_moe or self.n_cpu_moe):
            if self.cpu_moe_threads or self.cpu_moe_upload_tokens:
                cause = "none of its experts are on the host"
                remedy = "Add --cpu-moe, or drop the other --cpu-moe-* options"
                raise GGUFError(source, cause, remedy)
            return offload
        if not (layers := self._host_layers(source, model, drafts)):
            return offload
        from vllm.config.gguf_host import HostOffloadConfig

        return HostOffloadConfig(
            **{field.name: getattr(offload, field.name) for field in fields(offload)},
            n_cpu_moe=layers,
            cpu_moe_threads=self.cpu_moe_threads,
            cpu_moe_upload_tokens=self.cpu_moe_upload_tokens,
        )
