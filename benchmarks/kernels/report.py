# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tables of each kernel's speed, and what they add up to on a node."""

from collections import defaultdict
from dataclasses import dataclass

from benchmarks.kernels.cases import Rank
from benchmarks.kernels.timing import Limits, seconds_each
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.operation import all_uses

_ALL_REDUCES = 2 * GLM_5_RANK.layers + 1
_COLUMNS = (
    *("Kernel", "µs", "GB/s", "TFLOPS", "Share of the limit"),
    *("Baseline, µs", "Speed-up"),
)


def _untimed_launches() -> int:
    """Upstream's small kernels in a step, with one launch for each operation."""
    uses = (use for use in all_uses(GLM_5_RANK) if use.operation.kernels.triton is None)
    # No declaration covers an MLP's activation, or the sum with the shared expert.
    undeclared = GLM_5_RANK.layers + GLM_5_RANK.expert_layers
    return sum(use.per_step for use in uses) + undeclared


@dataclass(frozen=True)
class Node:
    """What one GPU cannot measure. These are assumptions."""

    all_reduce_us: float = 15
    link_gbps: float = 40
    launch_us: float = 2

    def seconds(self, tokens: int, hidden: int) -> float:
        # In a ring of eight, each rank sends 7/8 of its 16-bit activations, twice.
        transfer = 2 * 7 / 8 * tokens * hidden * 2 / (self.link_gbps * 1e9)
        reduces = _ALL_REDUCES * (self.all_reduce_us / 1e6 + transfer)
        return reduces + _untimed_launches() * self.launch_us / 1e6


def measure(rank: Rank, tokens: int, limits: Limits, node: Node) -> None:
    totals: dict[str, float] = defaultdict(float)
    print(f"\n### {tokens} tokens\n\n| {' | '.join(_COLUMNS)} |")
    print("| --- " * len(_COLUMNS) + "|")
    for case in rank.cases(tokens):
        seconds = seconds_each(case.calls, rank.device)
        if case.is_on_gpus:  # the node's costs include the others
            totals[case.name] += seconds * case.per_step
        rate, flops = case.nbytes / seconds, case.flops / seconds
        share, limit = max(
            (rate / limits.bytes_per_second, "copy"), (flops / limits.flops, "matmul")
        )
        cells = [case.name, f"{seconds * 1e6:.1f}", f"{rate / 1e9:.1f}"]
        cells += [f"{flops / 1e12:.2f}", f"{share:.0%} of {limit}", "", ""]
        if case.baseline:
            other = seconds_each(case.baseline, rank.device)
            cells[-2:] = f"{other * 1e6:.1f}", f"{other / seconds:.2f}×"
        print("|", " | ".join(cells), "|", flush=True)
    kernels = sum(totals.values())
    step = kernels + node.seconds(tokens, rank.hidden)
    print(
        f"\nThese kernels take {kernels * 1e3:.2f} ms of a step. "
        f"Projection for the node: {tokens / step:,.0f} tokens/s, "
        f"with {totals['indexer'] / step:.0%} of a step in the indexer."
    )


def bound(rank: Rank, tokens: int, limits: Limits, node: Node) -> None:
    """What no kernel can beat. Nothing is run."""
    nbytes, seconds = 0, 0.0
    for case in rank.cases(tokens):
        nbytes += case.nbytes * case.per_step
        least = max(case.nbytes / limits.bytes_per_second, case.flops / limits.flops)
        seconds += least * case.per_step
    step = seconds + node.seconds(tokens, rank.hidden)
    print(
        f"{tokens} tokens: {nbytes / 1e9:.2f} GB a step. Estimated bound: "
        f"{tokens / seconds:,.0f} tokens/s, or {tokens / step:,.0f} "
        "with the node's costs."
    )
