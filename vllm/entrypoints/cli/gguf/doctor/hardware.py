# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks of the cards, and of how they are connected."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from vllm.entrypoints.cli.gguf.doctor.findings import (
    RTX_BLACKWELL,
    Finding,
    Status,
    name_cards,
)
from vllm.entrypoints.cli.gguf.doctor.record import Card, Link, Node

_GIB = 1 << 30
_BIFURCATION = (
    "Use a slot with all lanes, or give this one all of them in the BIOS (bifurcation)."
)
_RESEAT = "Power off, and reseat the card, its riser and its cables."
_SET_GENERATION = (
    "Set the slot to its highest generation in the BIOS, or use a newer slot."
)


def gigabytes_per_second(generation: int, width: int) -> float:
    """In one direction: 63 for Gen5 x16. It is a little high before Gen3."""
    return 63 * 2.0 ** (generation - 5) * width / 16


def _without_cards(node: Node) -> Finding:
    if visible := node.settings.get("CUDA_VISIBLE_DEVICES"):
        text = f"No GPU is visible, with CUDA_VISIBLE_DEVICES={visible.value!r}."
        remedy = "Unset it, or list indices or UUIDs that `nvidia-smi -L` shows."
        return Finding("GPUs", Status.PROBLEM, text, remedy)
    remedy = "If there should be one, see whether `lspci -d 10de:` lists it."
    if node.is_container:
        remedy = "If the host has GPUs, give them to this container: `--gpus all`."
    elif node.is_virtual:
        remedy = "If the host has GPUs, pass them through to this virtual machine."
    text = "No NVIDIA GPU was found, so `vllm serve` would use the CPU."
    return Finding("GPUs", Status.PROBLEM, text, remedy)


def driver_and_cards(node: Node) -> Iterator[Finding]:
    if node.driver_fault:
        cause, remedy = node.driver_fault
        text = f"{cause[:1].upper()}{cause[1:]}."
        yield Finding("driver", Status.PROBLEM, text, f"{remedy}.")
        return
    if not node.cards:
        yield _without_cards(node)
        return
    yield Finding("driver", Status.OK, f"Version {node.driver}.")
    kinds = Counter(card.name for card in node.cards)
    text = ", ".join(f"{count} x {name}" for name, count in kinds.items()) + "."
    if len(kinds) > 1:
        text += " The slowest sets the pace, and the smallest the size of the cache."
    if len(node.cards) == 1:
        text += " One GPU has no peers, so peer traffic needs no checks."
    yield Finding("GPUs", Status.NOTE if len(kinds) > 1 else Status.OK, text)


def _link_faults(card: Card, link: Link) -> Iterator[tuple[str, str]]:
    """Against the card's own link. An idle one lowers its speed, but not its width."""
    generation = link.loaded_generation or link.most_generation
    if (
        generation
        and link.width
        and card.most_generation
        and card.most_width
        and gigabytes_per_second(generation, link.width)
        >= gigabytes_per_second(card.most_generation, card.most_width)
    ):
        return  # half the lanes of a newer generation will do
    if link.width and card.most_width and link.width < card.most_width:
        lanes = f"{link.width} of {card.most_width} lanes"
        if link.most_width is None:
            yield f"uses {lanes}", f"{_BIFURCATION} If it has them: {_RESEAT}"
        elif link.width < link.most_width:
            yield f"came up with {lanes}", _RESEAT
        else:
            yield f"has only {lanes}", _BIFURCATION
    if generation and card.most_generation and generation < card.most_generation:
        speed = f"Gen{generation}, where the card has Gen{card.most_generation}"
        if generation < (link.most_generation or 0):
            yield f"stayed under load at {speed}", f"{_SET_GENERATION} Else: {_RESEAT}"
        else:
            yield f"supports only {speed}", _SET_GENERATION


