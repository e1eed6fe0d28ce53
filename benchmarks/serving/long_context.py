# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How decode time and memory grow with the context, beside the indexer's scan alone.

One prompt grows through the prefix cache, so each token is prefilled once.
"""

import argparse
import random
import statistics

import torch

from benchmarks.kernels.timing import seconds_each
from benchmarks.serving.comparison.ours import arrivals, peak_bytes
from tools.check.server import serve
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.context import Context
from vllm.transformers_utils.gguf.planning.footprint import Layout, footprints
from vllm.transformers_utils.gguf.resolve import resolve

_TOKENS, _ROUNDS, _BLOCK = 12, 25, 16


def _scan_seconds(heads: int, width: int, top_k: int, length: int) -> float:
    blocks = -(-length // _BLOCK)
    cache = torch.randn(blocks, _BLOCK, width, dtype=torch.bfloat16)
    q, selected = torch.randn(1, heads, width).to(cache), torch.empty(1, top_k).int()
    lengths, table = torch.tensor([length]).int(), torch.arange(blocks).int()[None]
    context = Context(
        requests=torch.zeros_like(lengths),
        lengths=lengths,
        block_table=table,
        max_length=length,
    )

    def scan() -> torch.Tensor:
        ops.select(q, q[..., 0], cache, context, selected)
        return selected

    return seconds_each([scan] * 16, cache.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF reference with an indexer")
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 8192, 20480])
    args = parser.parse_args()
    resolved, contexts = resolve(args.model), sorted(args.contexts)
    config = resolved.config.values
    if "index_topk" not in config or torch.cuda.is_available():
        parser.error("this measures a model with an indexer, on a CPU")
    indexer = config["index_n_heads"], config["index_head_dim"], config["index_topk"]
    layers = config["index_topk_pattern"].count("F")
    (footprint,) = footprints(resolved.plan, config, Layout())
    prompt = [random.randrange(config["vocab_size"]) for _ in range(contexts[-1])]

    longest = contexts[-1] + _TOKENS + 1
    options = ["--max-model-len", longest, "--block-size", _BLOCK]
    options += ["--num-gpu-blocks-override", longest // _BLOCK + 64]
    peaks, steps = {}, {length: list[float]() for length in contexts}
    with serve(args.model, *options) as server:
        for length in contexts:
            arrivals(server, [prompt[:length]], 1)
            peaks[length] = peak_bytes(server)
        # The contexts take turns, so that a change in the machine's speed hits all.
        for _ in range(_ROUNDS):
            for length in contexts:
                (times,) = arrivals(server, [prompt[:length]], 1 + _TOKENS)
                steps[length].append((times[-1] - times[0]) / _TOKENS)

    print("| Context | Decode, ms | Scan alone, ms | Peak memory, MB | Its cache, MB |")
    print("| --- " * 5 + "|")
    for length in contexts:
        step, scan = statistics.median(steps[length]), _scan_seconds(*indexer, length)
        cached = length * footprint.cache_bytes_per_token
        print(
            f"| {length:,} | {step * 1e3:.1f} | {layers * scan * 1e3:.1f} | "
            f"{peaks[length] / 1e6:,.0f} | {cached / 1e6:,.0f} |"
        )


if __name__ == "__main__":
    main()
