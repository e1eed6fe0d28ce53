# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The facts about a node. None always means that a fact could not be read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from vllm.distributed.collectives.results import Measurements

Reach = Literal["nvlink", "pcie", "none"]


@dataclass(frozen=True)
class Link:
    """A PCIe link, from a root or switch port down to a switch or a GPU."""

    port: str | None
    device: str
    width: int | None
    generation: int | None
    most_width: int | None
    """The lanes that both ends have."""
    most_generation: int | None
    """The generation that both ends support."""
    acs: int | None = None
    """The port's ACS control register, or 0 if it has none."""
    loaded_generation: int | None = None
    """The highest that was seen while all-reduces ran."""


@dataclass(frozen=True)
class Card:
    index: int
    """As `nvidia-smi` counts."""
    name: str
    capability: int | None
    memory_bytes: int | None
    used_bytes: int | None
    bar1_bytes: int | None
    most_width: int | None
    most_generation: int | None
    links: tuple[Link, ...]
    """From the root port down. The last is the card's own."""
    socket: int | None
    numa_node: int | None
    iommu: str | None
    """The kernel's name for the type of its domain, or "off"."""
    peers: dict[int, Reach]
    """By the other cards' indices. One about which the driver is silent is absent."""

    @property
    def switch(self) -> str | None:
        """The topmost switch above the card."""
        return self.links[0].device if len(self.links) > 1 else None

    @property
    def is_path_known(self) -> bool:
        return bool(self.links and self.links[0].port)

    @property
    def is_busy(self) -> bool:
        """A desktop takes less than this, and a server far more."""
        return (self.used_bytes or 0) > (self.memory_bytes or 0) / 10


@dataclass(frozen=True)
class Setting:
    value: str
    source: str = "the environment"


@dataclass(frozen=True)
class Node:
    cards: tuple[Card, ...]
    """The visible ones, in the order of their ranks."""
    driver: str | None = None
    driver_fault: tuple[str, str] | None = None
    """A cause and its remedy."""
    is_virtual: bool = False
    is_container: bool = False
    is_hmm_disabled: bool | None = None
    registry: dict[str, str] | None = None
    """The driver's NVreg_RegistryDwords."""
    shared_memory_bytes: int | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    """NCCL's, and the few others that bear on all-reduces."""

    @property
    def group(self) -> tuple[Card, ...]:
        """The cards of the largest tensor parallel size that is a power of two."""
        return self.cards[: 1 << len(self.cards).bit_length() >> 1]

    def pairs(self, *reaches: Reach | None) -> list[tuple[Card, Card]]:
        """Ordered pairs of cards, of which the first reaches the second like this."""
        return [
            (card, other)
            for card in self.cards
            for other in self.cards
            if other is not card and card.peers.get(other.index) in reaches
        ]


@dataclass(frozen=True)
class Record:
    node: Node
    measurements: "Measurements | None"
