# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Collects a model's fused blocks, and arranges them into the autotuner's workloads."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.autotune_workload import (
    Block,
    Deployment,
    LayerWorkload,
    OperationBlock,
)
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.operation import Operation
from vllm.kernels.fused.autotune_blocks import AttentionBlock, MoeBlock
from vllm.kernels.fused.moe_self_test import MoeShape
from vllm.kernels.fused.samples import AttentionShape, CacheShape
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.matmul_by_head import MatmulByHead
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import Shape

MAX_CONTEXT_LENGTH = 8192
"""Of the timed requests. It exceeds the indexer's top-k, so that the indexer runs."""

# QKV and the output projection in GQA; gate and up, and down, in a dense MLP.
_GEMMS_PER_BLOCK = 2


class FusedBlocks(NamedTuple):
    """The number of layers that have each block."""

    attention: Counter[AttentionBlock]
    moe: Counter[MoeBlock]


_registered = FusedBlocks(Counter(), Counter())


def register_attention(shape: AttentionShape, cache: CacheShape) -> None:
    """Call once for each layer that uses the fused attention block."""
    _registered.attention[AttentionBlock(shape, cache)] += 1


def register_moe(shape: MoeShape) -> None:
    """Call once for each layer that uses the fused MoE block."""
    _registered.moe[MoeBlock(shape)] += 1


def pop_registered_blocks() -> FusedBlocks:
    """Without those that a self-test has disabled since they were registered."""
    blocks = FusedBlocks(Counter(), Counter())
    if KernelGroup.FUSED_LAYER not in STATUS.disabled:
        blocks.attention.update(_registered.attention)
    if KernelGroup.FUSED_MOE not in STATUS.disabled:
        blocks.moe.update(_registered.moe)
    for counter in _registered:
        counter.clear()
    return blocks


def run_self_tests(blocks: FusedBlocks, batch: Batch) -> None:
    """Tests the most common block of each type. A failure disables that type."""
    for counter in blocks:
        for block, _ in counter.most_common(1):
            block.run_self_test(batch)


def _find_shapes(nested: object) -> Iterator[Shape]:
    if isinstance(nested, Shape):
        yield nested
    elif isinstance(nested, tuple):
        for each in nested:
            yield from _find_shapes(each)


def _list_unfused(
    blocks: FusedBlocks, operations: Counter[Operation]
) -> list[tuple[OperationBlock, int]]:
    """The operations that run on the decode kernels outside every fused block."""
    fused_shapes = {
        shape
        for counter in blocks
        for block in counter
        for shape in _find_shapes(block.shape)
    }
    unfused = []
    for operation, count in operations.most_common():
        shapes = set(_find_shapes(tuple(vars(operation).values())))
        if (
            isinstance(operation, Matmul | Moe)
            and not shapes <= fused_shapes
            and all(map(cuda.is_readable, shapes))  # type: ignore[arg-type]
        ):
            unfused.append((OperationBlock(operation), count))
    return unfused


def make_workloads(
    blocks: FusedBlocks, operations: Counter[Operation], deployment: Deployment
) -> list[LayerWorkload]:
    """The first is the most common layer. Each other block is in one of the rest.

    `operations` counts those of the model's packed weights.
    """
    x = torch.empty(0, dtype=deployment.dtype, device=deployment.device)
    if not cuda_library.takes(x) or KernelGroup.DECODE_GEMM in STATUS.disabled:
        return []
    unfused = _list_unfused(blocks, operations)
    columns: list[list[tuple[Block, int]]] = [
        list(counter.most_common()) for counter in blocks if counter
    ]
    main = [column[0] for column in columns]
    if not blocks.moe:  # the experts, or else a dense MLP
        experts = [each for each in unfused if isinstance(each[0].operation, Moe)]
        main += experts[:1] or unfused[:_GEMMS_PER_BLOCK]
    if not blocks.attention:
        main += [each for each in unfused if each not in main][:_GEMMS_PER_BLOCK]
    layers = [main] if main else []
    for row in itertools.zip_longest(*(column[1:] for column in columns)):
        # Where the other block has no further shape, its most common one fills in.
        layers.append([b or (c[0][0], 0) for b, c in zip(row, columns, strict=True)])
    layers += [[each] for each in unfused if each not in main]
    # Prefill cannot be timed without a sharded cache's collectives, and unfused MLA
    # changes kernels at the crossover too, but is no block here.
    has_mla = any(isinstance(operation, MatmulByHead) for operation in operations)
    is_sharded = any(block.cache.ranks > 1 for block in blocks.attention)
    times_prefill = not is_sharded and bool(blocks.attention or not has_mla)
    return [
        LayerWorkload(
            tuple(block for block, _ in layer),
            max(count for _, count in layer),
            deployment,
            times_prefill,
        )
        for layer in layers
    ]
