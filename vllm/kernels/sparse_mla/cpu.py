# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bindings to the C++ kernels for sparse latent attention.

csrc/cpu/api.h says what each computes, and gives the order of its arguments. A tensor
without a stated type is float32, float16 or bfloat16. Last axes are dense.
"""

import torch

from vllm.kernels.common import native
from vllm.kernels.common.native import array, call, pointer
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.key_transform import KeyTransform


def _describe(context: Context) -> native.Context:
    return native.Context(
        requests=pointer(context.requests, torch.int32),
        lengths=pointer(context.lengths, torch.int32),
        block_table=pointer(context.block_table, torch.int32),
        block_table_stride=context.block_table.stride(0),
    )


def store(
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    slots: torch.Tensor,  # int64 [num_tokens]
    parts: list[torch.Tensor],  # each [num_tokens, part of the width]
) -> None:
    column = 0
    for part in parts:
        call(
            "cache_store",
            array(part),
            pointer(slots, torch.int64),
            array(cache),
            column,
        )
        column += part.shape[1]


def store_fp8(
    cache: torch.Tensor,  # uint8 [num_blocks, block_size, Fp8Row.nbytes]
    slots: torch.Tensor,  # int64 [num_tokens]
    latent: torch.Tensor,  # [num_tokens, latent_width]
    rope: torch.Tensor,  # [num_tokens, rope_width]
) -> None:
    call(
        "cache_store_fp8",
        array(latent),
        array(rope),
        pointer(slots, torch.int64),
        array(cache),
    )


def store_keys(
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    slots: torch.Tensor,  # int64 [num_tokens]
    q: torch.Tensor,  # [num_tokens, num_heads, width]
    k: torch.Tensor,  # [num_tokens, width]
    transform: KeyTransform,
    out: torch.Tensor,  # as q
) -> None:
    call(
        "index_store",
        array(q),
        array(k),
        pointer(transform.positions, torch.int64),
        array(transform.cos_sin),
        pointer(transform.weight, torch.float32),
        pointer(transform.bias, torch.float32),
        float(transform.eps),
        transform.interleaved,
        pointer(slots, torch.int64),
        array(cache),
        array(out),
        torch.get_num_threads(),
    )


def score(
    q: torch.Tensor,  # [num_tokens, num_heads, width]
    weights: torch.Tensor,  # [num_tokens, num_heads]
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    context: Context,
    top_k: int,
    scores: torch.Tensor,  # float32 [num_tokens, at least the longest context]
) -> None:
    call(
        "index_scores",
        array(q),
        array(weights),
        array(cache),
        _describe(context),
        top_k,
        array(scores),
        torch.get_num_threads(),
    )


def top_k(
    scores: torch.Tensor,  # float32 [num_tokens, at least the longest context]
    lengths: torch.Tensor,  # int32 [num_tokens]: how many of a token's scores count
    selected: torch.Tensor,  # int32 [num_tokens, top_k]
) -> None:
    call(
        "index_top_k",
        array(scores),
        pointer(lengths, torch.int32),
        selected.shape[1],
        pointer(selected, torch.int32),
        selected.stride(0),
        torch.get_num_threads(),
    )


def attend(
    q_latent: torch.Tensor,  # [num_tokens, num_heads, latent_width]
    q_rope: torch.Tensor,  # [num_tokens, num_heads, rope_width]
    cache: torch.Tensor,  # [num_blocks, block_size, both widths], or uint8 fp8 rows
    context: Context,
    selected: torch.Tensor | None,  # int32 [num_tokens, top_k], padded with -1
    scale: float,
    out: torch.Tensor,  # as q_latent
    log_sums: torch.Tensor | None = None,  # float32 [num_tokens, num_heads]
) -> None:
    selected_ptr, selected_stride, top_k = None, 0, 0
    if selected is not None:
        selected_ptr = pointer(selected, torch.int32)
        selected_stride, top_k = selected.stride(0), selected.shape[1]
    call(
        "latent_attention",
        array(q_latent),
        array(q_rope),
        array(cache),
        _describe(context),
        selected_ptr,
        selected_stride,
        top_k,
        float(scale),
        array(out),
        None if log_sums is None else pointer(log_sums, torch.float32),
        torch.get_num_threads(),
    )
