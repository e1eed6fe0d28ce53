# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The flags of `plan`. Those that `vllm serve` has too are spelled the same way."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from vllm.entrypoints.cli.gguf.plan.drafts import speculative_config
from vllm.entrypoints.cli.gguf.plan.gpus import KNOWN_GPUS, parse_gpu
from vllm.entrypoints.cli.gguf.plan.options import (
    DTYPE_BYTES,
    SHORT_FLAGS,
    Options,
    long_flag,
)
from vllm.transformers_utils.gguf import GGUFError
from vllm.utils.argparse_utils import (
    EnableDisableAction,
    human_readable_int,
    human_readable_int_or_auto,
)

_AUTO = -1
_MOST_RANKS = 8192
_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512


def _checked(
    parse: Callable[[str], Any], is_valid: Callable[[Any], bool], wanted: str
) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if is_valid(value := parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"give {wanted}")

    return convert


_count = _checked(int, lambda n: n > 0, "a positive whole number")
_size = _checked(human_readable_int, lambda n: n > 0, "a positive number, such as 8K")
_length = _checked(
    human_readable_int_or_auto,
    lambda n: n > 0 or n == _AUTO,
    "a positive number, such as 32k, or auto",
)
_fraction = _checked(float, lambda x: 0 < x <= 1, "a number above 0, and at most 1")
_gib = _checked(float, lambda x: 0 <= x < math.inf, "a number of GiB")
_layers = _checked(
    lambda text: text if text == "auto" else int(text),
    lambda n: n == "auto" or n >= 0,
    "a number of layers, or auto",
)
_object = _checked(json.loads, lambda x: isinstance(x, dict), "a JSON object")


def _add_those_of_serve(group: Any) -> None:
    def add(name: str, *aliases: str, **how: Any) -> None:
        if "action" not in how and "choices" not in how:
            how.setdefault("metavar", "N")
        short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
        group.add_argument(long_flag(name), *short, *aliases, dest=name, **how)

    switch = EnableDisableAction
    add("tensor_parallel_size", type=_count, help="default: all of the GPUs, or 1")
    add("pipeline_parallel_size", type=_count)
    add("data_parallel_size", type=_count)
    add("decode_context_parallel_size", type=_count)
    add("prefill_context_parallel_size", "-pcp", type=_count, help="only 1 works")
    add("enable_expert_parallel", action=switch)
    add("max_model_len", type=_length, help="the context that has to fit, or auto")
    add("gpu_memory_utilization", "--device-memory-utilization", type=_fraction)
    add("hf_config_path", metavar="PATH")
    add("hf_overrides", type=_object, metavar="JSON", help="of the context and RoPE")
    add("speculative_config", "-sc", type=_object, metavar="JSON")
    add("spec_method", metavar="METHOD")
    add("spec_model", metavar="FILE")
    add("spec_tokens", type=_count)
    add("dtype", choices=list(DTYPE_BYTES))
    add("kv_cache_dtype", metavar="TYPE")
    add("kv_cache_memory_bytes", type=_size)
    add("num_gpu_blocks_override", type=_count)
    add("block_size", type=_count)
    add("max_num_seqs", type=_size)
    add("max_num_batched_tokens", type=_size)
    add("performance_mode", choices=["balanced", "interactivity", "throughput"])
    add("enable_chunked_prefill", action=switch)
    add("cpu_offload_gb", type=_gib)
    add("cpu_offload_params", nargs="+", metavar="NAME")
    add("cpu_moe", "-cmoe", action=switch, help="all routed experts in host memory")
    add(
        "n_cpu_moe", "-ncmoe", type=_layers, help="those of the first N layers, or auto"
    )
    add("enforce_eager", action=switch)
    add("enable_dbo", action=switch)
    add("enable_lora", action=switch)
    add("max_loras", type=_count)
    add("max_lora_rank", type=int, choices=_LORA_RANKS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = f"{', '.join(KNOWN_GPUS)}, or GiB. Default: those here"
    add("--gpu", "--gpu-memory", type=parse_gpu, help=kinds)
    add("--gpus", type=_count, metavar="N", help="how many. Default: those here, or 1")
    host = "the host's memory. Default: that here, or with --gpu enough"
    add("--host-memory", type=_gib, metavar="GIB", help=host)
    add("--mtp", type=_count, metavar="TOKENS", help="draft this many tokens with MTP")
    _add_those_of_serve(parser.add_argument_group("as for `vllm serve`"))


def names_a_layout(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in SHORT_FLAGS)


def options_of(args: argparse.Namespace, gpus: int) -> Options:
    if (args.prefill_context_parallel_size or 1) > 1:
        cause = "its context cannot be divided among ranks for prefill"
        raise GGUFError(args.file, cause, "Drop --prefill-context-parallel-size")
    given = {field.name: getattr(args, field.name) for field in fields(Options)}
    given["speculative_config"] = speculative_config(args)
    if args.max_model_len == _AUTO:
        del given["max_model_len"]
    if args.cpu_moe and args.n_cpu_moe:
        cause = "--cpu-moe puts all experts on the host, and --n-cpu-moe only some"
        raise GGUFError(args.file, cause, "Drop one of the two")
    if args.n_cpu_moe == "auto":
        del given["n_cpu_moe"]
    groups = (args.pipeline_parallel_size or 1) * (args.data_parallel_size or 1)
    given["tensor_parallel_size"] = args.tensor_parallel_size or max(1, gpus // groups)
    options = Options(**{name: v for name, v in given.items() if v is not None})
    if (ranks := options.layout.ranks) > _MOST_RANKS:
        cause = f"`plan` cannot count {ranks} GPUs one by one"
        raise GGUFError(args.file, cause, f"Plan for at most {_MOST_RANKS}")
    if args.gpus and ranks > args.gpus:
        cause = f"this layout takes {ranks} GPUs, but --gpus is {args.gpus}"
        raise GGUFError(args.file, cause, "Lower the parallel sizes, or drop --gpus")
    return options