def links(node: Node) -> Iterator[Finding]:
    faults = defaultdict(list)  # a switch's link is reported once, for all its cards
    unread, idle = [], []
    for card in node.cards:
        for link in card.links:
            for fault, remedy in _link_faults(card, link):
                faults[link.port or link.device, fault, remedy].append(card)
            if not (link.width and link.most_generation):
                unread.append(card)
            elif not link.loaded_generation and link.generation != link.most_generation:
                idle.append(card)
        if not (card.is_path_known and card.most_width and card.most_generation):
            unread.append(card)
    for (place, fault, remedy), cards in faults.items():
        text = f"The link at {place}, to {name_cards(cards)}, {fault}."
        yield Finding("links", Status.PROBLEM, text, remedy)
    if unread:
        text = f"Not every link between the root and {name_cards(unread)} can be read."
        yield Finding("links", Status.UNCHECKED, text, "On the host, see `lspci -vv`.")
    elif not faults:
        kinds = {f"Gen{card.most_generation} x{card.most_width}" for card in node.cards}
        text = f"The whole path to the root supports {', '.join(sorted(kinds))}."
        yield Finding("links", Status.OK, text)
    if idle:
        text = f"The speed of {name_cards(idle)} is lowered, as is usual when idle."
        yield Finding("links", Status.NOTE, f"{text} It was not seen under load.")


def topology(node: Node) -> Iterator[Finding]:
    if not all(card.is_path_known for card in node.cards):
        text = "The switches and sockets between the GPUs cannot be seen from here."
        remedy = "On the host, see `nvidia-smi topo -m`."
        yield Finding("topology", Status.UNCHECKED, text, remedy)
        return
    places = defaultdict(list)
    for card in node.cards:
        socket = "an unknown socket" if card.socket is None else f"socket {card.socket}"
        numa = "" if card.numa_node is None else f", NUMA node {card.numa_node}"
        switch = f"behind the switch {card.switch}" if card.switch else "no switch"
        places[f"{socket}{numa}, {switch}"].append(card)
    for place, cards in places.items():
        status = Status.UNCHECKED if cards[0].socket is None else Status.OK
        yield Finding("topology", status, f"{name_cards(cards)}: {place}.")


def peer_access(node: Node) -> Iterator[Finding]:
    check = "peer access"
    if silent := node.pairs(None):
        text = f"The driver does not say whom {name_cards(c for c, _ in silent)} reach."
        yield Finding(check, Status.UNCHECKED, text, "See `nvidia-smi topo -p2p rw`.")
    if apart := node.pairs("none"):
        pairs = sorted({tuple(sorted((a.index, b.index))) for a, b in apart})
        text = (
            f"{len(pairs)} of {len(node.cards) * (len(node.cards) - 1) // 2} pairs, "
            f"such as GPUs {pairs[0][0]} and {pairs[0][1]}, have none. Their "
            "all-reduces go through the host's memory."
        )
        remedy = "Enable Above 4G Decoding and Resizable BAR in the BIOS."
        if any("GeForce" in card.name for card, _ in apart):
            remedy = (
                "NVIDIA's driver denies it to GeForce cards. Use professional ones."
            )
        elif node.is_virtual:
            remedy = (
                "Ask for a virtual machine with GPU peer-to-peer, or use bare metal."
            )
        yield Finding(check, Status.PROBLEM, text, remedy)
    if not (silent or apart):
        way = "PCIe" if node.pairs("pcie") else "NVLink"
        yield Finding(check, Status.OK, f"The driver offers it to all, over {way}.")


def bar1(node: Node) -> Iterator[Finding]:
    """These cards reach each other's memory through this window."""
    cards = [card for card in node.cards if card.capability == RTX_BLACKWELL]
    sizes = [(card, card.bar1_bytes, card.memory_bytes) for card in cards]
    unread = [card for card, window, memory in sizes if not (window and memory)]
    if small := [
        card for card, window, memory in sizes if window and window < (memory or 0)
    ]:
        least = min(card.bar1_bytes or 0 for card in small) / _GIB
        text = f"On {name_cards(small)} it spans only {least:g} GiB of the memory."
        remedy = "Enable Above 4G Decoding and Resizable BAR in the BIOS."
        yield Finding("BAR1", Status.PROBLEM, text, remedy)
    if unread:
        text = f"The driver does not give its size for {name_cards(unread)}."
        yield Finding("BAR1", Status.UNCHECKED, text, "See `nvidia-smi -q -d MEMORY`.")
    elif cards and not small:
        yield Finding("BAR1", Status.OK, "It spans all of each card's memory.")
