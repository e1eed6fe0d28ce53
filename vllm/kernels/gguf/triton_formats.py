# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""GGUF's block formats in Triton, each described once, as in csrc/gguf/formats.h.

`triton_block` explains a decoder's arguments and results. The formats that index a grid
are in `triton_grid_formats`.

In the formulas, q is the number that the file stores for a weight, and s and m are the
numbers that it stores for the weight's group. A number may be split between a field of
`low` bits and one of `high` bits.
"""

import triton
import triton.language as tl

from vllm.kernels.gguf.triton_block import (
    Block,
    float16_at,
    from_each_byte,
    nibbles,
    number_at,
    spread,
    to_float,
    word_at,
)
from vllm.kernels.gguf.triton_grid_formats import grid_decoders
from vllm.utils import gguf_formats

FLOAT_BLOCK = tl.constexpr(gguf_formats.FLOAT_BLOCK)


@triton.jit
def _five_bit_quants(block: Block, w: tl.tensor) -> tl.tensor:
    """The quants of Q5_0 and Q5_1. Bit i of `high` is the fifth bit of weight i."""
    low = nibbles(block, "low", w)
    return low | (spread(word_at(block, "high", 0) >> (4 * w)) << 4)


@triton.jit
def _bit_pairs(
    block: Block, FIELD: tl.constexpr, g: tl.tensor, w: tl.tensor
) -> tl.tensor:
    """Word `w` of a group of 16, from a field of 2-bit numbers.

    Each run of 32 bytes holds 128 numbers: the first 32 in the bytes' lowest two bits,
    the next 32 above them, and so on.
    """
    word = word_at(block, FIELD, w, start=g // 8 * 8 + g % 2 * 4)
    return from_each_byte(word, g % 8 // 2 * 2, 2)


@triton.jit
def _paired_nibbles(
    block: Block, FIELD: tl.constexpr, g: tl.tensor, w: tl.tensor
) -> tl.tensor:
    """Word `w` of a group of 32, from a field of 4-bit numbers.

    Each run of 32 bytes has a group in its low nibbles, and the next in the high ones.
    """
    return from_each_byte(word_at(block, FIELD, w, start=g // 2 * 8), g % 2 * 4, 4)


@triton.jit
def _six_bit_affine(block: Block, g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale and offset of Q4_K and Q5_K, whose s and m have six bits.

    Groups 0 to 3 have theirs in the low bits of `scales` and `minimums`. Groups 4 to 7
    have their top two bits in what is left of those bytes, and their low four in
    `low_nibbles`, with s below m.
    """
    d, dmin = float16_at(block, "d"), float16_at(block, "dmin")
    s = number_at(block, "scales", g % 4)
    m = number_at(block, "minimums", g % 4)
    low = number_at(block, "low_nibbles", g % 4)
    s = tl.where(g < 4, s & 63, (low & 15) | (s >> 6 << 4))
    m = tl.where(g < 4, m & 63, (low >> 4) | (m >> 6 << 4))
    return d * to_float(s), dmin * to_float(m)


@triton.jit
def _q1_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (2q - 1)`: 1.125 bits per weight."""
    quants, d = spread(word_at(block, "quants", g) >> (4 * w)), float16_at(block, "d")
    return quants, d * 2.0, d


@triton.jit
def _q2_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (q - 1)`: 2.25 bits per weight."""
    # A byte holds four neighbours. Shifts by 0, 6, 12 and 18 bits give each a byte.
    four = (word_at(block, "quants", w // 4, start=2 * g) >> (w % 4 * 8)) & 255
    twice, d = four | (four << 12), float16_at(block, "d")
    return from_each_byte(twice | (twice << 6), 0, 2), d, d


@triton.jit
def _q4_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (q - 8)`: 4.5 bits per weight."""
    quants, d = nibbles(block, "quants", w), float16_at(block, "d")
    return quants, d, d * 8.0


