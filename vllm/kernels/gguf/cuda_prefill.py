# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bindings to the CUDA kernels that multiply many tokens by packed weights.

They round the weights to the dtype of `x` and `out`, and never an input to int8.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.common.native import array, pointer
from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_plan import divide_up
from vllm.kernels.gguf.panels import PackedWeight, describe
from vllm.utils import kernel_scratch as scratch
from vllm.utils.gguf_formats import PANEL_ROWS

_WARPS = 8
_UNPACKED_COLUMNS = 4 * c.CHUNK  # by a warp
# The columns of down that a warp takes, in as many panels as that needs. Fewer would
# not pay for a thread block's start, and more would leave the last wave long.
_DOWN_COLUMNS = 1536


class _Rows(NamedTuple):
    """Of a weight. They start a panel."""

    weight: PackedWeight
    first: int
    size: int


def _whole_panels(rows: int) -> int:
    return divide_up(rows, PANEL_ROWS) * PANEL_ROWS


def _unpacked(x: torch.Tensor, pieces: Sequence[_Rows]) -> torch.Tensor:
    """One below another, each padded to whole panels."""
    sizes = [_whole_panels(piece.size) for piece in pieces]
    out = x.new_empty((sum(sizes), x.shape[-1]))
    for (weight, first, _), part in zip(pieces, out.split(sizes), strict=True):
        problem = c.Unpack(describe([weight])[0], array(part), first // PANEL_ROWS)
        warps = len(part) // PANEL_ROWS * divide_up(weight.columns, _UNPACKED_COLUMNS)
        blocks = divide_up(warps, _WARPS)
        cuda_library.launch("unpack", problem, blocks, 32 * _WARPS, x.device)
    return out


def _runs(weights: Sequence[PackedWeight], most: int) -> Iterator[list[_Rows]]:
    """Up to `most` rows, with no padding between them: the work of one product."""
    run: list[_Rows] = []
    for weight in weights:
        for first in range(0, weight.rows, most):
            piece = _Rows(weight, first, min(most, weight.rows - first))
            taken = sum(earlier.size for earlier in run)
            if taken % PANEL_ROWS or taken + piece.size > most:
                yield run
                run = []
            run.append(piece)
    yield run


def matmul(
    x: torch.Tensor,  # [num_tokens, columns]
    weights: Sequence[PackedWeight],  # each [its own rows, columns]
    out: torch.Tensor,  # [num_tokens, the rows of all weights]
) -> None:
    """Unpacks the weights, for cuBLAS."""
    panels = max(1, scratch.UNPACKED_BYTES // (PANEL_ROWS * x[0].nbytes))
    for run in _runs(weights, panels * PANEL_ROWS):
        rows = sum(piece.size for piece in run)
        torch.mm(x, _unpacked(x, run)[:rows].T, out=out[:, :rows])
        out = out[:, rows:]


def matmul_by_head(
    x: torch.Tensor,  # [num_tokens, num_heads, columns]
    weight: PackedWeight,  # [num_heads, rows, columns]
    out: torch.Tensor,  # [num_tokens, num_heads, rows]
) -> None:
    heads, rows = x.shape[1], _whole_panels(weight.rows)
    stack = _unpacked(x, [_Rows(weight, 0, heads * rows)]).view(heads, rows, -1)
    torch.bmm(x.transpose(0, 1), stack[:, : weight.rows].mT, out=out.transpose(0, 1))


def moe(
    x: torch.Tensor,  # [num_tokens, hidden_size]
    gate: PackedWeight,  # [num_experts, intermediate_size, hidden_size]
    up: PackedWeight,  # as gate
    down: PackedWeight,  # [num_experts, hidden_size, intermediate_size]
    ids: torch.Tensor,  # int32 [num_tokens, top_k]: experts, or -1 for none
    scales: torch.Tensor,  # float32 [num_tokens, top_k]
    out: torch.Tensor,  # [num_tokens, hidden_size]
) -> None:
    """A token's routes are added in float32, in an order that varies between runs."""
    sizes = _whole_panels(down.rows), down.columns, ids.shape[1]
    most = max(1, scratch.EXPERTS_BYTES // scratch.expert_bytes_per_token(*sizes))
    parts = divide_up(len(x), most)
    by_token = (t.chunk(parts) for t in (cuda_library.aligned(x), ids, scales, out))
    for part in zip(*by_token, strict=True):
        _moe_at_once((gate, up, down), *part)


def _moe_at_once(
    weights: Sequence[PackedWeight],
    x: torch.Tensor,
    ids: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
) -> None:
    gate, up, down = describe(weights)
    experts, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(gate.count + 1, dtype=ids.dtype, device=x.device)
    starts = torch.searchsorted(experts, numbers, out_int32=True)
    # Enough for any `ids`, since each expert leaves at most one tile partly filled.
    tiles = len(order) // c.TILE_ROUTES + min(gate.count, len(order))
    routes = {
        "order": pointer(order, torch.int64),
        "starts": pointer(starts, torch.int32),
        "top_k": ids.shape[1],
        "tiles": tiles,
    }
    hidden = x.new_empty((len(order), gate.rows))
    sums = x.new_zeros((len(x), _whole_panels(down.rows)), dtype=torch.float32)
    inward = c.Grouped((gate, up), array(x), array(hidden), rounds=1, **routes)
    outward = c.Grouped(
        (down,),
        array(hidden),
        array(sums),
        scales=pointer(scales, torch.float32),
        rounds=divide_up(_DOWN_COLUMNS, down.columns),
        **routes,
    )
    for problem, rows in ((inward, 2 * gate.rows), (outward, down.rows)):
        parts = divide_up(rows, PANEL_ROWS * _WARPS * problem.rounds)
        cuda_library.launch("grouped", problem, tiles * parts, 32 * _WARPS, x.device)
    out.copy_(sums[:, : down.rows])
