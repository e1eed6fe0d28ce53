# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The most memory that prefill's operations take on a GPU, besides their results.

Larger work is done in parts. Each frees its memory before the next operation starts.
`vllm gguf plan` counts these, without importing a kernel.
"""

UNPACKED_BYTES = 64 << 20
"""Dense weights in 16 bits. So few stay in L2 until cuBLAS reads them."""
EXPERTS_BYTES = 512 << 20
SCORE_BYTES = 128 << 20
INDEXER_BYTES = SCORE_BYTES * 4 // 3
"""The scores, and the top-k's maxima."""
GATHERED_BYTES = 288 << 20
"""The rows that a step gathers from a cache that ranks divide."""

_ROW_BYTES = 1152  # the widest of a cache
_LEAST_GATHERED_BYTES = 4 << 20
# Its expert and its number, with the second copy of each that sorting takes.
_SORTED_ROUTE_BYTES = 2 * (4 + 8)


def gathered_bytes(tokens: int) -> int:
    """If the contexts of a step have at most so many tokens in all."""
    return min(max(_LEAST_GATHERED_BYTES, _ROW_BYTES * tokens), GATHERED_BYTES)


def divided_cache_bytes(gathered: int, ranks: int) -> int:
    """Both halves of a step send a share and receive all. One puts its rows in order.

    All ranks' queries and results, where the rows stay, take the same room.
    """
    return 2 * (gathered // ranks + gathered) + gathered


def expert_bytes_per_token(hidden: int, width: int, routes: int) -> int:
    """Its sums in float32, and each route's hidden values."""
    return 4 * hidden + routes * (2 * width + _SORTED_ROUTE_BYTES)
