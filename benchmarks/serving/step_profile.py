# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Where a CPU's decode and prefill spend their time: in each kernel, and outside them.

The engine runs in this process, without a server.
"""

import argparse
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable
from ctypes import CDLL
from typing import Any
from unittest import mock

import torch

from tools.check.server import LOOPBACK
from vllm import LLM, SamplingParams
from vllm.kernels.common import native
from vllm.utils.gguf_formats import FORMATS

_PRODUCTS = ("packed_matmul", "packed_moe")


class Stopwatch:
    """Stands in for the kernels' library, and times each call."""

    def __init__(self, library: CDLL) -> None:
        self.library = library
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def __getattr__(self, name: str) -> Callable[..., int]:
        def timed(*arguments: Any) -> int:
            start = time.perf_counter()
            status = getattr(self.library, name)(*arguments)
            spent = time.perf_counter() - start
            weights = arguments[1] if name in _PRODUCTS else ()
            formats = dict.fromkeys(FORMATS[weight.format].name for weight in weights)
            self.seconds[" ".join((name, *formats))] += spent
            return status

        return timed


def _report(title: str, tokens: int, generate: Callable[[], object]) -> None:
    watch = Stopwatch(native.library(native.level()))
    with mock.patch.object(native, "library", lambda level: watch):
        start = time.perf_counter()
        generate()
        total = time.perf_counter() - start
    outside = "Outside the kernels", total - sum(watch.seconds.values())
    kernels = sorted(watch.seconds.items(), key=lambda item: -item[1])
    print(f"\n| {title} | ms per token | Share |\n| --- | --- | --- |")
    for name, seconds in (*kernels, outside, ("All", total)):
        print(f"| {name} | {seconds / tokens * 1e3:.2f} | {seconds / total:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF reference")
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode")
    args = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this measures a CPU. For a GPU, see benchmarks.kernels")
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    context = args.prompt + args.tokens
    llm = LLM(args.model, max_model_len=context, use_tqdm_on_load=False)
    ids = random.choices(range(llm.model_config.get_vocab_size()), k=args.prompt)

    def generate(prompt: list[int], tokens: int) -> Callable[[], object]:
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True)
        return lambda: llm.generate(
            {"prompt_token_ids": prompt}, sampling, use_tqdm=False
        )

    generate([1], 4)()
    _report("Decode", args.tokens, generate([1], args.tokens))
    _report(f"Prefill of {args.prompt:,} tokens", args.prompt, generate(ids, 1))
    # The prefix cache holds this prompt but for one token, so the time is all decode.
    block = llm.llm_engine.vllm_config.cache_config.block_size
    cached = ids[: (args.prompt - 1) // block * block + 1]
    _report("Decode after it", args.tokens, generate(cached, args.tokens))


if __name__ == "__main__":
    main()
