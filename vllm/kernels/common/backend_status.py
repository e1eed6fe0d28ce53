# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which backend serves each operator in this process, and why not a faster one.

Dispatch, the start-up log, `/metrics`, the tests and the reports all read `STATUS`.
"""

import enum
import itertools
from collections import defaultdict
from typing import NamedTuple


class KernelGroup(enum.Enum):
    """CUDA kernels that are disabled together if one of them fails its self-test."""

    DECODE_GEMM = enum.auto()
    PREFILL_GEMM = enum.auto()
    PREFILL_ATTENTION = enum.auto()
    FUSED_LAYER = enum.auto()
    """The fused attention block."""
    FUSED_MOE = enum.auto()


class BackendRecord(NamedTuple):
    """An operator has several if its backend depends on the shape or batch size."""

    operator: str
    backend: str
    reason: str = ""
    """Why no faster backend serves. Empty if there is none."""
    is_fallback: bool = False
    """Whether a faster backend failed its self-test, or is not built."""
    phase: str = "all"
    """`decode` up to `get_max_decode_tokens` tokens, `prefill` for larger batches.
    `mixed` is a `decode` batch that holds prompt tokens."""

    def to_labels(self) -> dict[str, str]:
        return self._asdict() | {"is_fallback": str(self.is_fallback).lower()}

    @classmethod
    def from_labels(cls, labels: dict[str, str]) -> "BackendRecord":
        return cls(
            labels["operator"],
            labels["backend"],
            labels["reason"],
            labels["is_fallback"] == "true",
            labels["phase"],
        )


def _format_layer_indices(indices: set[int]) -> str:
    """For example, `layers 0-2, 5`."""
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(indices)), lambda p: p[1] - p[0]):
        first, *rest = (index for _, index in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'layers' if len(indices) > 1 else 'layer'} {', '.join(ranges)}"


_Report = tuple[BackendRecord, tuple[KernelGroup, ...], str, int | None]


class BackendStatus:
    def __init__(self) -> None:
        self.disabled: dict[KernelGroup, str] = {}
        """The reason for each group that must not serve."""
        self._reports: set[_Report] = set()

    def disable(self, group: KernelGroup, reason: str) -> None:
        self.disabled.setdefault(group, reason)

    def report(
        self,
        record: BackendRecord,
        requires: tuple[KernelGroup, ...] = (),
        fallback: str = "",
        layer_index: int | None = None,
    ) -> None:
        """`fallback` replaces the backend once a group in `requires` is disabled.

        Layers with equal records share one, whose reason then lists their indices.
        """
        self._reports.add((record, requires, fallback, layer_index))

    def get_records(self) -> list[BackendRecord]:
        layers: dict[BackendRecord, set[int | None]] = defaultdict(set)
        for record, requires, fallback, layer_index in self._reports:
            if reasons := [self.disabled[g] for g in requires if g in self.disabled]:
                record = record._replace(
                    backend=fallback, reason=reasons[0], is_fallback=True
                )
                layer_index = None
            layers[record].add(layer_index)
        records = []
        for record, indices in layers.items():
            if record.reason and None not in indices:
                names = _format_layer_indices({i for i in indices if i is not None})
                record = record._replace(reason=f"{record.reason}, in {names}")
            records.append(record)
        return sorted(records)

    def clear(self) -> None:
        self.disabled.clear()
        self._reports.clear()


STATUS = BackendStatus()


def format_table(records: list[BackendRecord]) -> str:
    rows = [("Operator", "Phase", "Backend", "Why not a faster one")]
    rows += [(r.operator, r.phase, r.backend, r.reason) for r in records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
