# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Triton kernels over packed weights.

`matvec`, for a few tokens, and `tiled_matmul`, for many, compute the same thing:

    out[route] = x[route // ROUTES_PER_INPUT] @ weight[matrix].T

A route is one token's use of one expert. Without experts, it is just the token. The
optional arguments turn this into each kind of layer:

    experts_ptr    the matrix is experts[route]. A route with -1 is not written
    x_head_stride  x and out have an axis of heads, and the matrix is the head's number
    up_ptr         the result is silu(x @ weight.T) * (x @ up.T)
    scales_ptr     the result is multiplied by scales[route]
    factors_ptr    x @ weight.T is multiplied by factors[matrix]; likewise for `up`

With neither of the first two, there is one matrix. A layer of experts is two launches,
one with `up_ptr` and one with `scales_ptr`, and then `sum_routes`.

An operand without a stated type is float32, float16 or bfloat16. Sums are float32.
"""

import triton
import triton.language as tl

from vllm.kernels.common.numerics import dot, narrow, widen
from vllm.kernels.gguf.triton_tile import load_tile


@triton.jit
def _sum_fours(products: tl.tensor) -> tl.tensor:
    """[rows, columns] to [rows, columns / 4], by adding each four neighbours.

    They come from one word of quants, so one thread holds them. The running sums then
    take a quarter of the registers, and no thread needs another's values.
    """
    shape: tl.constexpr = products.shape
    return tl.sum(tl.reshape(products, (shape[0], shape[1] // 4, 4)), 2)


@triton.jit
def _with_factor(
    sums: tl.tensor, factors_ptr: tl.tensor, matrix: tl.tensor
) -> tl.tensor:
    if factors_ptr is not None:
        sums *= tl.load(factors_ptr + matrix)
    return sums


@triton.jit
def matvec(
    x_ptr: tl.tensor,  # [num_inputs, NUM_COLUMNS], or with heads between those axes
    weight_ptr: tl.tensor,  # packed [num_matrices, NUM_ROWS, NUM_COLUMNS], as int32
    up_ptr: tl.tensor,  # packed like the weight, or None
    experts_ptr: tl.tensor,  # int32 [num_routes], or None
    scales_ptr: tl.tensor,  # float32 [num_routes], or None
    out_ptr: tl.tensor,  # [num_routes, NUM_ROWS], or with heads between those axes
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    grid_ptr: tl.tensor = None,  # int32: the grid of FORMAT, if it has one
    up_grid_ptr: tl.tensor = None,  # int32: that of UP_FORMAT
    x_head_stride: tl.tensor = None,
    factors_ptr: tl.tensor = None,  # float32 [num_matrices]
    up_factors_ptr: tl.tensor = None,  # float32 [num_matrices]
) -> None:
    """The product for a few tokens. Its ceiling is the memory's bandwidth.

    Programs are [routes, tiles of rows, heads]. Each goes along all the columns of
    BLOCK_ROWS rows, for one route. Routes are the first axis, so that programs which
    read the same rows run together and share them in the L2 cache.
    """
    route = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    matrix = 0
    if x_head_stride is not None:
        matrix = tl.program_id(2)
        x_ptr += matrix.to(tl.int64) * x_head_stride
        out_ptr += matrix * NUM_ROWS
    if experts_ptr is not None:
        matrix = tl.load(experts_ptr + route)
        if matrix < 0:
            return
    x_ptr += (route // ROUTES_PER_INPUT).to(tl.int64) * x_stride

    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS // 4), tl.float32)
    up_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS // 4), tl.float32)
    for first in range(0, NUM_COLUMNS, BLOCK_COLUMNS):
        columns = first + tl.arange(0, BLOCK_COLUMNS)
        inputs = widen(tl.load(x_ptr + columns, columns < NUM_COLUMNS, 0.0))[None, :]
        tile = load_tile(
            weight_ptr,
            grid_ptr,
            matrix=matrix,
            rows=rows,
            first_column=first,
            FORMAT=FORMAT,
            NUM_ROWS=NUM_ROWS,
            NUM_COLUMNS=NUM_COLUMNS,
            BLOCK_COLUMNS=BLOCK_COLUMNS,
        )
        sums += _sum_fours(tile * inputs)
        if up_ptr is not None:
            tile = load_tile(
                up_ptr,
                up_grid_ptr,
                matrix=matrix,
                rows=rows,
                first_column=first,
                FORMAT=UP_FORMAT,
                NUM_ROWS=NUM_ROWS,
                NUM_COLUMNS=NUM_COLUMNS,
                BLOCK_COLUMNS=BLOCK_COLUMNS,
            )
            up_sums += _sum_fours(tile * inputs)

    result = _with_factor(tl.sum(sums, 1), factors_ptr, matrix)
    if up_ptr is not None:
        up = _with_factor(tl.sum(up_sums, 1), up_factors_ptr, matrix)
        result *= tl.sigmoid(result) * up
    if scales_ptr is not None:
        result *= tl.load(scales_ptr + route)
    out_ptr += route.to(tl.int64) * out_stride
    tl.store(out_ptr + rows, narrow(result, out_ptr.dtype.element_ty), rows < NUM_ROWS)


@triton.jit(do_not_specialize=["num_routes"])
def tiled_matmul(
    x_ptr: tl.tensor,  # [num_inputs, NUM_COLUMNS], or with heads between those axes
    weight_ptr: tl.tensor,  # packed [num_matrices, NUM_ROWS, NUM_COLUMNS], as int32
    up_ptr: tl.tensor,  # packed like the weight, or None
    experts_ptr: tl.tensor,  # int32 [num_routes], or None
    scales_ptr: tl.tensor,  # float32 [num_routes], or None
    out_ptr: tl.tensor,  # [num_routes, NUM_ROWS], or with heads between those axes
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    grouped_routes_ptr: tl.tensor,  # int32, from `group_by_expert`, or None
    num_routes: tl.tensor,
    FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    grid_ptr: tl.tensor = None,  # int32: the grid of FORMAT, if it has one
    up_grid_ptr: tl.tensor = None,  # int32: that of UP_FORMAT
    x_head_stride: tl.tensor = None,
    factors_ptr: tl.tensor = None,  # float32 [num_matrices]
    up_factors_ptr: tl.tensor = None,  # float32 [num_matrices]
) -> None:
    """The product for many tokens. Its ceiling is the tensor cores' rate.

    Programs are [tiles of routes, tiles of rows, heads]. Each goes along all the
    columns, and uses every weight that it dequantizes for BLOCK_ROUTES routes. The
    weight is the left operand, which tensor cores can take straight from registers.
    """
    routes = tl.program_id(0) * BLOCK_ROUTES + tl.arange(0, BLOCK_ROUTES)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    matrix = 0
    if x_head_stride is not None:
        matrix = tl.program_id(2)
        x_ptr += matrix.to(tl.int64) * x_head_stride
        out_ptr += matrix * NUM_ROWS
    if experts_ptr is not None:
        # All routes of a tile have one expert, and padding comes after them.
        first_route = tl.load(grouped_routes_ptr + tl.program_id(0) * BLOCK_ROUTES)
        if first_route >= num_routes:
            return
        matrix = tl.load(experts_ptr + first_route)
        routes = tl.load(grouped_routes_ptr + routes)
    present = routes < num_routes
    x_ptr += (routes // ROUTES_PER_INPUT).to(tl.int64)[None, :] * x_stride

    sums = tl.zeros((BLOCK_ROWS, BLOCK_ROUTES), tl.float32)
    up_sums = tl.zeros((BLOCK_ROWS, BLOCK_ROUTES), tl.float32)
    for first in range(0, NUM_COLUMNS, BLOCK_COLUMNS):
        columns = first + tl.arange(0, BLOCK_COLUMNS)[:, None]
        inputs = tl.load(
            x_ptr + columns, (columns < NUM_COLUMNS) & present[None, :], 0.0
        )
        tile = load_tile(
            weight_ptr,
            grid_ptr,
            matrix=matrix,
            rows=rows,
            first_column=first,
            FORMAT=FORMAT,
            NUM_ROWS=NUM_ROWS,
            NUM_COLUMNS=NUM_COLUMNS,
            BLOCK_COLUMNS=BLOCK_COLUMNS,
        )
        sums = dot(narrow(tile, inputs.dtype), inputs, sums)
        if up_ptr is not None:
            tile = load_tile(
                up_ptr,
                up_grid_ptr,
                matrix=matrix,
                rows=rows,
                first_column=first,
                FORMAT=UP_FORMAT,
                NUM_ROWS=NUM_ROWS,
                NUM_COLUMNS=NUM_COLUMNS,
                BLOCK_COLUMNS=BLOCK_COLUMNS,
            )
            up_sums = dot(narrow(tile, inputs.dtype), inputs, up_sums)

    sums = _with_factor(sums, factors_ptr, matrix)
    if up_ptr is not None:
        sums *= tl.sigmoid(sums) * _with_factor(up_sums, up_factors_ptr, matrix)
    if scales_ptr is not None:
        sums *= tl.load(scales_ptr + routes, present, 0.0)[None, :]
    out_ptr += routes.to(tl.int64)[None, :] * out_stride + rows[:, None]
    inside = (rows < NUM_ROWS)[:, None] & present[None, :]
    tl.store(out_ptr, narrow(sums, out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_routes"])
def group_by_expert(
    experts_ptr: tl.tensor,  # int32 [num_routes]: each route's expert, or -1
    grouped_routes_ptr: tl.tensor,  # int32 [tiles, BLOCK_ROUTES], full of num_routes
    num_routes: tl.tensor,
    NUM_BINS: tl.constexpr,  # a power of two, at least the number of experts
    BLOCK_ROUTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sorts routes into tiles, so that all routes of a tile have the same expert.

    There is a program for each expert. It counts every expert's routes, which tells it
    how many tiles the experts before it take. It lists its own from the next tile on.
    """
    expert = tl.program_id(0)
    counts = tl.zeros((NUM_BINS,), tl.int32)
    for first in range(0, num_routes, BLOCK):
        routes = first + tl.arange(0, BLOCK)
        ids = tl.load(experts_ptr + routes, routes < num_routes, -1)
        counts += tl.histogram(tl.maximum(ids, 0), NUM_BINS, mask=ids >= 0)
    earlier = tl.where(tl.arange(0, NUM_BINS) < expert, counts, 0)
    start = tl.sum((earlier + BLOCK_ROUTES - 1) // BLOCK_ROUTES) * BLOCK_ROUTES
    for first in range(0, num_routes, BLOCK):
        routes = first + tl.arange(0, BLOCK)
        mine = tl.load(experts_ptr + routes, routes < num_routes, -1) == expert
        places = start + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(grouped_routes_ptr + places, routes, mine)
        start += tl.sum(mine.to(tl.int32))


@triton.jit
def sum_routes(
    results_ptr: tl.tensor,  # [num_tokens, TOP_K, WIDTH]
    experts_ptr: tl.tensor,  # int32 [num_tokens, TOP_K]
    out_ptr: tl.tensor,  # [num_tokens, WIDTH]
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the results of each token's routes. Programs are [tokens, tiles of columns].

    A route whose expert is -1 is skipped, since its result was never written.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        written = (columns < WIDTH) & (tl.load(experts_ptr + route) >= 0)
        total += widen(tl.load(results_ptr + route * WIDTH + columns, written, 0.0))
    total = narrow(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def lookup_rows(
    ids_ptr: tl.tensor,  # int64 [num_tokens]
    weight_ptr: tl.tensor,  # packed [NUM_ROWS, NUM_COLUMNS], as int32
    out_ptr: tl.tensor,  # [num_tokens, NUM_COLUMNS]
    FORMAT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    grid_ptr: tl.tensor = None,  # int32: the grid of FORMAT, if it has one
) -> None:
    """out[t] = row ids[t] of the weight, or zeros if it has no such row.

    Programs are [tokens, tiles of columns].
    """
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_COLUMNS
    row = tl.load(ids_ptr + token + tl.arange(0, 1))
    exists = (row >= 0) & (row < NUM_ROWS)
    tile = load_tile(
        weight_ptr,
        grid_ptr,
        matrix=0,
        rows=tl.where(exists, row, 0),
        first_column=first,
        FORMAT=FORMAT,
        NUM_ROWS=NUM_ROWS,
        NUM_COLUMNS=NUM_COLUMNS,
        BLOCK_COLUMNS=BLOCK_COLUMNS,
    )
    tile = narrow(tl.where(exists[:, None], tile, 0.0), out_ptr.dtype.element_ty)
    columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    tl.store(out_ptr + token * NUM_COLUMNS + columns, tile, columns < NUM_COLUMNS)
