# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Check that every shard is whole, and that every parameter has its tensor."""

import argparse
from typing import Any

from tqdm import tqdm

from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.format.header import DOWNLOAD_AGAIN
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.format.scales import bad_blocks
from vllm.transformers_utils.gguf.resolve import check_tokenizer, resolve
from vllm.transformers_utils.gguf.tokenizers.chat_templates import (
    template_fault,
    template_files,
)
from vllm.transformers_utils.gguf.tokenizers.tokenizer import build_tokenizer
from vllm.utils.gguf_formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hf-config-path", help="as for `vllm serve`")
    parser.add_argument("--tokenizer", help="as for `vllm serve`")
    parser.add_argument(
        "--deep", action="store_true", help="read all weights, and find bad scales"
    )


def _scan(model: GGUFModel) -> dict[str, Any]:
    # Any other type is in a tensor that the plan skips.
    tensors = [tensor for tensor in model.tensors.values() if tensor.type in FORMATS]
    total = sum(tensor.nbytes for tensor in tensors)
    with tqdm(
        desc="Reading", total=total, unit="B", unit_scale=True, disable=None
    ) as bar:
        results = [(tensor, *bad_blocks(tensor, bar.update)) for tensor in tensors]
    bad = [result for result in results if result[1]]
    found: dict[str, Any] = {
        "bad_blocks": {tensor.name: count for tensor, count, _ in bad}
    }
    if bad:
        tensor, count, first = bad[0]
        cause = (
            f"tensor {tensor.name} has {count} blocks with NaN or infinite scales, "
            f"starting at block {first}"
        )
        found |= {
            "ok": False,
            "error": str(GGUFError(tensor.path, cause, DOWNLOAD_AGAIN)),
        }
    return found


def report(args: argparse.Namespace) -> dict[str, Any]:
    resolved = resolve(args.file, args.hf_config_path, args.revision)
    if not args.tokenizer:
        build_tokenizer(resolved.model)
    elif other := check_tokenizer(resolved.model, args.tokenizer):
        build_tokenizer(other)
    faults = map(template_fault, template_files(resolved.model).values())
    fault = next(filter(None, faults), None)
    plan = resolved.plan
    return {
        "ok": True,
        "files": list(plan.files),
        "tensor_count": len(resolved.model.tensors),
        "skipped_tensors": {
            reason: len(names) for reason, names in plan.skipped.items()
        },
        "skipped_keys": {
            key: skip.reason for key, skip in resolved.config.skipped_keys.items()
        },
        "mtp": f"no: {plan.draft_fault}" if plan.draft_fault else "yes",
        "assumed": resolved.config.assumptions(),
        **({"chat": f"no: the chat template {fault}"} if fault else {}),
    } | (_scan(resolved.model) if args.deep else {})
