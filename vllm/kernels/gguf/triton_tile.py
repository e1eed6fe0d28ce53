# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Dequantizes a tile of a packed matrix in Triton. `panels` draws what is read here."""

import triton
import triton.language as tl

from vllm.kernels.gguf.triton_block import (
    PANEL_ROWS,
    Block,
    float16,
    format_named,
    to_float,
)
from vllm.kernels.gguf.triton_formats import FLOAT_BLOCK, decoder_of


@triton.jit
def _quantized_tile(
    panel_ptr: tl.tensor,  # int32 [rows]: the start of each row's panel
    grid_ptr: tl.tensor,
    row_in_panel: tl.tensor,  # [rows]
    first_column: tl.tensor,
    FORMAT: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, groups, words, 2, 2], with the columns in reading order."""
    GROUP: tl.constexpr = format_named(FORMAT).group
    GROUPS_PER_BLOCK: tl.constexpr = format_named(FORMAT).block_values // GROUP
    BYTES: tl.constexpr = format_named(FORMAT).block_bytes
    group = first_column // GROUP + tl.arange(0, BLOCK_COLUMNS // GROUP)[None, :, None]
    if NUM_COLUMNS % BLOCK_COLUMNS != 0:
        group = tl.minimum(group, NUM_COLUMNS // GROUP - 1)
    block_ptr = panel_ptr[:, None, None] + group // GROUPS_PER_BLOCK * (
        BYTES * PANEL_ROWS // 4
    )
    row_in_panel = row_in_panel[:, None, None]
    TAIL_DTYPE: tl.constexpr = tl.uint8 if BYTES % 4 == 1 else tl.float16
    tail_ptr = block_ptr + BYTES // 4 * PANEL_ROWS
    tail_ptr = tail_ptr.to(tl.pointer_type(TAIL_DTYPE)) + row_in_panel
    g, w = group % GROUPS_PER_BLOCK, tl.arange(0, GROUP // 4)[None, None, :]
    quants, scale, offset = decoder_of(FORMAT)(
        Block(
            words_ptr=block_ptr + row_in_panel,
            tail_ptr=tail_ptr,
            grid_ptr=grid_ptr,
            format=FORMAT,
        ),
        g,
        w,
    )
    # Joining keeps a word's four values in one thread's registers.
    even = tl.join(
        to_float(quants & 255) * scale - offset,
        to_float((quants >> 16) & 255) * scale - offset,
    )
    odd = tl.join(
        to_float((quants >> 8) & 255) * scale - offset,
        to_float((quants >> 24) & 255) * scale - offset,
    )
    return tl.join(even, odd)


@triton.jit
def _fp8_pair(word: tl.tensor) -> tl.tensor:
    """float32 [..., 2] from the F8_E4M3 in bytes 0 and 2, which sm_80 cannot convert.

    They go through float16, whose exponent has one more bit and a bias that is greater
    by 8. Only NaN's magnitude, 127, carries into that bit, which makes a float16 NaN.
    """
    magnitudes = word & 0x007F007F
    nan = (magnitudes + 0x00010001) & 0x00800080
    halves = ((magnitudes | nan) << 7) | ((word & 0x00800080) << 8)
    return tl.join(float16(halves), float16(halves >> 16)) * 256.0


@triton.jit
def _float_tile(
    words_ptr: tl.tensor,  # int32 [rows]: each row's first word
    first_column: tl.tensor,
    FORMAT: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, words], with an axis of 2 for each halving of a word."""
    PER_WORD: tl.constexpr = 4 // format_named(FORMAT).block_bytes
    index = first_column // PER_WORD + tl.arange(0, BLOCK_COLUMNS // PER_WORD)
    if NUM_COLUMNS % BLOCK_COLUMNS != 0:
        index = tl.minimum(index, (NUM_COLUMNS - 1) // PER_WORD)
    word = tl.load(words_ptr[:, None] + index[None, :] * PANEL_ROWS)
    if FORMAT == "F32":
        values = word.to(tl.float32, bitcast=True)
    elif FORMAT == "F16":
        values = tl.join(float16(word), float16(word >> 16))
    elif FORMAT == "F8_E4M3":
        values = tl.join(_fp8_pair(word), _fp8_pair(word >> 8))
    else:
        tl.static_assert(FORMAT == "BF16")  # the upper 16 bits of a float32
        values = tl.join(word << 16, word & -65536).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_tile(
    weight_ptr: tl.tensor,  # int32 [num_matrices, num_panels, words]
    grid_ptr: tl.tensor,  # int32: the format's grid, or None
    matrix: tl.tensor,
    rows: tl.tensor,  # [rows]: which rows of the matrix
    first_column: tl.tensor,  # a multiple of BLOCK_COLUMNS
    FORMAT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, BLOCK_COLUMNS] of a matrix [NUM_ROWS, NUM_COLUMNS] in a stack.

    No load is masked. Rows and columns past the end repeat earlier ones, so the caller
    must drop those rows, and multiply those columns by zero.
    """
    VALUES: tl.constexpr = format_named(FORMAT).block_values
    NUM_PANELS: tl.constexpr = (NUM_ROWS + PANEL_ROWS - 1) // PANEL_ROWS
    PADDED: tl.constexpr = (NUM_COLUMNS + FLOAT_BLOCK - 1) // FLOAT_BLOCK * FLOAT_BLOCK
    ROW_BYTES: tl.constexpr = PADDED // VALUES * format_named(FORMAT).block_bytes
    panel = matrix * NUM_PANELS + tl.minimum(rows // PANEL_ROWS, NUM_PANELS - 1)
    panel_ptr = weight_ptr + panel.to(tl.int64) * (ROW_BYTES * PANEL_ROWS // 4)
    row_in_panel = rows % PANEL_ROWS
    if format_named(FORMAT).is_float:
        values = _float_tile(
            panel_ptr + row_in_panel, first_column, FORMAT, NUM_COLUMNS, BLOCK_COLUMNS
        )
    else:
        values = _quantized_tile(
            panel_ptr,
            grid_ptr,
            row_in_panel,
            first_column,
            FORMAT,
            NUM_COLUMNS,
            BLOCK_COLUMNS,
        )
    return tl.reshape(values, (rows.shape[0], BLOCK_COLUMNS))
