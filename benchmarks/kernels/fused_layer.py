# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times the fused decode layer of one of GLM-5's TP=8 ranks, beside its floor.

For each case it prints the time per layer under each L2 prefetch setting, and then by
kernel without prefetch. On the GPU simulator it runs tiny shapes, as a smoke test.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks.kernels.cases import Rank
from benchmarks.kernels.floor import Floor
from benchmarks.kernels.layer_stack import LayerKernel, LayerStack
from benchmarks.kernels.timing import cold_bytes
from benchmarks.profiling import KernelTime, format_step_profile, profile_kernels
from vllm.kernels.common import cuda_library, tuning
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.timing import (
    ALL_REDUCE_US,
    capture_graph,
    make_simulated_all_reduce,
    time_graph,
)
from vllm.kernels.gguf.cuda_plan import L2_PREFETCH_NEXT

DEFAULT_CASES = ((1, 2048), (1, 32_768), (3, 2048), (32, 2048), (128, 2048))
_PREFETCH_SETTINGS: dict[str, dict[str, bool]] = {
    "Off (default)": {},
    "Later kernels' weights": {L2_PREFETCH_NEXT: True},
}
_PASSES_PER_GRAPH = 4
_READ_BUFFER_BYTES = 2 << 30


def compute_kernel_medians(
    kernels: Sequence[LayerKernel], times: Sequence[KernelTime], num_layers: int
) -> list[float] | None:
    """Each kernel's median time per layer in µs, including the idle time before it.

    The first layer is excluded as warm-up. Returns None unless `times` has the launches
    of `num_layers` layers.
    """
    names = [kernel.name for kernel in kernels]
    score_index = names.index("score")
    layers_us: list[list[float]] = []
    index = len(names) - 1
    for time in times:
        # A large batch repeats score and top-k, and has a launch of its own for k_b.
        if "score" in time.name:
            index = score_index
        elif index - score_index in (0, 1) and "attend" not in time.name:
            index = score_index + 1
        elif names[index := (index + 1) % len(names)] not in time.name:
            return None
        if index == 0:
            layers_us.append([0.0] * len(names))
        if layers_us:
            layers_us[-1][index] += time.idle_us + time.exclusive_us
    if len(layers_us) != num_layers or index != len(names) - 1:
        return None
    return [statistics.median(column) for column in zip(*layers_us[1:], strict=True)]


def format_kernel_table(
    kernels: Sequence[LayerKernel], medians_us: Sequence[float] | None, floor: Floor
) -> str:
    labels = [f"{kernel.name}: {kernel.role}" for kernel in kernels]
    sizes = [kernel.num_bytes for kernel in kernels]
    floors_us = [floor.compute_us(size) for size in sizes]
    measured = ["-"] * (len(kernels) + 1)
    if medians_us:
        measured = [f"{us:.1f}" for us in (*medians_us, sum(medians_us))]
    lines = ["| Kernel | MB | Floor, µs | Measured, µs |", "| --- " * 4 + "|"]
    for label, size, floor_us, cell in zip(
        [*labels, "All"],
        [*sizes, sum(sizes)],
        [*floors_us, sum(floors_us)],
        measured,
        strict=True,
    ):
        lines.append(f"| {label} | {size / 1e6:.1f} | {floor_us:.1f} | {cell} |")
    return "\n".join(lines)


def report_case(rank: Rank, num_tokens: int, floor: Floor) -> None:
    stack = LayerStack(rank, num_tokens)
    num_passes = _PASSES_PER_GRAPH if rank.device.type == "cuda" else 1
    num_layers = len(stack.layers) * num_passes
    run = functools.partial(stack.run, num_passes)
    all_reduce = make_simulated_all_reduce(rank.device)
    stack.run()  # loads the kernels before any capture
    print(f"\n### Tokens: {num_tokens}, context: {rank.context:,}\n")
    print(f"| L2 prefetch | µs per layer | With two {ALL_REDUCE_US} µs all-reduces |")
    print("| --- | --- | --- |")
    for label, settings in _PREFETCH_SETTINGS.items():
        with tuning.trying(settings):
            graphs = capture_graph(run), capture_graph(lambda: run(all_reduce))
        bare, paused = (time_graph(graph) / num_layers * 1e6 for graph in graphs)
        print(f"| {label} | {bare:.1f} | {paused:.1f} |", flush=True)
    with tuning.trying({}):
        graph = capture_graph(run)
    times = profile_kernels(graph.replay)
    medians_us = compute_kernel_medians(stack.kernels, times, num_layers)
    print(f"\n{format_kernel_table(stack.kernels, medians_us, floor)}", flush=True)
    if medians_us is None:
        print(f"\nThe profile does not match {num_layers} layers. Per layer, by name:")
        print(format_step_profile(times, num_layers), flush=True)


def parse_case(text: str) -> tuple[int, int]:
    max_tokens, max_context = cuda_library.MAX_DECODE_TOKENS, GLM_5_RANK.max_length
    tokens, _, context = text.partition(":")
    if not (
        tokens.isdecimal()
        and context.isdecimal()
        and 1 <= int(tokens) <= max_tokens
        and 1 <= int(context) <= max_context
    ):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be TOKENS:CONTEXT, with TOKENS in 1..{max_tokens} and "
            f"CONTEXT in 1..{max_context}"
        )
    return int(tokens), int(context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = " ".join(f"{tokens}:{context}" for tokens, context in DEFAULT_CASES)
    parser.add_argument(
        "cases",
        nargs="*",
        type=parse_case,
        metavar="TOKENS:CONTEXT",
        help=f"batch size and tokens of context per request (default: {defaults})",
    )
    cases = parser.parse_args().cases
    if not torch.cuda.device_count() or cuda_library.library() is None:
        raise SystemExit("This benchmark needs a GPU and the built CUDA kernels.")
    torch.manual_seed(0)
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        rank, cases = Rank(device, cold_bytes(device)), cases or DEFAULT_CASES
        floor = Floor.measure(device, _READ_BUFFER_BYTES)
    else:  # the GPU simulator
        device, cases = torch.device("cpu"), cases or [(1, 64)]
        rank = Rank(device, 1, hidden=256, q_lora=256, heads=1, experts=8, top_k=32)
        floor = Floor.measure(device, 1 << 20)
    print(
        f"{torch.cuda.get_device_name()}: {floor.launch_us:.2f} µs per launch, "
        f"reads at {floor.read_bytes_per_second / 1e9:,.0f} GB/s.",
        flush=True,
    )
    for num_tokens, context in cases:
        report_case(replace(rank, context=context), num_tokens, floor)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
