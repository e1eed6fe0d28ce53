# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Random weights and inputs, from which the operations on packed weights are tried."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm.kernels.common.batch import Batch
from vllm.kernels.gguf import reference
from vllm.kernels.gguf.panels import PackedWeight, pack
from vllm.utils.gguf_formats import BY_NAME, PANEL_ROWS, Format

_DISTINCT_PANELS = 3
_CHUNK = 32  # inputs that share a scale when they are rounded to int8
_LONG_ROW = 1024


class Shape(NamedTuple):
    format: Format
    rows: int
    columns: int

    @classmethod
    def of(cls, format: str, rows: int, columns: int) -> "Shape":
        return cls(BY_NAME[format], rows, columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def __str__(self) -> str:
        return f"{self.format.name} {self.rows}x{self.columns}"


def odd_width(format: str) -> int:
    """Whole blocks, but no whole tiles."""
    return {1: 77, 32: 5 * 32}.get(block := BY_NAME[format].block_values, 3 * block)


class RandomWeight:
    """A matrix, or a stack, that repeats a few panels, so its reference takes no time.

    Row r of matrix m holds `values[m % distinct, r % 48]`. Without `distinct`, all of a
    stack's matrices differ. On the meta device, it has no `values`.
    """

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        matrices: int | None = None,
        distinct: int | None = None,
    ) -> None:
        format, rows, columns = shape
        stack = () if matrices is None else (matrices,)
        if device.type == "meta":
            size = *stack, *format.packed_shape(rows, columns)
            data = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            drawn = (distinct,) if distinct else stack
            few_rows = _DISTINCT_PANELS * PANEL_ROWS
            raw = reference.random_blocks(format, *drawn, few_rows, columns)
            self.values = reference.dequantize(raw, format)
            panels = torch.arange(-(-rows // PANEL_ROWS), device=device)
            data = pack(raw.to(device), format).data
            data = data.index_select(-2, panels % _DISTINCT_PANELS)
            if matrices and distinct:
                data = data[torch.arange(matrices, device=device) % distinct]
        self.packed = PackedWeight(data, *shape)
        self._factors = torch.ones(())

    @property
    def row_kinds(self) -> torch.Tensor:
        """For each of its rows, the row of `values` that it holds."""
        return torch.arange(self.packed.rows) % self.values.shape[-2]

    def values_in(self, dtype: torch.dtype) -> torch.Tensor:
        """`values`, if weights are rounded to `dtype` before their factors apply."""
        return (self.values / self._factors).to(dtype).float() * self._factors

    def times(self, x: torch.Tensor, is_rounded: bool = False) -> torch.Tensor:
        """`x` [..., tokens, columns] times the transpose, in float32.

        `is_rounded` takes the weights as they are when unpacked to the dtype of `x`.
        """
        values = self.values.to(x.dtype).float() if is_rounded else self.values
        return (x.float() @ values.mT)[..., self.row_kinds]

    def take_factors(self, factors: torch.Tensor) -> None:
        """Gives each distinct matrix a factor, and writes them to `factors`."""
        self.packed = self.packed.with_factors(factors)
        if not factors.is_meta:
            drawn = 0.5 + torch.rand(self.values.shape[:-2])
            self._factors = drawn[..., None, None]
            self.values = self.values * self._factors
            factors.copy_(drawn.flatten()[torch.arange(len(factors)) % drawn.numel()])

    def elsewhere(self) -> "RandomWeight":
        other = copy.copy(self)
        moved = self.packed._replace(data=self.packed.data.clone())
        other.packed = moved.with_factors(self.packed.factors)
        return other


def give_factors(weights: Sequence[RandomWeight]) -> None:
    """As in a layer, they are rows of one tensor. Triton compiles by alignment."""
    data = weights[0].packed.data
    shape = len(weights), len(data) if data.ndim == 3 else 1
    rows = data.new_empty(shape, dtype=torch.float32)
    for weight, factors in zip(weights, rows, strict=True):
        weight.take_factors(factors)


def exact_values(shape: tuple[int, ...]) -> torch.Tensor:
    """Values that int8 and bfloat16 both hold, so that rounding hides no fault.

    Chunks differ in scale, except in a long row. There a quiet chunk's fault would be
    lost among the others.
    """
    *leading, columns = shape
    chunks = *leading, -(-columns // _CHUNK)
    whole = torch.randint(-127, 128, (*chunks, _CHUNK))
    whole[..., 0] = torch.where(whole[..., 0] < 0, -127, 127)
    exponents = torch.randint(-6 if columns > _LONG_ROW else -8, -5, (*chunks, 1))
    return (whole * 2.0**exponents).flatten(-2)[..., :columns].contiguous()


def exact_inputs(batch: Batch, *row: int) -> torch.Tensor:
    return batch.random(batch.tokens, *row, draw=exact_values)
