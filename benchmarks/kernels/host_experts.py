# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A layer of GLM-5's routed experts on this CPU, beside llama.cpp's and a plain read.

The three take turns, on weights that are in no cache. llama.cpp counts with the fastest
of its layouts, and its results must agree with ours.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.kernels.ggml_experts import Peer
from vllm.kernels.common.kernel_set import describe
from vllm.kernels.common.model_shape import GLM_5
from vllm.kernels.gguf import cpu, ops, reference
from vllm.kernels.gguf.panels import PackedWeight, pack_into
from vllm.utils.gguf_formats import BY_NAME, Format

FORMATS = "Q4_K", "Q5_K", "Q2_K", "Q3_K", "IQ2_XXS", "IQ3_XXS", "IQ1_S"
_HIDDEN, _WIDTH, _ROUTES = GLM_5.hidden, GLM_5.expert_width, GLM_5.routes
_SHAPES = (_WIDTH, _HIDDEN), (_WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
_DISAGREEMENT = 0.05  # both round their inputs to bytes, in different groups

_Layer = Callable[[torch.Tensor], torch.Tensor]
"""From ids to results."""


def _packed(raw: torch.Tensor, format: Format, shape: tuple[int, int]) -> PackedWeight:
    data = torch.empty(len(raw), *format.packed_shape(*shape), dtype=torch.uint8)
    cpu.prefer_huge_pages(data)
    for panels, matrix in zip(data, raw, strict=True):
        pack_into(panels, matrix, format)
    return PackedWeight(data, format, *shape)


def _seconds(calls: Sequence[Callable[[], object]]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def _check(ours: _Layer, theirs: _Layer, ids: torch.Tensor) -> None:
    expected = theirs(ids).sum(1)
    if not (error := (ours(ids) - expected).norm() / expected.norm()) < _DISAGREEMENT:
        raise SystemExit(f"Our results differ from llama.cpp's by {error:.0%}.")


def measure(format: Format, peer: Peer, args: argparse.Namespace) -> str:
    """A row of the table."""
    stacks = [
        reference.random_blocks(format, *shape).repeat(args.experts, 1, 1)
        for shape in _SHAPES
    ]
    gate, up, down = map(_packed, stacks, [format] * 3, _SHAPES)
    x, scales = torch.randn(args.tokens, _HIDDEN), torch.ones(args.tokens, _ROUTES)
    ours = functools.partial(ops.moe, x, gate, up, down, scales=scales)
    found = (peer.experts(each, format.id, stacks, x, _ROUTES) for each in peer.layouts)
    theirs = list(filter(None, found))
    # Between them, the calls of a round take every expert equally often.
    order = torch.randperm(args.experts, dtype=torch.int32).repeat(args.tokens)
    batches = order.view(-1, args.tokens, _ROUTES)
    for layer in theirs:
        _check(ours, layer, batches[0])
    reads = [weight.data.view(torch.float32).sum for weight in (gate, up, down)]
    layers: list[_Layer] = [ours, *theirs]
    runs = [[functools.partial(layer, ids) for ids in batches] for layer in layers]
    rounds = [[_seconds(reads), *map(_seconds, runs)] for _ in range(args.rounds)]
    peer.free()

    read, own, *others = zip(*rounds, strict=True)
    best = min(others, key=statistics.median)
    rate = sum(stack.nbytes for stack in stacks) / 1e9
    if args.tokens > 1:
        rate = len(batches) * args.tokens
    cells = [f"{rate / statistics.median(times):.1f}" for times in (own, best)]
    ratios = sorted(a / b for a, b in zip(best, own, strict=True))
    cells += [f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"]
    if args.tokens == 1:
        share = statistics.median(a / b for a, b in zip(read, own, strict=True))
        cells += [f"{rate / statistics.median(read):.1f}", f"{share:.0%}"]
    return f"| {' | '.join([format.name, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("formats", nargs="*", default=FORMATS, metavar="TYPE")
    add("--tokens", type=int, default=1)
    add("--experts", type=int, default=64, help="more than the caches hold")
    add("--rounds", type=int, default=15)
    add("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    if unknown := set(args.formats) - set(BY_NAME):
        parser.error(f"{min(unknown)} is none of {', '.join(BY_NAME)}")
    if args.experts % _ROUTES or min(args.experts, args.tokens, args.rounds) < 1:
        parser.error(f"counts are positive, and --experts a multiple of {_ROUTES}")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    peer = Peer(args.threads)
    unit = "GB/s" if args.tokens == 1 else "tokens/s"
    columns = ["Type", f"Ours, {unit}", "llama.cpp", "Ratio, and its range"]
    columns += ["Plain read", "Ours, as a share of it"] * (args.tokens == 1)
    print(f"{describe(torch.device('cpu'))}; medians of {args.rounds} rounds\n")
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for name in args.formats:
        print(measure(BY_NAME[name], peer, args), flush=True)


if __name__ == "__main__":
    main()
