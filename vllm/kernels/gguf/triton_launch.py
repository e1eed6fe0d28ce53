# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses tiles and launches the Triton kernels for packed weights.

Every choice follows from shapes alone, so a launch can be captured in a CUDA graph.
Defaults are sized for sm_120, which has the least shared memory: 101,376 bytes a block.

The launchers write into `out`. `x` and `out` are float32, float16 or bfloat16, and
their last axes are dense. `triton_kernels` says what a route is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from vllm.kernels.common import tuning
from vllm.kernels.common.variants import like_new
from vllm.kernels.gguf import triton_kernels as kernels
from vllm.kernels.gguf.calls import FEW_TOKENS
from vllm.kernels.gguf.panels import PackedWeight, label
from vllm.utils.gguf_formats import PANEL_ROWS

# The most memory that a layer of experts takes for its routes' hidden values and
# results. A batch that needs more is done in parts. That happens with data parallelism,
# where a batch holds the tokens of all ranks.
SCRATCH_BYTES = 1 << 30


class Tile(NamedTuple):
    """The part of a weight that a program of `tiled_matmul` takes in one step.

    Tuned settings are stored as this class prints, so its names must not change.
    """

    rows: int
    columns: int
    warps: int
    stages: int = 2
    """Triton's `num_stages`: the depth to which it pipelines the loop's loads."""


_SQUARE = Tile(rows=64, columns=64, warps=4)
_WIDE = Tile(rows=64, columns=64, warps=8)
_TALL = Tile(rows=128, columns=64, warps=8)
_FLAT = Tile(rows=16, columns=256, warps=4)
_SHALLOW = Tile(rows=64, columns=32, warps=8)
# What the tuner may choose from.
TILES = (_SQUARE, _WIDE, _TALL, _FLAT, _SHALLOW, _TALL._replace(stages=3))
ROUTES_PER_TILE = (16, 32, 64, 128)
MATVEC_WARPS = (16, 8, 4)

# In a step of `matvec`, each of a warp's 32 threads dequantizes 32 weights.
_WEIGHTS_PER_WARP = 32 * 32
# Elements in a step of the kernels that only sort, copy or add.
_BLOCK = 1024


class Routing(NamedTuple):
    """Which matrix of a stack each route uses, and how routes are put into tiles."""

    block: int
    """Routes per tile, or 0 for `matvec`."""
    experts: torch.Tensor | None = None
    """int32 [num_tokens, top_k]: each route's expert. None for a dense layer."""
    grouped: torch.Tensor | None = None
    """int32 [tiles * block]: the routes, as `group_by_expert` sorts them."""


def _num_heads(x: torch.Tensor) -> int:
    """1 for [tokens, columns]. In [tokens, heads, columns], each head has a matrix."""
    return x.shape[1] if x.ndim == 3 else 1


def _label(x: torch.Tensor, weights: Sequence[PackedWeight]) -> str:
    return label(x, weights) + (f", {_num_heads(x)} heads" if x.ndim == 3 else "")


def _fills_the_gpu(
    x: torch.Tensor, weight: PackedWeight, block: int, tile: Tile
) -> bool:
    """Whether a dense layer has a program for each multiprocessor.

    It counts the fewest tokens that round up to the same power of two. So all of those
    batch sizes get one tile, which the start-up check has compiled.
    """
    fewest = next_power_of_2(len(x)) // 2 + 1
    programs = cdiv(fewest, block) * cdiv(weight.rows, tile.rows) * _num_heads(x)
    return programs >= tuning.multiprocessors(x.device)


