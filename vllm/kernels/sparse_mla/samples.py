# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Random contexts in a paged cache, on which the operations that read one are tried."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.sparse_mla.context import Context

PER_TOKEN = ("requests", "lengths", "arrivals")
_BASELINE_TOKENS = 64


def count_blocks(batch: Batch, block_size: int, row_bytes: int) -> int:
    """Of a cache for this batch."""
    return -(-max(batch.length, batch.cache_bytes // row_bytes) // block_size)


def random_context(batch: Batch, blocks: int, block_size: int) -> dict[str, Any]:
    """The fields of a `Context`. Requests see the same blocks in different orders."""
    tokens, table = (batch.tokens,), (batch.requests, -(-batch.length // block_size))

    def requests() -> torch.Tensor:
        return torch.arange(batch.tokens) % batch.requests

    def block_table() -> torch.Tensor:
        return torch.stack(
            [torch.randperm(blocks)[: table[1]] for _ in range(table[0])]
        )

    return {
        "requests": batch.computed(tokens, torch.int32, requests),
        "lengths": batch.computed(tokens, torch.int32, batch.lengths),
        "block_table": batch.computed(table, torch.int32, block_table),
        "max_length": batch.length,
        "arrivals": batch.zeros(*tokens, dtype=torch.int32),
    }


def context_of(given: Operands) -> Context:
    return Context._make(getattr(given, field) for field in Context._fields)


def in_other_blocks(given: Operands, copy: int) -> Operands:
    return given.but(block_table=(given.block_table + copy) % len(given.cache))


def baseline_parts(batch: Batch) -> Iterator[slice]:
    """A few tokens at a time, which bounds what a baseline gathers."""
    for first in range(0, batch.tokens, _BASELINE_TOKENS):
        yield slice(first, first + _BASELINE_TOKENS)
