# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A batch of tokens, for which an operation makes up its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

# Drawing more values than this takes long, so a larger tensor repeats its rows.
_DISTINCT_VALUES = 1 << 23


class Operands(SimpleNamespace):
    """What one call of an operation is given, by name."""

    def but(self, **others: Any) -> "Operands":
        return Operands(**vars(self) | others)


@dataclass(frozen=True)
class Batch:
    """Values are drawn on the CPU. On the meta device, none are drawn."""

    tokens: int
    dtype: torch.dtype
    device: torch.device
    length: int = 1
    """Of the longest context."""
    requests: int = 1
    """Token t belongs to request t % requests."""
    is_trial: bool = False
    """A trial is irregular on purpose. Other batches are like those of a real step."""
    cache_bytes: int = 0
    """The least that a paged cache takes, so that a benchmark finds its rows cold."""

    def lengths(self) -> torch.Tensor:
        """How many positions each token sees: int64 [tokens], on the CPU."""
        token = torch.arange(self.tokens)
        fewer = token if self.is_trial else token.flip(0) // self.requests
        return (self.length - fewer).clamp(min=1)

    def computed(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        compute: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        return compute().to(self.device, dtype)

    def random(
        self,
        *shape: int,
        dtype: torch.dtype | None = None,
        draw: Callable[[tuple[int, ...]], torch.Tensor] = torch.randn,
    ) -> torch.Tensor:
        """`draw` is given a shape, which may have fewer rows than the result."""
        dtype, (rows, *row) = dtype or self.dtype, shape

        def compute() -> torch.Tensor:
            distinct = _DISTINCT_VALUES // max(1, math.prod(row)) | 1
            if rows <= distinct:
                return draw(shape)
            values = draw((distinct, *row)).to(self.device, dtype)
            return values[torch.arange(rows, device=self.device) % distinct]

        return self.computed(shape, dtype, compute)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def places(self, count: int) -> torch.Tensor:
        """A different one of `count` places for each token: int64 [tokens]."""
        return self.computed(
            (self.tokens,), torch.int64, lambda: torch.randperm(count)[: self.tokens]
        )
