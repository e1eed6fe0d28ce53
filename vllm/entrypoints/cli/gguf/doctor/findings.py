# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a check reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from vllm.entrypoints.cli.gguf.doctor.record import Card

RTX_BLACKWELL = (
    120  # the capability of the cards for which the driver's traps are known
)


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"
    UNCHECKED = "unchecked"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    text: str
    remedy: str | None = None
    commands: tuple[str, ...] = ()


def name_cards(cards: Iterable[Card]) -> str:
    indices = sorted({card.index for card in cards})
    return f"GPU{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
