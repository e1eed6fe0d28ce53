# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Addressing and writing a paged cache in Triton.

A cache is [num_blocks, CACHE_BLOCK_SIZE, width]. A slot numbers its rows through all
blocks, and a position numbers the tokens of one request. A cache can have more than
2^31 elements, so offsets are int64.

An operand without a stated type is float32, float16 or bfloat16.
"""

import triton
import triton.language as tl

from vllm.kernels.common.numerics import narrow, widen


@triton.jit
def row_offsets(
    blocks_ptr: tl.tensor,  # int32 [max_blocks]: its row of the block table
    positions: tl.tensor,  # [keys]
    valid: tl.tensor,  # bool [keys]. The others are looked up in block 0
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    CACHE_BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """The offsets in the cache of one request's positions, as int64 [keys]."""
    block = tl.load(blocks_ptr + positions // CACHE_BLOCK_SIZE, valid, 0).to(tl.int64)
    return (
        block * cache_block_stride
        + (positions % CACHE_BLOCK_SIZE).to(tl.int64) * cache_row_stride
    )


@triton.jit
def slot_offset(
    slot: tl.tensor,
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    CACHE_BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """The offset in the cache of a slot's row, as int64."""
    slot = slot.to(tl.int64)
    return (
        slot // CACHE_BLOCK_SIZE * cache_block_stride
        + slot % CACHE_BLOCK_SIZE * cache_row_stride
    )


@triton.jit
def _copy(source_ptr: tl.tensor, target_ptr: tl.tensor, WIDTH: tl.constexpr) -> None:
    for first in tl.static_range(0, WIDTH, 512):
        columns = first + tl.arange(0, 512)
        inside = columns < WIDTH
        tl.store(target_ptr + columns, tl.load(source_ptr + columns, inside), inside)


@triton.jit(do_not_specialize=["slots_ptr"])
def store_rows(
    cache_ptr: tl.tensor,  # [num_blocks, CACHE_BLOCK_SIZE, LEFT + RIGHT]
    slots_ptr: tl.tensor,  # int64 [num_tokens]
    left_ptr: tl.tensor,  # [num_tokens, LEFT], of the cache's dtype
    right_ptr: tl.tensor,  # [num_tokens, RIGHT], likewise. RIGHT may be 0
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    left_stride: tl.tensor,
    right_stride: tl.tensor,
    CACHE_BLOCK_SIZE: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
) -> None:
    """Copies left[t] and right[t], side by side, into the cache's row slots[t].

    There is a program for each token. One with a negative slot does nothing.
    """
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + token)
    if slot >= 0:
        row_ptr = cache_ptr + slot_offset(
            slot, cache_block_stride, cache_row_stride, CACHE_BLOCK_SIZE
        )
        _copy(left_ptr + token * left_stride, row_ptr, LEFT)
        _copy(right_ptr + token * right_stride, row_ptr + LEFT, RIGHT)


# Triton's own e4m3 does not compile for sm_80, and its interpreter rounds it wrongly.
@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """float32 to the bits of an e4m3 number, rounded to nearest with ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    # Lower the exponent's bias from 127 to 7, and round off 20 bits.
    normal = (size - (120 << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
    # Under 2^-6, an e4m3 number is a multiple of 2^-9. The lowest bit of the float 2^14
    # is worth 2^-9 too, so the sum rounds, and its low bits count those multiples.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15
    size = tl.where(size < (121 << 23), subnormal, normal & 127)
    return (((bits >> 24) & 128) | size).to(tl.uint8)


@triton.jit
def from_e4m3(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bits of e4m3 numbers, to exactly a 256th of their values in `dtype`.

    The bits are moved into a float16, whose exponent has a bias of 15 and not 7.
    """
    # Widening copies the sign to bits 14 and 15, and the mask clears bit 14.
    bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    halves = bits.to(tl.float16, bitcast=True)
    return halves if dtype == tl.float16 else narrow(halves.to(tl.float32), dtype)


@triton.jit(do_not_specialize=["slots_ptr"])
def store_fp8_rows(
    cache_ptr: tl.tensor,  # uint8 [num_blocks, CACHE_BLOCK_SIZE, Fp8Row.nbytes]
    slots_ptr: tl.tensor,  # int64 [num_tokens]
    latent_ptr: tl.tensor,  # [num_tokens, LATENT]
    rope_ptr: tl.tensor,  # [num_tokens, ROPE]
    cache_block_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    latent_stride: tl.tensor,
    rope_stride: tl.tensor,
    CACHE_BLOCK_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_AT: tl.constexpr,
    SCALE_AT: tl.constexpr,
    BLOCK: tl.constexpr,  # a power of two, at least LATENT and ROPE
) -> None:
    """Writes each token's `Fp8Row` into the cache's row slots[t].

    There is a program for each token. One with a negative slot does nothing.
    """
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + token)
    if slot >= 0:
        row_ptr = cache_ptr + slot_offset(
            slot, cache_block_stride, cache_row_stride, CACHE_BLOCK_SIZE
        )
        columns = tl.arange(0, BLOCK)
        x = tl.load(latent_ptr + token * latent_stride + columns, columns < LATENT, 0.0)
        x = widen(x)
        # The largest magnitude, rounded down to a power of two, as a float32's bits.
        # It is at least 2^-100, so that the inverse is finite. NaN makes it infinite.
        bits = tl.maximum(tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000), 27 << 23)
        # The scale is a 128th of that. Its inverse is the same with exponent negated.
        inverse = (0x7F000000 - (bits - (7 << 23))).to(tl.float32, bitcast=True)
        tl.store(row_ptr + columns, _to_e4m3(x * inverse), columns < LATENT)
        scale = bits.to(tl.float32, bitcast=True) * 0.0078125
        tl.store((row_ptr + SCALE_AT).to(tl.pointer_type(tl.float32)), scale)
        key = widen(
            tl.load(rope_ptr + token * rope_stride + columns, columns < ROPE, 0.0)
        )
        target_ptr = (row_ptr + ROPE_AT).to(tl.pointer_type(tl.bfloat16))
        tl.store(target_ptr + columns, narrow(key, tl.bfloat16), columns < ROPE)
