# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A row of an fp8 cache: the latent in e4m3, the RoPE key in bfloat16, and a scale.

    byte    0                     rope_at              scale_at          nbytes
            | latent: 1 byte each | RoPE key: 2 each   | scale | padding |
    GLM-5   0                     512                  640     644       656

A row is a whole number of 16-byte loads, and its RoPE key starts on such a boundary.

The scale is a float32 power of two that brings the latent's largest value to between
128 and 256, so small latents keep their precision. Mirrors csrc/cpu/fp8_row.h.
"""

from typing import NamedTuple


class Fp8Row(NamedTuple):
    """The offsets in a row, from how many values its two parts have."""

    latent: int
    rope: int

    @property
    def rope_at(self) -> int:
        return self.latent + -self.latent % 16

    @property
    def scale_at(self) -> int:
        return self.rope_at + 2 * (self.rope + self.rope % 2)

    @property
    def nbytes(self) -> int:
        return (self.scale_at + 4 + 15) // 16 * 16
