# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The terms in which a block format is described in Triton, as in csrc/gguf/block.h.

A block's weights fall into groups that share a scale and an offset, and every quantized
format is decoded to

    weight = scale * quant - offset

A format's decoder takes `(block, g, w)` and returns `(quants, scale, offset)`:

    block          a Block, whose pointers are [rows, groups, 1]
    g              int32 [1, groups, 1]: each group's number within its block
    w              int32 [1, 1, words]: each word's number within its group
    quants         int32 [rows, groups, words]: four unsigned quants, one in each byte
    scale, offset  float32 [rows, groups, 1]

It reads the block's fields by the names that vllm/utils/gguf_formats.py gives them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm.utils import gguf_formats

PANEL_ROWS = tl.constexpr(gguf_formats.PANEL_ROWS)
# As a constexpr, the table is part of the key under which Triton caches a kernel.
# Otherwise a kernel that was compiled before a change to a format would be used again.
_FORMATS = tl.constexpr(gguf_formats.BY_NAME)


class Block(NamedTuple):
    """Where one row's block lies in a panel. `panels` draws the layout."""

    words_ptr: tl.tensor
    """int32: its first word. The next is PANEL_ROWS words further on."""
    tail_ptr: tl.tensor
    """float16 or uint8: the scale that lies outside its words, if it has one."""
    grid_ptr: tl.tensor
    """int32: the format's grid, or None."""
    format: tl.constexpr
    """The format's name."""


@triton.constexpr_function
def format_named(name: str) -> gguf_formats.Format:
    return _FORMATS.value[name]


@triton.constexpr_function
def _first_word(format: str, field: str) -> int:
    """A tail at the start of a file's block is under a word, so it does not count."""
    return format_named(format).offset_of(field) // 4


@triton.constexpr_function
def _first_bit(format: str, field: str) -> int:
    """In a block without a tail, two 16-bit fields may share a word."""
    described = format_named(format)
    return 0 if described.block_bytes % 4 else described.offset_of(field) % 4 * 8


@triton.constexpr_function
def _bits(format: str, field: str) -> int:
    return format_named(format).fields[field].bits


@triton.constexpr_function
def _is_tail(format: str, field: str) -> bool:
    return format_named(format).offset_of(field) == format_named(format).half_at


@triton.jit
def word_at(
    block: Block, FIELD: tl.constexpr, index: tl.tensor, start: tl.tensor = 0
) -> tl.tensor:
    """Word `start + index` of a field."""
    word = _first_word(block.format, FIELD) + start + index
    return tl.load(block.words_ptr + word * PANEL_ROWS)


@triton.jit
def number_at(
    block: Block, FIELD: tl.constexpr, index: tl.tensor, start: tl.tensor = 0
) -> tl.tensor:
    """Number `index` of a field, counted from the field's word `start`."""
    BITS: tl.constexpr = _bits(block.format, FIELD)
    index += _first_bit(block.format, FIELD) // BITS
    word = _first_word(block.format, FIELD) + start + index // (32 // BITS)
    numbers = tl.load(block.words_ptr + word * PANEL_ROWS)
    return (numbers >> (index % (32 // BITS) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def float16_at(block: Block, FIELD: tl.constexpr) -> tl.tensor:
    """A float16 field, as float32."""
    if _is_tail(block.format, FIELD):
        value = tl.load(block.tail_ptr).to(tl.float32)
    else:
        word = tl.load(block.words_ptr + _first_word(block.format, FIELD) * PANEL_ROWS)
        value = float16(word >> _first_bit(block.format, FIELD))
    return value


@triton.jit
def from_each_byte(word: tl.tensor, shift: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """BITS bits from each byte of a word, starting at bit `shift` of the byte."""
    return (word >> shift) & (((1 << BITS) - 1) * 0x01010101)


@triton.jit
def nibbles(
    block: Block, FIELD: tl.constexpr, w: tl.tensor, start: tl.tensor = 0
) -> tl.tensor:
    """Numbers 4w to 4w + 3 of the 32 in a run of 16 bytes, one in each byte.

    The run begins at the field's word `start`. Its low nibbles hold the first 16.
    """
    return from_each_byte(word_at(block, FIELD, w % 4, start), w // 4 * 4, 4)


@triton.jit
def spread(word: tl.tensor) -> tl.tensor:
    """The low four bits of a word, each moved to bit 0 of its own byte.

    The product adds copies of them that are shifted by 0, 7, 14 and 21 bits.
    """
    return ((word & 15) * 0x00204081) & 0x01010101


@triton.jit
def to_float(small: tl.tensor) -> tl.tensor:
    """An integer under 2^23 as a float, without the GPU's slow conversion unit.

    0x4B000000 is the float 2^23, whose lowest bit is worth 1.
    """
    return (small | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def float16(word: tl.tensor) -> tl.tensor:
    """The float16 in a word's low 16 bits, as float32."""
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
