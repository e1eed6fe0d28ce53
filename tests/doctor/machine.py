# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A made-up machine: a tree of sysfs and procfs, and NVML's C functions.

The functions stand below pynvml, so its own wrappers and structures take part.
"""

import ctypes
import struct
from dataclasses import dataclass, field
from types import SimpleNamespace

from vllm.third_party import pynvml

GIB = 1 << 30
SPEEDS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0", 6: "64.0"}
FORCED_P2P = (
    "ForceP2P=0x11;RMForceP2PType=1;RMPcieP2PType=2;"
    "GrdmaPciTopoCheckOverride=1;EnableResizableBar=1"
)


def config_space(acs, at=0x2A0):
    """Error reporting comes first in the list, and then ACS unless that is None."""
    config = bytearray(4096)
    struct.pack_into(
        "<I", config, 0x100, 0x0001 | 1 << 16 | (acs is not None and at) << 20
    )
    if acs is not None:
        struct.pack_into("<IHH", config, at, 0x000D | 1 << 16, 0x005F, acs)
    return bytes(config)


@dataclass
class Device:
    """One end of a link. A link runs at the lesser of its ends' `width` and `speed`."""

    width: int = 16
    speed: int = 5
    most_width: int = 16
    most_speed: int = 5
    config: bytes = config_space(0x0011)


@dataclass
class Gpu:
    path: tuple[str, ...]
    """Addresses, from the root port to the card."""
    numa_node: int = 0
    name: str = "NVIDIA RTX PRO 6000 Blackwell Server Edition"
    capability: tuple[int, int] = (12, 0)
    used: int = GIB // 2
    bar1: int = 128 * GIB