def _dense_block(x: torch.Tensor, weights: Sequence[PackedWeight]) -> int:
    """The most tokens in a tile that still lets each weight fill the GPU."""
    for block, tile in ((128, _TALL), (64, _FLAT), (32, _FLAT)):
        is_used = len(x) > (128 if block == 128 else block // 2)
        if is_used and all(_fills_the_gpu(x, w, block, tile) for w in weights):
            return block
    return 16


def _experts_block(num_tokens: int, top_k: int, num_experts: int) -> int:
    """Routes in a tile, chosen by how many routes an expert gets on average."""
    routes = cdiv(next_power_of_2(num_tokens) * top_k, num_experts)
    return 16 if routes <= 16 else 64 if routes <= 128 else 128


def _routes_per_tile(
    x: torch.Tensor, weights: Sequence[PackedWeight], default: int
) -> int:
    if len(x) <= FEW_TOKENS:
        return 0
    if x.dtype == torch.float32:
        default = 16
    case = f"routes_per_tile: {_label(x, weights)}"
    return tuning.choose(x.device, case, ROUTES_PER_TILE, default)


def _route(ids: torch.Tensor, num_experts: int, block: int) -> Routing:
    if not block:
        return Routing(block=0, experts=ids)
    num_routes = ids.numel()
    # Enough for any `ids`, since each expert leaves at most one tile partly filled.
    num_tiles = num_routes // block + min(num_experts, num_routes)
    grouped = ids.new_full((num_tiles * block,), num_routes)
    kernels.group_by_expert[(num_experts,)](
        experts_ptr=ids,
        grouped_routes_ptr=grouped,
        num_routes=num_routes,
        NUM_BINS=max(32, next_power_of_2(num_experts)),
        BLOCK_ROUTES=block,
        BLOCK=_BLOCK,
    )
    return Routing(block=block, experts=ids, grouped=grouped)


def _default_tile(
    x: torch.Tensor, weight: PackedWeight, routing: Routing, gated: bool
) -> Tile:
    """The largest tile whose sums fit in registers, unless it leaves the GPU idle.

    A thread can keep 64 sums. A `gated` product, with `up`, has two for each output.
    """
    if routing.block == 128 and gated:  # looking up a grid takes more registers
        return _SHALLOW if weight.format.has_grid else _WIDE
    if routing.block == 128:
        return _TALL
    if routing.experts is not None or _fills_the_gpu(x, weight, routing.block, _SQUARE):
        return _SQUARE
    return _FLAT


def _default_matvec_warps(x: torch.Tensor, weight: PackedWeight) -> int:
    """The most, except for a head's small matrix: there, enough for one panel."""
    if x.ndim == 2:
        return 16
    return min(16, max(4, next_power_of_2(weight.columns) // 64))


def _project(
    x: torch.Tensor,
    weight: PackedWeight,
    out: torch.Tensor,
    routing: Routing,
    up: PackedWeight | None = None,
    scales: torch.Tensor | None = None,
) -> None:
    """One launch of `matvec` or `tiled_matmul`, which state the operands' shapes."""
    operands = dict(
        x_ptr=x,
        weight_ptr=weight.data.view(torch.int32),
        up_ptr=up.data.view(torch.int32) if up else None,
        experts_ptr=routing.experts,
        scales_ptr=scales,
        out_ptr=out,
        grid_ptr=weight.grid,
        up_grid_ptr=up.grid if up else None,
        factors_ptr=weight.factors,
        up_factors_ptr=up.factors if up else None,
        x_stride=x.stride(0),
        x_head_stride=x.stride(1) if x.ndim == 3 else None,
        out_stride=out.stride(0),
        FORMAT=weight.format.name,
        UP_FORMAT=up.format.name if up else None,
        NUM_ROWS=weight.rows,
        NUM_COLUMNS=weight.columns,
        ROUTES_PER_INPUT=len(out) // len(x),
    )
    case = f"{_label(out, [weight, up] if up else [weight])}, by {routing.block}"
    if not routing.block:
        warps = _default_matvec_warps(x, weight)
        warps = tuning.choose(x.device, f"matvec: {case}", MATVEC_WARPS, warps)
        # The tile is one panel high, or higher if the weight has too few columns.
        tile_size = _WEIGHTS_PER_WARP * warps // (2 if up else 1)
        columns = max(32, min(next_power_of_2(weight.columns), tile_size // PANEL_ROWS))
        rows = min(128, tile_size // columns)
        kernels.matvec[len(out), cdiv(weight.rows, rows), _num_heads(x)](
            **operands, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, num_warps=warps
        )
        return
    num_places = len(out) if routing.grouped is None else len(routing.grouped)
    default = _default_tile(x, weight, routing, gated=up is not None)
    tile = tuning.choose(x.device, f"tiled_matmul: {case}", TILES, default)
    grid = cdiv(num_places, routing.block), cdiv(weight.rows, tile.rows), _num_heads(x)
    kernels.tiled_matmul[grid](
        **operands,
        grouped_routes_ptr=routing.grouped,
        num_routes=len(out),
        BLOCK_ROUTES=routing.block,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def matmul(
    x: torch.Tensor,  # [num_tokens, columns]
    weights: Sequence[PackedWeight],  # each [its own rows, columns]
    out: torch.Tensor,  # [num_tokens, the rows of all weights]
) -> None:
    """`x` times each weight's transpose, side by side. A launch for each weight."""
    x = like_new(x)
    routing = Routing(block=_routes_per_tile(x, weights, _dense_block(x, weights)))
    parts = out.split([weight.rows for weight in weights], dim=1)
    for weight, part in zip(weights, parts, strict=True):
        _project(x, weight, part, routing)


def matmul_by_head(
    x: torch.Tensor,  # [num_tokens, num_heads, columns]
    weight: PackedWeight,  # [num_heads, rows, columns]
    out: torch.Tensor,  # [num_tokens, num_heads, rows], contiguous
) -> None:
    """Each head of x times the transpose of its own matrix, in one launch.

    `x` may be a slice of a wider query. It is read in place if its heads are as aligned
    as those of a new tensor.
    """
    x = like_new(x)
    routing = Routing(block=_routes_per_tile(x, [weight], _dense_block(x, [weight])))
    _project(x, weight, out, routing)


def lookup(
    ids: torch.Tensor,  # int64 [num_tokens]
    weight: PackedWeight,  # [rows, columns]
    out: torch.Tensor,  # [num_tokens, columns], contiguous
) -> None:
    """The weight's rows at `ids`. An id without a row gives zeros."""
    kernels.lookup_rows[len(ids), cdiv(weight.columns, _BLOCK)](
        ids_ptr=like_new(ids),
        weight_ptr=weight.data.view(torch.int32),
        grid_ptr=weight.grid,
        out_ptr=out,
        FORMAT=weight.format.name,
        NUM_ROWS=weight.rows,
        NUM_COLUMNS=weight.columns,
        BLOCK_COLUMNS=_BLOCK,
    )


def moe(
    x: torch.Tensor,  # [num_tokens, hidden_size]
    gate: PackedWeight,  # [num_experts, intermediate_size, hidden_size]
    up: PackedWeight,  # as gate
    down: PackedWeight,  # [num_experts, hidden_size, intermediate_size]
    ids: torch.Tensor,  # int32 [num_tokens, top_k]: experts, or -1 for none
    scales: torch.Tensor,  # float32 [num_tokens, top_k]
    out: torch.Tensor,  # [num_tokens, hidden_size], contiguous
) -> None:
    """Sums scales[t, j] * down(silu(gate(x[t])) * up(x[t])) over experts ids[t, j]."""
    token_bytes = ids.shape[1] * (gate.rows + down.rows) * x.element_size()
    # Tokens in a part: as many as fit, rounded down to a power of two, since those are
    # the sizes that the tuner measures.
    step = next_power_of_2(max(1, SCRATCH_BYTES // token_bytes) + 1) // 2
    for first in range(0, len(x), step):
        part = slice(first, first + step)
        _moe_at_once(
            x=like_new(x[part]),
            weights=(gate, up, down),
            ids=like_new(ids[part]),
            scales=like_new(scales[part]),
            out=out[part],
        )


def _moe_at_once(
    x: torch.Tensor,
    weights: Sequence[PackedWeight],
    ids: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
) -> None:
    gate, up, down = weights
    (num_tokens, top_k), num_experts = ids.shape, len(gate.data)
    block = _routes_per_tile(x, weights, _experts_block(num_tokens, top_k, num_experts))
    routing = _route(ids, num_experts, block)
    hidden = x.new_empty((num_tokens * top_k, gate.rows))
    _project(x, gate, hidden, routing, up=up)
    results = x.new_empty((num_tokens * top_k, down.rows))
    _project(hidden, down, results, routing, scales=scales)
    kernels.sum_routes[num_tokens, cdiv(down.rows, _BLOCK)](
        results_ptr=results,
        experts_ptr=ids,
        out_ptr=out,
        TOP_K=top_k,
        WIDTH=down.rows,
        BLOCK=_BLOCK,
    )
