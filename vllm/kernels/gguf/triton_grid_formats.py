# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The formats whose blocks hold indices into a grid, as in csrc/gguf/grid_formats.h.

A grid is a fixed table of values, which `grids` supplies. An entry holds the values of
one, four or eight consecutive weights, a byte each. `triton_block` explains a decoder's
arguments and results.

In the formulas, v is a weight's value in the grid, and s is the number that the file
stores for the weight's group. Quants must be unsigned, so a signed value is raised by a
constant, which the offset takes away again.
"""

import triton
import triton.language as tl

from vllm.kernels.gguf.triton_block import (
    Block,
    float16,
    float16_at,
    from_each_byte,
    nibbles,
    number_at,
    spread,
    to_float,
    word_at,
)


@triton.jit
def _half_of_entry(block: Block, entry: tl.tensor, w: tl.tensor) -> tl.tensor:
    """In a grid with eight values to an entry, the half that word `w` needs."""
    return tl.load(block.grid_ptr + 2 * entry + w % 2)


@triton.jit
def _grid_bytes(block: Block, indices: tl.tensor) -> tl.tensor:
    """Each byte n of a word, replaced by byte n of a 16-byte grid."""
    bytes_ptr = block.grid_ptr.to(tl.pointer_type(tl.uint8))
    quants = tl.load(bytes_ptr + (indices & 15)).to(tl.int32)
    for shift in tl.static_range(8, 32, 8):
        quants |= tl.load(bytes_ptr + ((indices >> shift) & 15)).to(tl.int32) << shift
    return quants


@triton.jit
def _signed_around(
    ZERO: tl.constexpr, magnitudes: tl.tensor, signs: tl.tensor
) -> tl.tensor:
    """For each byte n: ZERO plus its magnitude, or minus if bit n of `signs` is set."""
    return magnitudes + ZERO * 0x01010101 - ((magnitudes & (spread(signs) * 255)) << 1)


@triton.jit
def _even_signs(seven: tl.tensor, w: tl.tensor) -> tl.tensor:
    """The four signs of word `w`, in the low bits.

    The file has seven signs for eight weights. The eighth is their parity, since an
    even number of the weights is negative.
    """
    seven &= 127
    parity = 0x6996 >> ((seven ^ (seven >> 4)) & 15)  # bit n of 0x6996 is n's parity
    return (seven | (parity << 7)) >> (w % 2 * 4)


@triton.jit
def _shifted_ternary(
    block: Block, entry: tl.tensor, sign: tl.tensor, w: tl.tensor
) -> tl.tensor:
    """The quants of IQ1: 8 * (v +- 1/8) + 9, with the minus where `sign` is 1.

    The grid holds 8 * (v + 1), which leaves 0 or 2 to add.
    """
    return _half_of_entry(block, entry, w) + (1 - sign) * 0x02020202


@triton.jit
def _iq1_s(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) * (v +- 1/8)`: 1.5625 bits per weight.

    The grid has 2,048 entries of eight values -1, 0 or 1. A group's code holds 3 high
    bits of each of its four entries, 3 bits of s, and the sign of 1/8.
    """
    code = number_at(block, "codes", g)
    entry = number_at(block, "entries_low", 4 * g + w // 2)
    entry |= ((code >> (w // 2 * 3)) & 7) << 8
    quants = _shifted_ternary(block, entry, code >> 15, w)
    scale = float16_at(block, "d") * to_float(2 * ((code >> 12) & 7) + 1) * 0.125
    return quants, scale, scale * 9.0


@triton.jit
def _iq1_m(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) * (v +- 1/8)`, with the grid of IQ1_S: 1.75 bits per weight.

    An entry's code holds its 3 high bits, and the sign of 1/8. Each number of `scales`
    holds 3 bits of s for four groups, and then a nibble of the float16 d.
    """
    index = 2 * g + w // 2
    code = number_at(block, "codes", index)
    entry = number_at(block, "entries_low", index) | ((code & 7) << 8)
    quants = _shifted_ternary(block, entry, code >> 3, w)
    low, high = word_at(block, "scales", 0), word_at(block, "scales", 1)
    d = ((low >> 12) & 15) | ((low >> 24) & 0xF0)
    d |= ((high >> 4) & 0xF00) | ((high >> 16) & 0xF000)
    s = (number_at(block, "scales", g // 4) >> (g % 4 * 3)) & 7
    scale = float16(d) * to_float(2 * s + 1) * 0.125
    return quants, scale, scale * 9.0


@triton.jit
def _iq2_xxs(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) / 8 * +-v`, from 256 entries of eight: 2.0625 bits per weight.

    A group has a word of four entries, and a word of 7 signs for each and 4 bits of s.
    """
    code = word_at(block, "codes", 2 * g + 1)
    signs = _even_signs(code >> (w // 2 * 7), w)
    entry = number_at(block, "codes", w // 2, start=2 * g)
    quants = _signed_around(64, _half_of_entry(block, entry, w), signs)
    scale = float16_at(block, "d") * to_float(2 * ((code >> 28) & 15) + 1) * 0.125
    return quants, scale, scale * 64.0


@triton.jit
def _iq2_xs(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) / 8 * +-v`, from 512 entries of eight: 2.3125 bits per weight."""
    code = number_at(block, "codes", w // 2, start=g)  # 9 bits of an entry, and 7 signs
    magnitudes = _half_of_entry(block, code & 511, w)
    quants = _signed_around(64, magnitudes, _even_signs(code >> 9, w))
    s = number_at(block, "scales", g)
    scale = float16_at(block, "d") * to_float(2 * s + 1) * 0.125
    return quants, scale, scale * 64.0


@triton.jit
def _iq2_s(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) / 8 * +-v`, from 1,024 entries of eight: 2.5625 bits per weight."""
    index = 2 * g + w // 2
    entry = number_at(block, "entries_low", index)
    entry |= number_at(block, "entries_high", index) << 8
    magnitudes = _half_of_entry(block, entry, w)
    quants = _signed_around(64, magnitudes, number_at(block, "signs", 4 * g + w))
    s = number_at(block, "scales", g)
    scale = float16_at(block, "d") * to_float(2 * s + 1) * 0.125
    return quants, scale, scale * 64.0


@triton.jit
def _iq3_xxs(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) / 4 * +-v`, from 256 entries of four: 3.0625 bits per weight.

    A group's code holds 7 signs for each eight weights, and then 4 bits of s.
    """
    code = word_at(block, "codes", g)
    signs = _even_signs(code >> (w // 2 * 7), w)
    entry = number_at(block, "entries", w, start=2 * g)
    quants = _signed_around(64, tl.load(block.grid_ptr + entry), signs)
    scale = float16_at(block, "d") * to_float(2 * ((code >> 28) & 15) + 1) * 0.25
    return quants, scale, scale * 64.0


@triton.jit
def _iq3_s(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2s + 1) * +-v`, from 512 entries of four: 3.4375 bits per weight."""
    entry = number_at(block, "entries_low", w, start=2 * g)
    entry |= number_at(block, "entries_high", 8 * g + w) << 8
    magnitudes = tl.load(block.grid_ptr + entry)
    quants = _signed_around(16, magnitudes, number_at(block, "signs", w, start=g))
    s = number_at(block, "scales", g)
    scale = float16_at(block, "d") * to_float(2 * s + 1)
    return quants, scale, scale * 16.0


@triton.jit
def _iq4_nl(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * v`, from 16 unevenly spaced values: 4.5 bits per weight.

    The grid holds v + 127.
    """
    quants = _grid_bytes(block, nibbles(block, "entries", w))
    d = float16_at(block, "d")
    return quants, d, d * 127.0


@triton.jit
def _iq4_xs(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (s - 32) * v`, with the grid of IQ4_NL: 4.25 bits per weight."""
    quants = _grid_bytes(block, nibbles(block, "entries", w, start=4 * g))
    s = number_at(block, "scales_low", g) | (number_at(block, "scales_high", g) << 4)
    scale = float16_at(block, "d") * (to_float(s) - 32.0)
    return quants, scale, scale * 127.0


@triton.jit
def _mxfp4(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """2^(exponent - 128) * v, where v is twice a 4-bit float: 4.25 bits per weight.

    The grid holds v + 12. The exponent is the block's tail, and as a float32's exponent
    it gives 2^(exponent - 127).
    """
    quants = _grid_bytes(block, nibbles(block, "entries", w))
    bits = tl.load(block.tail_ptr).to(tl.int32) << 23
    scale = bits.to(tl.float32, bitcast=True) * 0.5
    return quants, scale, scale * 12.0


@triton.jit
def _nvfp4(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`s / 2 * v`, with the grid of MXFP4: 4.5 bits per weight.

    s is an F8_E4M3 without a sign. In a float16, the same bits stand for s / 256.
    llama.cpp reads 127, which is NaN, as zero.
    """
    # Each run of 8 bytes holds 8 numbers in its low nibbles, and 8 in the high ones.
    entries = word_at(block, "entries", w % 2, start=2 * g)
    quants = _grid_bytes(block, from_each_byte(entries, w // 2 * 4, 4))
    s = number_at(block, "scales", g)
    scale = float16(tl.where(s == 127, 0, (s & 127) << 7)) * 128.0
    return quants, scale, scale * 12.0


@triton.constexpr_function
def grid_decoders() -> dict[str, triton.JITFunction]:
    return {
        "IQ1_S": _iq1_s,
        "IQ1_M": _iq1_m,
        "IQ2_XXS": _iq2_xxs,
        "IQ2_XS": _iq2_xs,
        "IQ2_S": _iq2_s,
        "IQ3_XXS": _iq3_xxs,
        "IQ3_S": _iq3_s,
        "IQ4_NL": _iq4_nl,
        "IQ4_XS": _iq4_xs,
        "MXFP4": _mxfp4,
        "NVFP4": _nvfp4,
    }
