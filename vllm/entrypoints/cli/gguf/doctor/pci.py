# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A PCI device's path to its root port, as sysfs shows it."""

import struct
from pathlib import Path

import regex as re

from vllm.entrypoints.cli.gguf.doctor.record import Link

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6, 128: 7}  # by GT/s
_FIRST_EXTENDED_CAPABILITY, _CONFIG_BYTES = 0x100, 0x1000
_ACS_CAPABILITY = 0x000D


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def _width(path: Path) -> int | None:
    text = read_text(path) or ""
    return int(text) if text.isdecimal() and 0 < int(text) <= 32 else None


def _generation(path: Path) -> int | None:
    """The file says "32.0 GT/s PCIe", "8 GT/s" or "Unknown"."""
    speed = re.match(r"\d+(\.\d+)?", read_text(path) or "")
    return _GENERATIONS.get(float(speed[0])) if speed else None


def _least(first: int | None, second: int | None) -> int | None:
    return min(first, second) if first and second else None


def _acs_control(port: Path) -> int | None:
    """Walks the extended capabilities. Only root is shown more than 64 bytes."""
    try:
        config = (port / "config").read_bytes()
    except OSError:
        return None
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(config) - 8:
        header, _, control = struct.unpack_from("<IHH", config, offset)
        if header == 0xFFFFFFFF or offset in seen:  # no answer, or a loop
            return None
        if header & 0xFFFF == _ACS_CAPABILITY:
            return control
        seen.add(offset)
        offset = (header >> 20) & ~3
    return 0 if offset == 0 and len(config) == _CONFIG_BYTES else None


def folder_of(root: Path, address: str) -> Path:
    return root / "sys/bus/pci/devices" / address


def current_generation(device: Path) -> int | None:
    return _generation(device / "current_link_speed")


def most_width(device: Path) -> int | None:
    return _width(device / "max_link_width")


def links_above(device: Path) -> list[Link]:
    """From the root port down. Empty if the device hangs on no port that we can see.

    Its folder lies in those of its ancestors: a root port, then each switch's upstream
    and downstream port. Those two are joined inside the switch, not by a link.
    """
    links: list[Link] = []
    device = device.resolve()
    while _ADDRESS.fullmatch(device.name) and _ADDRESS.fullmatch(device.parent.name):
        ends = port, _ = device.parent, device
        link = Link(
            port=port.name,
            device=device.name,
            width=_width(port / "current_link_width"),
            generation=current_generation(port),
            most_width=_least(*map(most_width, ends)),
            most_generation=_least(*(_generation(e / "max_link_speed") for e in ends)),
            acs=_acs_control(port),
        )
        links.insert(0, link)
        device = port.parent
    return links


def numa_node(device: Path) -> int | None:
    text = read_text(device / "numa_node") or ""
    return int(text) if text.isdecimal() else None  # -1 where the firmware names none


def socket(root: Path, node: int | None) -> int | None:
    """That of a NUMA node's processors, or of all where the device names no node."""
    folder = (
        root / "sys/devices/system" / ("cpu" if node is None else f"node/node{node}")
    )
    files = folder.glob("cpu[0-9]*/topology/physical_package_id")
    found = {text for text in map(read_text, files) if text and text.isdecimal()}
    return int(found.pop()) if len(found) == 1 else None


def iommu(device: Path) -> str | None:
    if not device.is_dir():
        return None
    group = device / "iommu_group"
    return read_text(group / "type") if group.is_symlink() else "off"
