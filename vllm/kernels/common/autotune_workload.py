# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Builds the layers that the autotuner times, from blocks with random weights."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.autotune_search import Runs
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.operation import Operation
from vllm.kernels.common.self_check import own_defaults
from vllm.kernels.common.timing import get_l2_bytes, make_simulated_all_reduce

NUM_LAYERS = 4
"""In one graph, to average out its fixed cost. No two find their weights in L2."""


class BlockRuns(NamedTuple):
    """One block of one layer. Both functions return its output."""

    decode: Callable[[Sequence[Any]], torch.Tensor]
    """Takes the next block's `first_weights`, which it may prefetch into L2."""
    prefill: Callable[[], torch.Tensor]
    first_weights: Sequence[Any] = ()


class Block(Protocol):
    def build(self, batch: Batch) -> list[BlockRuns]:
        """One for each of NUM_LAYERS. `batch.length` is the context length."""


@dataclass(frozen=True)
class OperationBlock:
    """An operation on packed weights that no fused block includes."""

    operation: Operation

    def build(self, batch: Batch) -> list[BlockRuns]:
        operation = self.operation
        operands = operation.operands(batch)
        exceeds_l2 = operation.cost(batch).nbytes > 2 * get_l2_bytes(batch.device)
        copies = [
            operands if exceeds_l2 else operation.elsewhere(operands, index)
            for index in range(NUM_LAYERS)
        ]

        def run(copy: Any, _prefetched: Sequence[Any] = ()) -> torch.Tensor:
            output = operation.run(copy)
            assert isinstance(output, torch.Tensor)
            return output

        runs = (functools.partial(run, copy) for copy in copies)
        return [BlockRuns(each, each) for each in runs]


@dataclass(frozen=True)
class Deployment:
    dtype: torch.dtype
    device: torch.device = field(repr=False)
    context_length: int
    has_all_reduce: bool
    """Whether one follows each block. L2 prefetch can only gain during those."""


@dataclass(frozen=True)
class LayerWorkload:
    """Each block has its own input. If one fed the next, a rounding difference could
    change the routing, and a valid configuration would be dropped.
    """

    blocks: tuple[Block, ...]
    count: int
    deployment: Deployment
    times_prefill: bool = True

    def build(self, num_tokens: int) -> Runs:
        deployment, device = self.deployment, self.deployment.device
        batch = Batch(num_tokens, deployment.dtype, device, deployment.context_length)
        with own_defaults():
            by_block = [block.build(batch) for block in self.blocks]
        sequence = [runs for layer in zip(*by_block, strict=True) for runs in layer]
        successors = [*sequence[1:], sequence[0]]
        all_reduce = None
        if deployment.has_all_reduce:
            all_reduce = make_simulated_all_reduce(device)

        def run(is_decode: bool) -> list[torch.Tensor]:
            outputs = []
            max_tokens = cuda_library.MAX_DECODE_TOKENS if is_decode else 0
            with cuda_library.override_max_decode_tokens(device, max_tokens):
                for runs, successor in zip(sequence, successors, strict=True):
                    prefetched = successor.first_weights
                    outputs.append(
                        runs.decode(prefetched) if is_decode else runs.prefill()
                    )
                    del outputs[: -len(self.blocks)]  # keeps the last layer's
                    if all_reduce:
                        all_reduce()
            return outputs

        prefill = (
            functools.partial(run, is_decode=False) if self.times_prefill else None
        )
        return Runs(functools.partial(run, is_decode=True), prefill, NUM_LAYERS)
