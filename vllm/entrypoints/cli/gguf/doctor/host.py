# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks of what the firmware, the kernel and the driver do to peer traffic.

The remedies for RTX PRO 6000 are those of NCCL's manual, and of the notes of its users
at github.com/local-inference-lab/rtx6kpro.
"""

import enum
import shlex
from collections.abc import Iterator

from vllm.entrypoints.cli.gguf.doctor.findings import (
    RTX_BLACKWELL,
    Finding,
    Status,
    name_cards,
)
from vllm.entrypoints.cli.gguf.doctor.record import Node

# Request redirect, completion redirect and egress control.
_ACS_REDIRECTS = 0x04 | 0x08 | 0x20
_FORCED_P2P = {"ForceP2P": "0x11", "RMForceP2PType": "1", "RMPcieP2PType": "2"}
_WITH_FORCED_P2P = {"GrdmaPciTopoCheckOverride": "1", "EnableResizableBar": "1"}
_AS_ROOT = 'sudo "$(command -v vllm)" gguf doctor --no-measure'
_LEAST_SHARED_BYTES = 1 << 30


class KernelSpeed(enum.Enum):
    """How the PCIe all-reduce kernels compared with NCCL at decode's token counts."""

    UNMEASURED = enum.auto()
    FASTER = enum.auto()
    SLOW_PEER_LOADS = enum.auto()
    """None was faster, and among them was one that loads from peer memory."""
    SLOW_PEER_STORES = enum.auto()
    """None was faster, but all of them only store to peer memory."""


def _module_option(node: Node, option: str, file: str) -> tuple[str, tuple[str]]:
    """A remedy, and its command."""
    where = "On the host, run" if node.is_container else "Run"
    remedy = f"{where} this, rebuild the initramfs if it holds the driver, and reboot:"
    line = shlex.quote(f"options {option}")
    return remedy, (f"echo {line} | sudo tee -a /etc/modprobe.d/{file}",)


def acs(node: Node) -> Iterator[Finding]:
    if node.is_virtual:
        text = "A virtual machine cannot see it, and its host needs it for isolation."
        remedy = "If the all-reduces are slow, use bare metal."
        yield Finding("ACS", Status.UNCHECKED, text, remedy)
        return
    ports = {k.port: k.acs for card in node.cards for k in card.links if k.port}
    redirecting = [port for port, acs in ports.items() if (acs or 0) & _ACS_REDIRECTS]
    if redirecting:
        yield Finding(
            "ACS",
            Status.PROBLEM,
            f"{len(redirecting)} of {len(ports)} ports send peer traffic through the "
            "root complex, which can halve its speed or hang it.",
            "Disable ACS in the BIOS, or run this on the host after each boot. Devices "
            "below these ports are then no longer isolated from each other:",
            tuple(
                f"sudo setpci -s {shlex.quote(port)} ECAP_ACS+0x6.w=0000"
                for port in redirecting
            ),
        )
    if None in ports.values() or not all(card.is_path_known for card in node.cards):
        text = "Not every port's setting could be read. Linux shows it only to root."
        where = "on the host, outside the container" if node.is_container else "as root"
        yield Finding("ACS", Status.UNCHECKED, text, f"Check {where}:", (_AS_ROOT,))
    elif not redirecting:
        text = f"None of the {len(ports)} root and switch ports redirects peer traffic."
        yield Finding("ACS", Status.OK, text)


def iommu(node: Node) -> Iterator[Finding]:
    modes = {card.iommu for card in node.cards}
    if cards := [c for c in node.cards if c.iommu not in (None, "off", "identity")]:
        yield Finding(
            "IOMMU",
            Status.PROBLEM,
            f"It translates the addresses of {name_cards(cards)}, which can hang peer "
            "traffic or corrupt it.",
            "Add `iommu=pt` to the kernel's command line, and reboot. With GRUB, that "
            "is GRUB_CMDLINE_LINUX in /etc/default/grub, followed by `update-grub`.",
        )
    elif node.is_virtual:
        text = "A virtual machine cannot see its host's."
        yield Finding("IOMMU", Status.UNCHECKED, text)
    elif None in modes:
        remedy = "On the host, see `sudo dmesg | grep -i iommu`."
        yield Finding("IOMMU", Status.UNCHECKED, "Its mode cannot be read.", remedy)
    else:
        text = "It is off." if modes == {"off"} else "It passes addresses through."
        yield Finding("IOMMU", Status.OK, text)


