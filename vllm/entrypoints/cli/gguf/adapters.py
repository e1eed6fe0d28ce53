# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks the adapters of `--lora-modules` before the model's weights are read."""

import argparse

from vllm.config import LoRAConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.gguf.admission import base_of, not_enabled
from vllm.transformers_utils.gguf import is_gguf_model
from vllm.transformers_utils.gguf.adapters.loading import load


def check_lora_modules(args: argparse.Namespace, reference: str) -> None:
    named = argparse.Namespace(**vars(args) | {"model": reference})
    engine = AsyncEngineArgs.from_cli_args(named)
    model = engine.create_model_config()
    if not is_gguf_model(model):
        return
    if not engine.enable_lora:
        raise not_enabled(args.lora_modules[0].path)
    options = LoRAConfig(
        max_lora_rank=engine.max_lora_rank,
        lora_dtype=engine.lora_dtype,
        target_modules=engine.lora_target_modules,
        enable_embedding_modules=engine.enable_lora_embedding_modules,
    )
    options.verify_with_model_config(model)
    base = base_of(model, options)
    for module in args.lora_modules:
        load(module.path, base)
