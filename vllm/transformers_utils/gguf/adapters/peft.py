# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads an adapter as PEFT saves it. Upstream's `PEFTHelper` interprets its config."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import regex as re
import safetensors.torch
import torch

from vllm.config import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.transformers_utils.gguf.adapters.targets import (
    EMBEDDINGS,
    MERGE,
    Base,
    Factors,
    last_part,
    paired,
)
from vllm.transformers_utils.gguf.errors import GGUFError, name_some

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")

_SAVE_AGAIN = "Download the adapter again, or save it again with PEFT"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Beside an adapted table or head, PEFT saves the original's frozen weights.
_COPIES = tuple(f"{name}.base_layer.weight" for name in EMBEDDINGS)
# The true ranks are checked later, with a message that names the flag.
_ANY_RANK = LoRAConfig(max_lora_rank=512)


def _helper(source: object, config: Any) -> PEFTHelper:
    try:
        if (kind := config.get("peft_type") or "LORA") != "LORA":
            raise GGUFError(source, f"its peft_type is {kind}, not LORA", MERGE)
        helper = PEFTHelper.from_dict(config)
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"its {CONFIG} does not describe a LoRA ({error})"
        raise GGUFError(source, cause, _SAVE_AGAIN) from None
    try:
        helper.validate_legal(_ANY_RANK)
    except (TypeError, ValueError) as error:
        raise GGUFError(source, str(error).rstrip("."), MERGE) from None
    return helper


def _module(name: str) -> str:
    """An adapter for the bare decoder, as for embeddings, lacks the first part."""
    is_bare = name.startswith(("layers.", "embed_tokens"))
    return f"model.{name}" if is_bare else name


def from_tensors(
    source: object, config: Any, tensors: dict[str, torch.Tensor], base: Base
) -> dict[str, Factors]:
    helper = _helper(source, config)
    pairs: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    others = []
    for key, tensor in tensors.items():
        if match := _FACTOR.fullmatch(key.removeprefix("base_model.model.")):
            pairs[match[1]][(match[2] or match[3]).lower()] = tensor
        elif not key.endswith(_COPIES):
            others.append(key)
    if others:
        cause = f"it has weights that are no LoRA factors ({name_some(others, 3)})"
        raise GGUFError(source, cause, MERGE)
    base.check_names(source, {_module(name): name for name in pairs})
    adapter = {}
    for name, halves in pairs.items():
        a, b = factors = paired(source, name, halves)
        base.check_shapes(source, _module(name), factors)
        try:
            rank, scale = helper.get_rank_and_scaling(name)
        except Exception as error:  # the patterns are regular expressions
            cause = f"its rank_pattern or alpha_pattern is faulty ({error})"
            raise GGUFError(source, cause, _SAVE_AGAIN) from None
        if rank != len(a):
            cause = (
                f"its {CONFIG} gives {last_part(name)} the rank {rank}, but the "
                f"weights of {name} have {len(a)}"
            )
            raise GGUFError(source, cause, _SAVE_AGAIN)
        adapter[_module(name)] = Factors(a.float(), b.float() * scale)
    return adapter


def read(config_path: Path, weights_path: Path, base: Base) -> dict[str, Factors]:
    try:
        config = json.loads(config_path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = f"the file cannot be read as JSON ({error})"
        raise GGUFError(config_path, cause, _SAVE_AGAIN) from None
    try:
        if weights_path.suffix == ".safetensors":
            # From bytes, since a mapped file would change under a loaded adapter.
            tensors = safetensors.torch.load(weights_path.read_bytes())
        else:
            tensors = torch.load(weights_path, map_location="cpu", weights_only=True)
        if not all(type(k) is str and torch.is_tensor(t) for k, t in tensors.items()):
            raise ValueError("it holds other things too")
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = str(error).partition("\n")[0][:200]
        cause = f"the file cannot be read as named tensors ({reason})"
        raise GGUFError(weights_path, cause, _SAVE_AGAIN) from None
    return from_tensors(config_path.parent, config, tensors, base)