def hmm(node: Node, has_hung: bool) -> Iterator[Finding]:
    if not (has_hung or any(card.capability == RTX_BLACKWELL for card in node.cards)):
        return
    if node.is_hmm_disabled:
        yield Finding("HMM", Status.OK, "nvidia_uvm has uvm_disable_hmm=1.")
    elif node.is_hmm_disabled is None:
        text = "nvidia_uvm is not loaded, or does not show uvm_disable_hmm."
        remedy = "Run `sudo modprobe nvidia_uvm` on the host, and check again."
        yield Finding("HMM", Status.UNCHECKED, text, remedy)
    else:
        text = (
            "nvidia_uvm lacks uvm_disable_hmm=1, without which peer traffic can hang."
        )
        fix = _module_option(
            node, "nvidia_uvm uvm_disable_hmm=1", "nvidia-uvm-hmm.conf"
        )
        yield Finding("HMM", Status.PROBLEM, text, *fix)


def _number(text: str) -> int | None:
    try:
        return int(text, 0)
    except ValueError:
        return None


def forced_p2p(node: Node, speed: KernelSpeed) -> Iterator[Finding]:
    """Only where peer access is offered: to force it elsewhere would not create it."""
    check, registry = "ForceP2P", node.registry
    cards = [
        card
        for card, _ in node.pairs("pcie")
        if card.capability == RTX_BLACKWELL and not card.switch
    ]
    if not cards:
        return
    if registry is not None and all(
        _number(registry.get(key, "")) == _number(value)
        for key, value in _FORCED_P2P.items()
    ):
        yield Finding(check, Status.OK, "The driver has its settings.")
    elif speed is KernelSpeed.FASTER:
        yield Finding(check, Status.OK, "Not needed: a PCIe kernel already beats NCCL.")
    elif speed is KernelSpeed.SLOW_PEER_STORES:
        text = "It only helps kernels that load from peer memory, and none can serve."
        yield Finding(check, Status.NOTE, text)
    elif registry is None:
        remedy = "On the host, see RegistryDwords in /proc/driver/nvidia/params."
        text = "The driver's settings cannot be read."
        yield Finding(check, Status.UNCHECKED, text, remedy)
    elif not all(card.is_path_known for card in cards):
        text = "It is not set. Cards without a switch need it, but no path can be seen."
        yield Finding(check, Status.UNCHECKED, text)
    elif speed is KernelSpeed.UNMEASURED:
        text = "It is not set. No PCIe kernel that could need it was timed."
        remedy = "See the all-reduce findings below for the cause."
        yield Finding(check, Status.UNCHECKED, text, remedy)
    else:
        text = (
            "No PCIe kernel beats NCCL, and there is no switch above "
            f"{name_cards(cards)}. Without the driver's ForceP2P settings, kernels "
            "that load from peer memory can be 15 times slower than NCCL there."
        )
        keys = registry | _FORCED_P2P | _WITH_FORCED_P2P
        words = ";".join(f"{key}={value}" for key, value in keys.items())
        if registry:
            text += (
                " Remove the present NVreg_RegistryDwords; the new line keeps its keys."
            )
        option = f'nvidia NVreg_RegistryDwords="{words}"'
        fix = _module_option(node, option, "nvidia-p2p.conf")
        yield Finding(check, Status.PROBLEM, text, *fix)


def shared_memory(node: Node) -> Iterator[Finding]:
    check, size = "/dev/shm", node.shared_memory_bytes
    remedy = "Mount a larger one: `sudo mount -o remount,size=16G /dev/shm`."
    if node.is_container:
        remedy = "Start the container with `--ipc=host` or `--shm-size=16g`."
    if size is None:
        yield Finding(
            check, Status.PROBLEM, "The workers need it, and it is missing.", remedy
        )
    elif 0 < size < _LEAST_SHARED_BYTES:  # one without a limit has the size 0
        text = f"It has only {size >> 20} MiB, for NCCL and the workers' messages."
        yield Finding(check, Status.PROBLEM, text, remedy)
    else:
        yield Finding(check, Status.OK, "It is large enough.")
