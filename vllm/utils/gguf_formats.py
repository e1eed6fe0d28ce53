# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The block formats that the kernels read: the size and the fields of each.

A block is a run of weights from one row. What its fields mean is stated where they are
decoded: in vllm/kernels/gguf/triton_formats.py, and in csrc/gguf/formats.h.

This is not among the kernels, so that reading a header does not import them all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# The rows that are packed together. vllm/kernels/gguf/panels.py draws the layout.
PANEL_ROWS = 16
# Floats have no blocks in a file. Packing pads their rows to blocks of this many.
FLOAT_BLOCK = 32


class Numbers(NamedTuple):
    """A field's type: `length` numbers of `bits` bits, from the lowest bit up."""

    bits: int
    length: int

    @property
    def nbytes(self) -> int:
        return self.bits * self.length // 8


_FLOAT16 = Numbers(bits=16, length=1)


@dataclass(frozen=True)
class Format:
    name: str
    id: int
    """The type's number in a GGUF file."""
    block_values: int
    """Weights in a block. A float counts as a block of one."""
    block_bytes: int
    group: int = 32
    """How many weights share a scale and an offset."""
    scales_at: tuple[int, ...] = ()
    """The bytes of a block at which its float16 fields start. Follows from `fields`.

    IQ1_M has none, since it scatters its scale over several bytes. Nor have MXFP4 and
    NVFP4, whose scales take a byte each.
    """
    has_grid: bool = False
    """Whether a block holds indices into a table of values."""
    fields: Mapping[str, Numbers] = field(default_factory=dict, compare=False)
    """The parts of a quantized block, in the file's order."""

    def __post_init__(self) -> None:
        if not self.fields:
            return
        size = sum(numbers.nbytes for numbers in self.fields.values())
        if size != self.block_bytes:
            raise ValueError(
                f"The fields of {self.name} take {size} bytes, not {self.block_bytes}."
            )
        scales = (name for name, numbers in self.fields.items() if numbers == _FLOAT16)
        object.__setattr__(self, "scales_at", tuple(map(self.offset_of, scales)))

    def offset_of(self, name: str) -> int:
        """The byte of a file's block at which a field starts."""
        earlier = list(self.fields.values())[: list(self.fields).index(name)]
        return sum(numbers.nbytes for numbers in earlier)

    @property
    def is_float(self) -> bool:
        return self.block_values == 1

    @property
    def half_at(self) -> int | None:
        """The byte of a file's block at which its tail starts, or None without a tail.

        A block whose size is no multiple of 4 has a scale of one or two bytes before or
        after its 32-bit words. Packing moves that scale to the end, so it is the tail.
        """
        if self.is_float or self.block_bytes % 4 == 0:
            return None
        return self.scales_at[0] if self.scales_at else 0

    def packed_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """How many panels a matrix takes, and the bytes of each."""
        if self.is_float:
            columns += -columns % FLOAT_BLOCK
        return -(-rows // PANEL_ROWS), PANEL_ROWS * self.row_bytes(columns)

    def row_bytes(self, columns: int) -> int:
        """The size of a row in a file."""
        if columns % self.block_values:
            raise ValueError(f"{columns} values are not whole blocks of {self.name}.")
        return columns // self.block_values * self.block_bytes


_ALL = (
    Format("F32", id=0, block_values=1, block_bytes=4),
    Format("F16", id=1, block_values=1, block_bytes=2),
    Format("BF16", id=30, block_values=1, block_bytes=2),
    Format("F8_E4M3", id=43, block_values=1, block_bytes=1),
    Format(
        "Q1_0",
        id=41,
        block_values=128,
        block_bytes=18,
        fields={"d": _FLOAT16, "quants": Numbers(bits=1, length=128)},
    ),
    Format(
        "Q2_0",
        id=42,
        block_values=64,
        block_bytes=18,
        fields={"d": _FLOAT16, "quants": Numbers(bits=2, length=64)},
    ),
    Format(
        "Q4_0",
        id=2,
        block_values=32,
        block_bytes=18,
        fields={"d": _FLOAT16, "quants": Numbers(bits=4, length=32)},
    ),
    Format(
        "Q4_1",
        id=3,
        block_values=32,
        block_bytes=20,
        fields={
            "d": _FLOAT16,
            "minimum": _FLOAT16,
            "quants": Numbers(bits=4, length=32),
        },
    ),
    Format(
        "Q5_0",
        id=6,
        block_values=32,
        block_bytes=22,
        fields={
            "d": _FLOAT16,
            "high": Numbers(bits=1, length=32),
            "low": Numbers(bits=4, length=32),
        },
    ),
    Format(
        "Q5_1",
        id=7,
        block_values=32,
        block_bytes=24,
        fields={
            "d": _FLOAT16,
            "minimum": _FLOAT16,
            "high": Numbers(bits=1, length=32),
            "low": Numbers(bits=4, length=32),
        },
    ),
    Format(
        "Q8_0",
        id=8,
        block_values=32,
        block_bytes=34,
        fields={"d": _FLOAT16, "quants": Numbers(bits=8, length=32)},
    ),
    Format(
        "Q2_K",
        id=10,
        block_values=256,
        block_bytes=84,
        group=16,
        fields={
            "scales": Numbers(bits=8, length=16),
            "quants": Numbers(bits=2, length=256),
            "d": _FLOAT16,
            "dmin": _FLOAT16,
        },
    ),
    Format(
        "Q3_K",
        id=11,
        block_values=256,
        block_bytes=110,
        group=16,
        fields={
            "high": Numbers(bits=1, length=256),
            "low": Numbers(bits=2, length=256),
            "scales_low": Numbers(bits=8, length=8),
            "scales_high": Numbers(bits=8, length=4),
            "d": _FLOAT16,
        },
    ),
    Format(
        "Q4_K",
        id=12,
        block_values=256,
        block_bytes=144,
        fields={
            "d": _FLOAT16,
            "dmin": _FLOAT16,
            "scales": Numbers(bits=8, length=4),
            "minimums": Numbers(bits=8, length=4),
            "low_nibbles": Numbers(bits=8, length=4),
            "quants": Numbers(bits=4, length=256),
        },
    ),
    Format(
        "Q5_K",
        id=13,
        block_values=256,
        block_bytes=176,
        fields={
            "d": _FLOAT16,
            "dmin": _FLOAT16,
            "scales": Numbers(bits=8, length=4),
            "minimums": Numbers(bits=8, length=4),
            "low_nibbles": Numbers(bits=8, length=4),
            "high": Numbers(bits=1, length=256),
            "low": Numbers(bits=4, length=256),
        },
    ),
    Format(
        "Q6_K",
        id=14,
        block_values=256,
        block_bytes=210,
        group=16,
        fields={
            "low": Numbers(bits=4, length=256),
            "high": Numbers(bits=2, length=256),
            "scales": Numbers(bits=8, length=16),
            "d": _FLOAT16,
        },
    ),
    Format(
        "IQ1_S",
        id=19,
        block_values=256,
        block_bytes=50,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "entries_low": Numbers(bits=8, length=32),
            "codes": Numbers(bits=16, length=8),
        },
    ),
    Format(
        "IQ1_M",
        id=29,
        block_values=256,
        block_bytes=56,
        group=16,
        has_grid=True,
        fields={
            "entries_low": Numbers(bits=8, length=32),
            "codes": Numbers(bits=4, length=32),
            "scales": Numbers(bits=16, length=4),
        },
    ),
    Format(
        "IQ2_XXS",
        id=16,
        block_values=256,
        block_bytes=66,
        has_grid=True,
        fields={"d": _FLOAT16, "codes": Numbers(bits=8, length=64)},
    ),
    Format(
        "IQ2_XS",
        id=17,
        block_values=256,
        block_bytes=74,
        group=16,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "codes": Numbers(bits=16, length=32),
            "scales": Numbers(bits=4, length=16),
        },
    ),
    Format(
        "IQ2_S",
        id=22,
        block_values=256,
        block_bytes=82,
        group=16,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "entries_low": Numbers(bits=8, length=32),
            "signs": Numbers(bits=4, length=64),
            "entries_high": Numbers(bits=2, length=32),
            "scales": Numbers(bits=4, length=16),
        },
    ),
    Format(
        "IQ3_XXS",
        id=18,
        block_values=256,
        block_bytes=98,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "entries": Numbers(bits=8, length=64),
            "codes": Numbers(bits=32, length=8),
        },
    ),
    Format(
        "IQ3_S",
        id=21,
        block_values=256,
        block_bytes=110,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "entries_low": Numbers(bits=8, length=64),
            "entries_high": Numbers(bits=1, length=64),
            "signs": Numbers(bits=4, length=64),
            "scales": Numbers(bits=4, length=8),
        },
    ),
    Format(
        "IQ4_NL",
        id=20,
        block_values=32,
        block_bytes=18,
        has_grid=True,
        fields={"d": _FLOAT16, "entries": Numbers(bits=4, length=32)},
    ),
    Format(
        "IQ4_XS",
        id=23,
        block_values=256,
        block_bytes=136,
        has_grid=True,
        fields={
            "d": _FLOAT16,
            "scales_high": Numbers(bits=2, length=8),
            "scales_low": Numbers(bits=4, length=8),
            "entries": Numbers(bits=4, length=256),
        },
    ),
    Format(
        "TQ1_0",
        id=34,
        block_values=256,
        block_bytes=54,
        fields={"digits": Numbers(bits=8, length=52), "d": _FLOAT16},
    ),
    Format(
        "TQ2_0",
        id=35,
        block_values=256,
        block_bytes=66,
        fields={"quants": Numbers(bits=2, length=256), "d": _FLOAT16},
    ),
    Format(
        "MXFP4",
        id=39,
        block_values=32,
        block_bytes=17,
        has_grid=True,
        fields={
            "exponent": Numbers(bits=8, length=1),
            "entries": Numbers(bits=4, length=32),
        },
    ),
    Format(
        "NVFP4",
        id=40,
        block_values=64,
        block_bytes=36,
        group=16,
        has_grid=True,
        fields={
            "scales": Numbers(bits=8, length=4),
            "entries": Numbers(bits=4, length=64),
        },
    ),
)
FORMATS = {format.id: format for format in _ALL}
BY_NAME = {format.name: format for format in _ALL}
