# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a model's cache can be divided among ranks, and into which blocks."""

from typing import Any

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import Layout

_FLAG = "--decode-context-parallel-size"
_WHOLE_BLOCK = 64


def default_block_size(ranks: int) -> int:
    """On one rank. A cached prefix is found in steps of a block from each of them.

    So they divide vLLM's block too. A power of two keeps the kernels' divisions cheap.
    """
    return max(1, _WHOLE_BLOCK >> (ranks - 1).bit_length())


def check_context_parallel(source: str, config: dict[str, Any], layout: Layout) -> None:
    size, ranks = layout.context_parallel, layout.tensor_parallel
    if size > 1 and "index_topk" not in config:
        cause = "its context cannot be divided among ranks without sparse attention"
        raise GGUFError(source, cause, f"Drop {_FLAG}")
    if ranks % size:
        cause = f"{_FLAG} {size} does not divide tensor parallel size {ranks}"
        working = ", ".join(str(n) for n in range(1, ranks + 1) if not ranks % n)
        raise GGUFError(source, cause, f"These sizes work: {working}")
