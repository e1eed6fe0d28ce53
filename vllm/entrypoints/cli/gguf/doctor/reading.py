# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads this machine from NVML, sysfs and procfs, without starting CUDA."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import regex as re

from vllm.entrypoints.cli.gguf.doctor import pci
from vllm.entrypoints.cli.gguf.doctor.record import Card, Link, Node, Reach, Setting
from vllm.platforms.gpu_survey import find_gpus
from vllm.third_party import pynvml as nvml
from vllm.transformers_utils.gguf import GGUFError

_ROOT = Path("/")
_OTHER_SETTINGS = "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "VLLM_GGUF_ALL_REDUCE"
# pynvml's own NVML_P2P_CAPS_INDEX_READ is a tuple, which its function cannot take.
_P2P_READ = 0
_SECONDS_BETWEEN_LOOKS = 0.5


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """None for what this card or driver does not tell."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _visible_handles() -> dict[int, Any]:
    """By index. As for CUDA, the list ends at an entry that names no card."""
    every = list(map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return dict(enumerate(every))
    visible = {}
    for entry in map(str.strip, listed.split(",")):
        named = [
            index
            for index, handle in enumerate(every)
            if entry == str(index)
            or (
                entry.startswith("GPU-")
                and nvml.nvmlDeviceGetUUID(handle).startswith(entry)
            )
        ]
        if len(named) != 1:
            break
        visible[named[0]] = every[named[0]]
    return visible


def _reach(handle: Any, other: Any) -> Reach | None:
    nvlink, *pcie = (
        _ask(nvml.nvmlDeviceGetP2PStatus, handle, other, kind)
        for kind in (
            nvml.NVML_P2P_CAPS_INDEX_NVLINK,
            _P2P_READ,
            nvml.NVML_P2P_CAPS_INDEX_WRITE,
        )
    )
    if nvlink == nvml.NVML_P2P_STATUS_OK:
        return "nvlink"
    if None in pcie or nvml.NVML_P2P_STATUS_UNKNOWN in pcie:
        return None
    return "pcie" if set(pcie) == {nvml.NVML_P2P_STATUS_OK} else "none"


def _address(handle: Any) -> str:
    """NVML writes 00000000:F1:00.0 where sysfs writes 0000:f1:00.0."""
    domain, rest = nvml.nvmlDeviceGetPciInfo(handle).busId.lower().split(":", 1)
    return f"{int(domain, 16):04x}:{rest}"


def _links(handle: Any, folder: Path, is_virtual: bool) -> tuple[Link, ...]:
    """A hypervisor makes up the ports, but the card still knows its own link."""
    if not is_virtual and (links := pci.links_above(folder)):
        return tuple(links)
    own = Link(
        port=None,
        device=folder.name,
        width=_ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or None,
        generation=_ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, handle) or None,
        most_width=None,
        most_generation=_ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or None,
    )
    return (own,)


def _card(index: int, handles: dict[int, Any], is_virtual: bool) -> Card:
    handle = handles[index]
    folder = pci.folder_of(_ROOT, _address(handle))
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    bar1 = _ask(nvml.nvmlDeviceGetBAR1MemoryInfo, handle)
    peers = {i: _reach(handle, other) for i, other in handles.items() if i != index}
    numa_node = pci.numa_node(folder)
    # NVML's may be the slot's limit rather than the card's.
    width = pci.most_width(folder) or _ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    return Card(
        index=index,
        name=nvml.nvmlDeviceGetName(handle),
        capability=10 * major + minor,
        memory_bytes=memory.total if memory else None,
        used_bytes=memory.used if memory else None,
        bar1_bytes=bar1.bar1Total if bar1 else None,
        most_width=width or None,
        most_generation=_ask(nvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, handle)
        or None,
        links=_links(handle, folder, is_virtual),
        socket=pci.socket(_ROOT, numa_node),
        numa_node=numa_node,
        iommu=pci.iommu(folder),
        peers={other: reach for other, reach in peers.items() if reach},
    )


def _with_cards(node: Node) -> Node:
    try:
        if not find_gpus():
            return node
        with _driver():
            handles = _visible_handles()
            cards = tuple(_card(index, handles, node.is_virtual) for index in handles)
            return replace(node, cards=cards, driver=nvml.nvmlSystemGetDriverVersion())
    except GGUFError as error:
        return replace(node, driver_fault=(error.cause, error.remedy))
    except nvml.NVMLError as error:
        remedy = "Look for Xid errors in `dmesg`, check the card's power, and reboot"
        return replace(node, driver_fault=(f"a GPU does not answer ({error})", remedy))


def _registry() -> dict[str, str] | None:
    parameters = pci.read_text(_ROOT / "proc/driver/nvidia/params") or ""
    line = re.search(r'^RegistryDwords: "(.*)"$', parameters, re.MULTILINE)
    return dict(re.findall(r"(\w+) *= *(\w+)", line[1])) if line else None


def _settings() -> dict[str, Setting]:
    """For NCCL the environment beats the user's file, which beats the system's."""
    settings: dict[str, Setting] = {}
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (_ROOT / "etc/nccl.conf", Path(users)):
        lines = re.findall(r"^(NCCL_\w+)=(.*)", pci.read_text(path) or "", re.MULTILINE)
        settings |= {name: Setting(value.strip(), str(path)) for name, value in lines}
    return settings | {
        name: Setting(value)
        for name, value in os.environ.items()
        if name.startswith("NCCL_") or name in _OTHER_SETTINGS
    }


def read_node() -> Node:
    processor = pci.read_text(_ROOT / "proc/cpuinfo") or ""
    marks = _ROOT / ".dockerenv", _ROOT / "run/.containerenv"
    hmm = pci.read_text(_ROOT / "sys/module/nvidia_uvm/parameters/uvm_disable_hmm")
    shared = _ROOT / "dev/shm"
    node = Node(
        cards=(),
        is_virtual="hypervisor" in processor.split(),
        is_container=any(map(Path.exists, marks))
        or "KUBERNETES_SERVICE_HOST" in os.environ,
        is_hmm_disabled=hmm in ("Y", "1") if hmm else None,
        registry=_registry(),
        shared_memory_bytes=shutil.disk_usage(shared).total
        if shared.is_dir()
        else None,
        settings=_settings(),
    )
    return _with_cards(node)


def _generation_now(card: Card, link: Link) -> int | None:
    if link.port:
        return pci.current_generation(pci.folder_of(_ROOT, link.port))
    handle = _ask(nvml.nvmlDeviceGetHandleByIndex, card.index)
    return _ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, handle) if handle else None


@contextlib.contextmanager
def watching_links(cards: tuple[Card, ...]) -> Iterator[dict[str, int]]:
    """Collects the highest generation of each link, by the device at its lower end."""
    highest: dict[str, int] = {}
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            for card in cards:
                for link in card.links:
                    if now := _generation_now(card, link):
                        highest[link.device] = max(now, highest.get(link.device, 0))

    with _driver(), ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield highest
        finally:
            stop.set()
        watcher.result()


def under_load(node: Node, highest: dict[str, int]) -> Node:
    def marked(card: Card) -> Card:
        links = (
            replace(k, loaded_generation=highest.get(k.device)) for k in card.links
        )
        return replace(card, links=tuple(links))

    return replace(node, cards=tuple(map(marked, node.cards)))
