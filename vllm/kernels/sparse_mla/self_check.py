# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The start-up check of the operations that attention and the indexer call."""

import torch

from vllm.kernels.common.self_check import check
from vllm.kernels.sparse_mla.operations.attend import Attend
from vllm.kernels.sparse_mla.operations.merge_top_k import MergeTopK
from vllm.kernels.sparse_mla.operations.own_rows import OwnRows
from vllm.kernels.sparse_mla.operations.select import Select
from vllm.kernels.sparse_mla.operations.store import Store, StoreFp8
from vllm.kernels.sparse_mla.operations.store_keys import StoreKeys
from vllm.kernels.sparse_mla.shard import EXCHANGED_TOKENS


def check_attention(
    heads: int,
    latent: int,
    rope: int,
    top_k: int,
    block_size: int,
    dtype: torch.dtype,
    fp8_row_bytes: int | None,
    device: torch.device,
    batches: tuple[int, ...] = (1, 32, 300),
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """`batches` are token counts. With a `top_k` of 0, attention is dense.

    `ranks` divide the cache.
    """
    rows = latent, rope, block_size
    for operation in (
        StoreFp8(*rows, fp8_row_bytes) if fp8_row_bytes else Store(*rows),
        Attend(heads, latent, rope, top_k, block_size, fp8_row_bytes),
    ):
        check(operation, dtype, device, batches)
    if ranks > 1:
        shared = Attend(
            heads * ranks, latent, rope, top_k, block_size, fp8_row_bytes, ranks
        )
        check(shared, dtype, device, tuple(n for n in batches if n <= EXCHANGED_TOKENS))
        check(OwnRows(rank, ranks, top_k), dtype, device, (OwnRows.kinds,))


def check_indexer(
    heads: int,
    width: int,
    rope: int,
    interleaved: bool,
    top_k: int,
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    batches: tuple[int, ...] = (1, Select.kinds),
    ranks: int = 1,
) -> None:
    """`batches` are token counts, and `ranks` divide the cache."""
    for operation in (
        StoreKeys(heads, width, rope, interleaved, block_size),
        Select(heads, width, top_k, block_size),
    ):
        check(operation, dtype, device, batches)
    if ranks > 1:
        own = Select(heads, width, top_k, block_size, with_scores=True)
        check(own, dtype, device, tuple(n for n in batches if n <= EXCHANGED_TOKENS))
        check(MergeTopK(ranks, top_k), dtype, device, (MergeTopK.kinds,))
