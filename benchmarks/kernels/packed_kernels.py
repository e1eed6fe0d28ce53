# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The packed matmul at one of GLM-5's shapes, beside a plain read of the same memory.

Runs on a GPU if there is one. Each repeat uses another copy of the weight, so none is
found in a cache.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence

import torch

from vllm.kernels.common.kernel_set import describe
from vllm.kernels.common.model_shape import GLM_5
from vllm.kernels.gguf import ops, reference
from vllm.kernels.gguf.panels import pack
from vllm.utils.gguf_formats import BY_NAME

ROWS, COLUMNS = GLM_5.q_lora, GLM_5.hidden
WORKING_SET = 512 << 20


def seconds_each(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The best of three passes, after one that warms up."""
    passes = []
    for _ in range(4):
        start = time.perf_counter()
        for call in calls:
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        passes.append(time.perf_counter() - start)
    return min(passes[1:]) / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(BY_NAME))
    parser.add_argument("--tokens", type=int, default=512, help="for the tiled path")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    memory = torch.ones(WORKING_SET // 4, device=device)
    read_rate = WORKING_SET / seconds_each([memory.sum], device) / 1e9
    print(f"{describe(device)}; torch.sum reads {read_rate:.1f} GB/s")
    for name in args.formats:
        raw = reference.random_blocks(BY_NAME[name], ROWS, COLUMNS).to(device)
        copies = [pack(raw, BY_NAME[name]) for _ in range(WORKING_SET // raw.numel())]
        x = torch.randn(args.tokens, COLUMNS, dtype=torch.bfloat16, device=device)
        one = seconds_each(
            [functools.partial(ops.matmul, x[:1], [w]) for w in copies], device
        )
        many = seconds_each(
            [functools.partial(ops.matmul, x, [w]) for w in copies[:2]], device
        )
        print(
            f"{name:5} 1 token: {raw.numel() / one / 1e9:6.1f} GB/s   "
            f"{args.tokens} tokens: {2 * x.numel() * ROWS / many / 1e9:7.0f} GFLOPS"
        )


if __name__ == "__main__":
    main()