@triton.jit
def _q4_1(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * q + minimum`: 5 bits per weight."""
    quants = nibbles(block, "quants", w)
    return quants, float16_at(block, "d"), -float16_at(block, "minimum")


@triton.jit
def _q5_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (q - 16)`: 5.5 bits per weight."""
    quants, d = _five_bit_quants(block, w), float16_at(block, "d")
    return quants, d, d * 16.0


@triton.jit
def _q5_1(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * q + minimum`: 6 bits per weight."""
    quants = _five_bit_quants(block, w)
    return quants, float16_at(block, "d"), -float16_at(block, "minimum")


@triton.jit
def _q8_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * q`, with q signed: 8.5 bits per weight."""
    # This is 0x80808080 as an int32. Flipping a signed byte's top bit adds 128.
    quants = word_at(block, "quants", w) ^ -0x7F7F7F80
    d = float16_at(block, "d")
    return quants, d, d * 128.0


@triton.jit
def _q2_k(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * s * q - dmin * m`: 2.625 bits per weight."""
    quants = _bit_pairs(block, "quants", g, w)
    d, dmin = float16_at(block, "d"), float16_at(block, "dmin")
    pair = number_at(block, "scales", g)  # s in the low nibble, and m in the high one
    return quants, d * to_float(pair & 15), dmin * to_float(pair >> 4)


@triton.jit
def _q3_k(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (s - 32) * (q - 4)`, with 6-bit s: 3.4375 bits per weight."""
    quants = _bit_pairs(block, "low", g, w)
    # Bit n of byte i belongs to weight 32n + i.
    quants |= from_each_byte(word_at(block, "high", w, start=g % 2 * 4), g // 2, 1) << 2
    d = float16_at(block, "d")
    # Byte i has four low bits of groups i and i + 8, or two high bits of every fourth.
    low = (number_at(block, "scales_low", g % 8) >> (g // 8 * 4)) & 15
    high = (number_at(block, "scales_high", g % 4) >> (g // 4 * 2)) & 3
    scale = d * (to_float(low | (high << 4)) - 32.0)
    return quants, scale, scale * 4.0


@triton.jit
def _q4_k(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * s * q - dmin * m`, with 6-bit s and m: 4.5 bits per weight."""
    quants = _paired_nibbles(block, "quants", g, w)
    scale, offset = _six_bit_affine(block, g)
    return quants, scale, offset


@triton.jit
def _q5_k(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * s * q - dmin * m`, with 6-bit s and m: 5.5 bits per weight."""
    quants = _paired_nibbles(block, "low", g, w)
    # Bit n of byte i belongs to weight 32n + i.
    quants |= from_each_byte(word_at(block, "high", w), g, 1) << 4
    scale, offset = _six_bit_affine(block, g)
    return quants, scale, offset


@triton.jit
def _q6_k(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * s * (q - 32)`, with s signed: 6.5625 bits per weight."""
    # Each run of 64 bytes holds 64 numbers in its low nibbles, and 64 in the high ones.
    low = word_at(block, "low", w, start=g // 8 * 16 + g % 4 * 4)
    quants = from_each_byte(low, g % 8 // 4 * 4, 4)
    quants |= _bit_pairs(block, "high", g, w) << 4
    d = float16_at(block, "d")
    scale = d * (to_float(number_at(block, "scales", g) ^ 128) - 128.0)
    return quants, scale, scale * 32.0


@triton.jit
def _tq1_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (q - 1)`, where q is a base-3 digit: 1.6875 bits per weight.

    The digits lie in runs of 8, 4 and 1 words, whose bytes hold five, five and four
    each. A run gives the first digit of each of its bytes, then the second, and so on.
    """
    i = 8 * g + w  # the runs give 40, 20 and 4 words of quants
    digit = tl.where(i < 40, i // 8, tl.where(i < 60, i // 4 - 10, i - 60))
    index = tl.where(i < 40, i % 8, tl.where(i < 60, 8 + i % 4, 12))
    word = word_at(block, "digits", index)
    # byte / 256 is a fraction in base 3. Times 3^digit, modulo 256, it starts with the
    # wanted digit, and times 3 again that digit is carried out into the next byte. Even
    # and odd bytes go separately, to leave room for the carry.
    power = tl.where(digit == 4, 81, (0x1B090301 >> (digit % 4 * 8)) & 255)  # 3^digit
    even = (((word & 0x00FF00FF) * power) & 0x00FF00FF) * 3
    odd = ((((word >> 8) & 0x00FF00FF) * power) & 0x00FF00FF) * 3
    quants = ((even >> 8) & 0x00030003) | (odd & 0x03000300)
    d = float16_at(block, "d")
    return quants, d, d


@triton.jit
def _tq2_0(block: Block, g: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, ...]:
    """`d * (q - 1)`: 2.0625 bits per weight."""
    quants = _bit_pairs(block, "quants", 2 * g + w // 4, w % 4)
    d = float16_at(block, "d")
    return quants, d, d


@triton.constexpr_function
def decoder_of(format: str) -> triton.JITFunction:
    # Only code that a function names enters Triton's cache key, so this is no global.
    decoders = {
        "Q1_0": _q1_0,
        "Q2_0": _q2_0,
        "Q4_0": _q4_0,
        "Q4_1": _q4_1,
        "Q5_0": _q5_0,
        "Q5_1": _q5_1,
        "Q8_0": _q8_0,
        "Q2_K": _q2_k,
        "Q3_K": _q3_k,
        "Q4_K": _q4_k,
        "Q5_K": _q5_k,
        "Q6_K": _q6_k,
        "TQ1_0": _tq1_0,
        "TQ2_0": _tq2_0,
    }
    return (decoders | grid_decoders())[format]
