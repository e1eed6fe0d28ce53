# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs the start-up autotuner at the shapes of one of GLM-5's TP=8 ranks.

It prints the table that a server logs, and neither reads nor writes the cache. On the
GPU simulator it runs tiny shapes, as a smoke test.
"""

import argparse
import math
from collections import Counter
from dataclasses import replace

import torch

from benchmarks.kernels.layer_stack import get_attention_shape, get_moe_shape
from vllm.kernels.common import cuda_library
from vllm.kernels.common.autotune import autotune
from vllm.kernels.common.autotune_search import TIME_LIMIT_SECONDS
from vllm.kernels.common.autotune_workload import Deployment
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.timing import ALL_REDUCE_US
from vllm.kernels.fused.autotune import MAX_CONTEXT_LENGTH, FusedBlocks, make_workloads
from vllm.kernels.fused.autotune_blocks import AttentionBlock, MoeBlock
from vllm.kernels.fused.samples import CacheShape


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--seconds", type=float, default=TIME_LIMIT_SECONDS, help="the time limit")
    add("--context", type=int, default=MAX_CONTEXT_LENGTH, help="tokens per request")
    add("--fp8-cache", action="store_true", help="use the fp8 KV cache")
    args = parser.parse_args()
    if not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be positive and finite, not {args.seconds}")
    if not 1 <= args.context <= GLM_5_RANK.max_length:
        parser.error(f"--context must be in 1..{GLM_5_RANK.max_length}")
    return args


def main() -> None:
    args = parse_arguments()
    if not torch.cuda.device_count() or cuda_library.library() is None:
        raise SystemExit("This benchmark needs a GPU and the built CUDA kernels.")
    model, context, max_tokens = (
        GLM_5_RANK,
        args.context,
        cuda_library.MAX_DECODE_TOKENS,
    )
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    else:  # the GPU simulator
        device, context, max_tokens = torch.device("cpu"), 64, 1
        model = replace(model, hidden=256, q_lora=256, heads=1, experts=8, top_k=32)
    cache = CacheShape(model.top_k, model.block_size, args.fp8_cache)
    blocks = FusedBlocks(
        Counter({AttentionBlock(get_attention_shape(model), cache): model.layers}),
        Counter({MoeBlock(get_moe_shape(model)): model.expert_layers}),
    )
    deployment = Deployment(torch.bfloat16, device, context, has_all_reduce=True)
    if not (workloads := make_workloads(blocks, Counter(), deployment)):
        raise SystemExit("The CUDA kernels are disabled. Unset VLLM_GGUF_KERNELS.")
    if device.type == "cuda":
        # In a server, the self-test has compiled prefill's Triton kernels by now.
        for num_tokens in (cuda_library.DEFAULT_DECODE_TOKENS, max_tokens):
            if run_prefill := workloads[0].build(num_tokens).prefill:
                run_prefill()
    print(
        f"{torch.cuda.get_device_name()}. Context: {context:,}. A layer's time "
        f"includes two simulated all-reduces of {ALL_REDUCE_US} µs.\n",
        flush=True,
    )
    report = autotune(
        workloads,
        device,
        max_tokens,
        read_cache=False,
        write_cache=False,
        time_limit=args.seconds,
    )
    print(report.format())


if __name__ == "__main__":
    main()