@dataclass
class Machine:
    gpus: list[Gpu]
    sockets: tuple[int, ...] = (0,)
    """Of each NUMA node."""
    driver: str = "595.45.04"
    iommu: str | None = None
    hmm: str | None = "Y"
    registry: str | None = ""
    is_root: bool = True
    is_virtual: bool = False
    nvlink: bool = False
    peer_status: int = pynvml.NVML_P2P_STATUS_OK
    errors: dict[str, int] = field(default_factory=dict)
    """What NVML's functions return in place of an answer."""

    def __post_init__(self):
        self.devices = {name: Device() for gpu in self.gpus for name in gpu.path}

    def ports(self):
        return sorted({port for gpu in self.gpus for port in gpu.path[:-1:2]})

    def link(self, path, position):
        """The width and speed of the link that a device on a path is an end of."""
        ends = [self.devices[name] for name in path[position & ~1 :][:2]]
        return (
            min(min(end.width, end.most_width) for end in ends),
            min(min(end.speed, end.most_speed) for end in ends),
        )

    def files(self):
        flags = "fpu sse2" + " hypervisor" * self.is_virtual
        files = {"proc/cpuinfo": f"processor\t: 0\nflags\t\t: {flags}"}
        if self.hmm:
            files["sys/module/nvidia_uvm/parameters/uvm_disable_hmm"] = self.hmm
        if self.registry is not None:
            files["proc/driver/nvidia/params"] = (
                f'DmaRemapPeerMmio: 1\nRegistryDwords: "{self.registry}"\n'
                'RegistryDwordsPerDevice: ""\nRmMsg: ""'
            )
        for node, socket in enumerate(self.sockets):
            for folder in ("cpu", f"node/node{node}"):
                cpu = f"sys/devices/system/{folder}/cpu{node}"
                files[f"{cpu}/topology/physical_package_id"] = socket
        for gpu in self.gpus:
            for position, name in enumerate(gpu.path):
                device, (width, speed) = (
                    self.devices[name],
                    self.link(gpu.path, position),
                )
                for file, content in {
                    "numa_node": gpu.numa_node,
                    "current_link_width": width,
                    "current_link_speed": f"{SPEEDS[speed]} GT/s PCIe",
                    "max_link_width": device.most_width,
                    "max_link_speed": f"{SPEEDS[device.most_speed]} GT/s PCIe",
                    "config": device.config[: None if self.is_root else 64],
                }.items():
                    files[f"{_folder(gpu.path[: position + 1])}/{file}"] = content
        return files

    def write(self, root):
        for name, content in self.files().items():
            (path := root / name).parent.mkdir(parents=True, exist_ok=True)
            is_text = not isinstance(content, bytes)
            path.write_bytes(f"{content}\n".encode() if is_text else content)
        (root / "dev/shm").mkdir(parents=True, exist_ok=True)
        for index, gpu in enumerate(self.gpus):
            for end, name in enumerate(gpu.path, 1):
                _link(
                    root / "sys/bus/pci/devices" / name, root / _folder(gpu.path[:end])
                )
            if self.iommu:
                group = root / f"sys/kernel/iommu_groups/{index}"
                group.mkdir(parents=True, exist_ok=True)
                (group / "type").write_text(f"{self.iommu}\n")
                _link(root / _folder(gpu.path) / "iommu_group", group)

    def function(self, name):
        name = name.removeprefix("nvml")
        if name in self.errors:
            return lambda *_: self.errors[name]

        def call(*arguments):
            self._answer(name, [getattr(a, "_obj", a) for a in arguments])
            return pynvml.NVML_SUCCESS

        return call

    def _answer(self, name, arguments):
        match name, arguments:
            case "InitWithFlags" | "Shutdown", _:
                pass
            case "SystemGetDriverVersion", [text, _]:
                text.value = self.driver.encode()
            case "SystemGetCudaDriverVersion", [version]:
                version.value = 12080 if self.driver < "580" else 13000
            case "DeviceGetCount_v2", [count]:
                count.value = len(self.gpus)
            case "DeviceGetHandleByIndex_v2", [index, handle]:
                ctypes.c_void_p.from_buffer(handle).value = index.value + 1
            case _, [handle, *rest]:
                index = ctypes.c_void_p.from_buffer(handle).value - 1
                self._answer_for_card(name.removeprefix("DeviceGet"), index, rest)

    def _answer_for_card(self, name, index, arguments):
        gpu = self.gpus[index]
        card, port = self.devices[gpu.path[-1]], self.devices[gpu.path[-2:][0]]
        width, speed = self.link(gpu.path, len(gpu.path) - 1)
        numbers = {
            "CurrPcieLinkWidth": width,
            "CurrPcieLinkGeneration": speed,
            "MaxPcieLinkWidth": card.most_width,
            "MaxPcieLinkGeneration": min(card.most_speed, port.most_speed),
            "GpuMaxPcieLinkGeneration": card.most_speed,
        }
        match name, arguments:
            case "Name", [text, _]:
                text.value = gpu.name.encode()
            case "UUID", [text, _]:
                text.value = f"GPU-{index}fe0-77".encode()
            case "CudaComputeCapability", [major, minor]:
                major.value, minor.value = gpu.capability
            case "PciInfo_v3", [info]:
                info.busId = f"0000{gpu.path[-1]}".upper().encode()
            case "MemoryInfo", [memory]:
                memory.total, memory.used = 97887 << 20, gpu.used
            case "BAR1MemoryInfo", [memory]:
                memory.bar1Total = gpu.bar1
            case "P2PStatus", [_, int(kind), status]:
                status.value = self.peer_status
                if kind == pynvml.NVML_P2P_CAPS_INDEX_NVLINK and not self.nvlink:
                    status.value = pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
            case _, [number]:
                number.value = numbers[name]
            case _:
                raise TypeError(f"NVML has no {name} for {arguments}")


def _folder(path):
    return "/".join(["sys/devices", f"pci{path[0][:7]}", *path])


def _link(path, target):
    if not path.is_symlink():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def disk_usage(size):
    return lambda path: SimpleNamespace(total=size)


def on_root_ports(buses, **options):
    """A card on the bus after each root port's."""
    paths = ((f"0000:{bus:02x}:01.1", f"0000:{bus + 1:02x}:00.0") for bus in buses)
    return [Gpu(path, **options) for path in paths]


def behind_a_switch(bus, count, **options):
    """A root port on `bus`, and then the switch's two buses and the cards'."""
    above = f"0000:{bus:02x}:01.1", f"0000:{bus + 1:02x}:00.0"
    return [
        Gpu(
            (*above, f"0000:{bus + 2:02x}:{i:02x}.0", f"0000:{bus + 3 + i:02x}:00.0"),
            **options,
        )
        for i in range(count)
    ]
