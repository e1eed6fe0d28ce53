# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The operations of sparse latent attention, on whichever kernel set is in use."""

from vllm.kernels.sparse_mla.operations.attend import attend
from vllm.kernels.sparse_mla.operations.merge_top_k import merge_top_k
from vllm.kernels.sparse_mla.operations.own_rows import own_rows
from vllm.kernels.sparse_mla.operations.select import select
from vllm.kernels.sparse_mla.operations.store import store
from vllm.kernels.sparse_mla.operations.store_keys import store_keys
from vllm.utils.kernel_scratch import SCORE_BYTES

__all__ = [
    "SCORE_BYTES",
    "attend",
    "merge_top_k",
    "own_rows",
    "select",
    "store",
    "store_keys",
]
