# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The parameters and constants of the attention kernels, as csrc/cuda declares them.

The sources there explain each field. One that is left out is zero or null.
"""

import enum
from ctypes import c_float, c_int, c_uint32, c_void_p
from typing import Any

import torch

from vllm.kernels.common.cuda_library import alike, struct
from vllm.kernels.common.native import pointer
from vllm.kernels.gguf.cuda_structs import Activations, Rope
from vllm.kernels.sparse_mla.context import Context

RADIX_BINS = 4096
TOPK_TILE_SIZE = 4096
STAGE_ROWS = 16


class SplitMode(enum.IntEnum):
    UNIFORM = 0
    PROPORTIONAL = 1
    DCP = 2


PagedKvCache = struct(
    "PagedKvCache",
    **alike(c_void_p, "data requests seq_lens block_tables"),
    num_tokens=c_int,
    **alike(c_uint32, "block_table_stride block_size block_stride row_stride"),
    **alike(c_uint32, "div_multiplier div_shift"),
)
ScoreParams = struct(
    "ScoreParams",
    cache=PagedKvCache,
    **alike(c_void_p, "queries head_weights new_slots"),
    rope=Rope,
    **alike(c_void_p, "logits histograms"),
    **alike(c_int, "logits_stride num_heads head_dim is_float16 num_new_slots"),
    **alike(c_int, "skipped_len target_splits prefetch_l2 launches_dependents_early"),
)
TopkParams = struct(
    "TopkParams",
    **alike(c_void_p, "seq_lens logits histograms bitmaps candidates counters"),
    **alike(c_void_p, "topk_indices topk_logits"),
    **alike(c_int, "logits_stride max_candidates output_stride top_k"),
    **alike(c_int, "num_tokens blocks_per_token"),
)
AttentionPartials = struct(
    "AttentionPartials",
    records=c_void_p,
    **alike(c_int, "record_size num_tokens num_heads num_splits max_rows mode"),
)
AttendParams = struct(
    "AttendParams",
    cache=PagedKvCache,
    partials=AttentionPartials,
    **alike(c_void_p, "q_nope q_pe topk_indices topk_counts"),
    rope=Rope,
    **alike(c_int, "query_stride q_head_dim indices_stride splits_per_rank"),
    **alike(c_int, "num_head_blocks num_stages has_pending_indices"),
    **alike(c_int, "is_float16 is_fp8"),
    sm_scale=c_float,
)
MergeParams = struct(
    "MergeParams",
    partials=AttentionPartials,
    seq_lens=c_void_p,
    **alike(c_int, "num_seq_lens log2_warps_per_chunk"),
    output=Activations,
)


def describe_cache(rows: torch.Tensor, context: Context) -> Any:
    """The PagedKvCache of `rows`, which is [num_blocks, block_size, a row]."""
    block_size = rows.shape[1]
    div_shift = 31 + (block_size - 1).bit_length()
    block_stride, row_stride = (rows.stride(i) * rows.element_size() for i in (0, 1))
    if max(block_stride, block_size * row_stride) >= 1 << 32:
        raise ValueError(f"KV cache strides {rows.stride()} must be under 4 GiB.")
    return PagedKvCache(
        data=rows.data_ptr(),
        requests=pointer(context.requests, torch.int32),
        seq_lens=pointer(context.lengths, torch.int32),
        block_tables=pointer(context.block_table, torch.int32),
        num_tokens=len(context.lengths),
        block_table_stride=context.block_table.stride(0),
        block_size=block_size,
        block_stride=block_stride,
        row_stride=row_stride,
        div_multiplier=-(-(1 << div_shift) // block_size),
        div_shift=div_shift,
    )
