# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bindings to the CUDA kernels of sparse attention, for many tokens.

The structs and constants are those of csrc/cuda, whose headers explain them.
"""

from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.cuda_library import aligned, alike, struct
from vllm.kernels.common.native import Array, array, pointer
from vllm.kernels.sparse_mla.context import Context

LATENT, ROPE = 512, 64
INDEX_WIDTH, MAX_INDEX_HEADS = 128, 64
_TEAM_HEADS, _TEAM_THREADS, _MOST_TEAMS = 8, 128, 4
_SCORE_THREADS, _SLOTS, _SLOT_HEADS, _SPAN_KEYS, _CHUNK = 256, 16, 32, 512, 32

Paged = struct(
    "Paged",
    cache=Array,
    **alike(c_void_p, "requests lengths block_table"),
    block_table_stride=c_int64,
    tokens=c_int,
)
_AttendWhole = struct(
    "AttendWhole",
    context=Paged,
    **alike(Array, "absorbed turned out"),
    **alike(c_void_p, "selected log_sums"),
    **alike(c_int, "selected_stride top_k"),
    scale=c_float,
)
_ScorePrompt = struct(
    "ScorePrompt", context=Paged, **alike(Array, "queries weights scores"), top_k=c_int
)


def paged(cache: torch.Tensor, context: Context) -> Any:
    return Paged(
        cache=array(cache),
        requests=pointer(context.requests, torch.int32),
        lengths=pointer(context.lengths, torch.int32),
        block_table=pointer(context.block_table, torch.int32),
        block_table_stride=context.block_table.stride(0),
        tokens=len(context.lengths),
    )


def _takes(name: str, q: torch.Tensor, cache: torch.Tensor) -> bool:
    is_decode = len(q) <= cuda_library.get_max_decode_tokens(q.device)
    if is_decode or not cuda_library.takes(q):
        return False
    strides = (stride * cache.element_size() for stride in cache.stride()[:2])
    if any(nbytes % 16 for nbytes in (cache.data_ptr(), *strides)):
        return False
    tokens = f"{1 << (len(q) - 1).bit_length()} tokens of {q.dtype}"
    case = f"{name} {q.shape[1]}x{q.shape[2]} over {cache.dtype}, {tokens}"
    return cuda_library.beats_triton(q.device, case)


def attends(out: torch.Tensor, q_rope: torch.Tensor, cache: torch.Tensor) -> bool:
    fits = (out.shape[2], q_rope.shape[2]) == (LATENT, ROPE)
    return fits and out.dtype == q_rope.dtype and _takes("attend", out, cache)


def attend(
    q_latent: torch.Tensor,  # [num_tokens, num_heads, LATENT]
    q_rope: torch.Tensor,  # [num_tokens, num_heads, ROPE]
    cache: torch.Tensor,  # [num_blocks, block_size, a row]
    context: Context,
    selected: torch.Tensor | None,  # int32 [num_tokens, top_k]
    scale: float,
    out: torch.Tensor,  # as q_latent, and contiguous
    log_sums: torch.Tensor | None = None,  # float32 [num_tokens, num_heads]
) -> None:
    q_latent, q_rope = aligned(q_latent), aligned(q_rope)
    arrays = map(array, (q_latent, q_rope, out))
    problem = _AttendWhole(paged(cache, context), *arrays, scale=scale)
    if selected is not None:
        problem.selected = pointer(selected, torch.int32)
        problem.selected_stride, problem.top_k = selected.stride(0), selected.shape[1]
    if log_sums is not None:
        problem.log_sums = pointer(log_sums, torch.float32)
    groups = -(-out.shape[1] // _TEAM_HEADS)
    teams = min(groups, _MOST_TEAMS)
    grid = len(out) * -(-groups // teams), teams * _TEAM_THREADS
    cuda_library.launch("attend_whole", problem, *grid, out.device)


def scores(q: torch.Tensor, cache: torch.Tensor, context: Context) -> bool:
    """Only a request's own tokens share its keys, so decode is left to Triton."""
    _, heads, width = q.shape
    fits = heads <= MAX_INDEX_HEADS and width <= INDEX_WIDTH and width % _CHUNK == 0
    fits = fits and q.dtype == cache.dtype and context.is_prefill(len(q))
    return fits and _takes("score", q, cache)


def score(
    q: torch.Tensor,  # [num_tokens, num_heads, width]
    weights: torch.Tensor,  # [num_tokens, num_heads]
    cache: torch.Tensor,  # [num_blocks, block_size, width]
    context: Context,
    top_k: int,
    out: torch.Tensor,  # float32 [num_tokens, at least the longest context]
) -> None:
    """Scores the keys of each token that sees more than `top_k`."""
    q = aligned(q)
    problem = _ScorePrompt(paged(cache, context), *map(array, (q, weights, out)), top_k)
    slots = len(q) * -(-q.shape[1] // _SLOT_HEADS)
    blocks = -(-slots // _SLOTS) * -(-out.shape[1] // _SPAN_KEYS)
    cuda_library.launch("score_prompt", problem, blocks, _SCORE_THREADS, q.device)
