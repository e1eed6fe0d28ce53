# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Show a model's architecture, and its bytes by type and by role."""

import argparse
import math
from collections import Counter
from typing import Any

from vllm.transformers_utils.gguf.sources.hub import HubOptions
from vllm.transformers_utils.gguf.sources.opening import open_model
from vllm.transformers_utils.gguf.sources.preview import preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _role(name: str, first_draft: float) -> str:
    match name.split("."):
        case ["token_embd", *_]:
            return "embedding"
        case ["output", *_]:
            return "output head"
        case ["blk", layer, *_] if layer.isdecimal() and int(layer[:18]) >= first_draft:
            return "MTP layer"
        case ["blk", _, "indexer", *_]:
            return "indexer"
        case [*_, module, _]:
            words = module.split("_")
            if "norm" in words:
                return "norms"
            if words[-1] in ("inp", "b") and words[0] != "attn":
                return "router"
            by_end = {"exps": "routed experts", "shexp": "shared experts"}
            by_start = {"attn": "attention", "ffn": "dense MLP"}
            return by_end.get(words[-1]) or by_start.get(words[0], "other")
    return "other"


def report(args: argparse.Namespace) -> dict[str, Any]:
    options = HubOptions(args.revision)
    with preview(args.file, options) as reference:
        model = open_model(reference, options)
    blocks = model.find("{arch}.block_count", int)
    drafts = model.find("{arch}.nextn_predict_layers", int) or 0
    by_type: Counter[str] = Counter()
    by_role: Counter[str] = Counter()
    for tensor in model.tensors.values():
        by_type[tensor.type_name] += tensor.nbytes
        by_role[_role(tensor.name, blocks - drafts if blocks else math.inf)] += (
            tensor.nbytes
        )
    return {
        "architecture": model.require("general.architecture", str),
        "name": model.find("general.name", str),
        "files": [str(p) if reference == args.file else p.name for p in model.paths],
        "layers": blocks and blocks - drafts,
        "mtp_layers": drafts,
        "context_length": model.find("{arch}.context_length", int),
        "tensor_count": len(model.tensors),
        "parameter_count": sum(math.prod(t.shape) for t in model.tensors.values()),
        "tensor_bytes": by_type.total(),
        "bytes_by_type": dict(by_type.most_common()),
        "bytes_by_role": dict(by_role.most_common()),
    }
