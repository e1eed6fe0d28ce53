# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Embedding models: how a file pools its tokens, and how vLLM is told."""

import json
from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.gguf.configs.architectures import Architecture
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.model import GGUFModel

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# From `pooling_type` to its name in sentence-transformers.
_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}


def read_pooling(model: GGUFModel, table: Architecture) -> dict[str, Any]:
    """The config's fields. The table of keys refuses a value that gives none."""
    values: dict[str, Any] = {}
    if mode := _MODES.get(model.find("{arch}.pooling_type", int) or 0):
        values["sequence_pooling"] = mode
    if table.may_look_ahead and model.find("{arch}.attention.causal", bool) is False:
        values["is_causal"] = False
    return values


def pooling_files(config: dict[str, Any]) -> dict[str, str]:
    """The files of a sentence-transformers model, by name.

    From them vLLM picks its pooling runner and its pooler, and lets flags override
    both. Embeddings have length 1, as those of llama.cpp's server do.
    """
    if "sequence_pooling" not in config:
        return {}
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": name.lower()}
        for name in ("Pooling", "Normalize")
    ]
    return {
        "modules.json": json.dumps(modules, indent=2),
        "pooling/config.json": json.dumps({"pooling_mode": config["sequence_pooling"]}),
    }


def check_runner(source: str, model: "ModelConfig") -> None:
    if model.convert_type == "classify":
        cause = "a GGUF model cannot classify or rerank with a head of its own"
        raise GGUFError(source, cause, "Use --convert embed, which scores by cosine")
    if model.runner_type != "pooling" and not getattr(
        model.hf_config, "is_causal", True
    ):
        cause = "its attention is not causal, so it cannot generate text"
        raise GGUFError(source, cause, "Serve embeddings, with --runner pooling")
