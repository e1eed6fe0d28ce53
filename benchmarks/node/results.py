# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a run has found so far. It is saved after each step, so nothing is lost."""

import dataclasses
import enum
import json
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FILE = "results.json"
_FORMAT = 1
PLAIN, MTP = "without MTP", "with MTP"
"""The server's variants."""


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    INCOMPLETE = "incomplete"
    SKIPPED = "skipped"


class Outcome(NamedTuple):
    status: Status
    summary: str
    details: str = ""
    """Markdown."""


@dataclass
class Step:
    status: Status
    summary: str
    details: str
    seconds: float
    ended: str = field(default_factory=lambda: time.strftime("%Y-%m-%d %H:%M"))


@dataclass
class Point:
    """One workload's rates in tokens a second, with a value for each round."""

    streams: int
    context: int
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    tokens_per_step: float | None = None
    """With drafts."""
    obstacle: str = ""
    """Why a rate is missing."""

    def median(self, kind: str) -> float | None:
        rates = getattr(self, kind)
        return statistics.median(rates) if rates else None


@dataclass
class Results:
    facts: dict[str, Any]
    steps: dict[str, Step] = field(default_factory=dict)
    points: dict[str, list[Point]] = field(default_factory=dict)
    """By the server's variant: without MTP, or with it."""

    def save(self, folder: Path) -> None:
        partial = folder / f"{FILE}.partial"
        content = {"format": _FORMAT} | dataclasses.asdict(self)
        partial.write_text(json.dumps(content, indent=1))
        partial.replace(folder / FILE)

    @classmethod
    def load(cls, folder: Path) -> "Results":
        try:
            saved = json.loads((folder / FILE).read_text())
            steps = {
                name: Step(**step | {"status": Status(step["status"])})
                for name, step in saved["steps"].items()
            }
            points = {
                variant: [Point(**point) for point in found]
                for variant, found in saved["points"].items()
            }
            return cls(saved["facts"], steps, points)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(
                f"error: {folder / FILE} holds no earlier results ({error}). Name an "
                "earlier report's folder in --output, or drop --add."
            ) from None
