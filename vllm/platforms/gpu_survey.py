# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""This machine's GPUs and their driver, found without starting CUDA."""

import glob
import os
from dataclasses import dataclass

from vllm import envs
from vllm.transformers_utils.gguf import GGUFError

# Upstream's binaries and torch are built with CUDA 13.
MIN_DRIVER, MIN_CUDA = 580, 13_000
_UPGRADE = f"Install the NVIDIA driver R{MIN_DRIVER} or newer"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    capability: int | None = None


def has_nvidia_gpu() -> bool:
    """True also where the driver is broken or absent, which must not mean the CPU."""
    if glob.glob("/dev/nvidia[0-9]*"):
        return True
    # A container sees its host's PCI devices, but not the ones that it was not given.
    in_container = os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")
    for vendor in [] if in_container else glob.glob("/sys/bus/pci/devices/*/vendor"):
        with (
            open(vendor) as maker,
            open(vendor.removesuffix("vendor") + "class") as kind,
        ):
            if maker.read().startswith("0x10de") and kind.read().startswith("0x03"):
                return True
    return False


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if all(index.isdigit() and int(index) < len(gpus) for index in listed):
        return [gpus[int(index)] for index in listed]
    return gpus


def find_gpus() -> list[Gpu]:
    """Raises if there are GPUs that vLLM could not use."""
    from vllm.third_party import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if not has_nvidia_gpu():
            return []
        cause = f"this machine has GPUs, but their driver does not answer ({error})"
        raise GGUFError("NVIDIA driver", cause, f"{_UPGRADE}, and reboot") from None
    try:
        gpus = []
        for index in range(nvml.nvmlDeviceGetCount()):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            try:
                memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
            except nvml.NVMLError:  # unified memory, or a MIG parent
                memory = 0
            gpus.append(Gpu(nvml.nvmlDeviceGetName(handle), memory, 10 * major + minor))
        driver = nvml.nvmlSystemGetDriverVersion()
        # NVIDIA's compatibility libraries give an older driver a newer CUDA.
        if (
            gpus
            and int(driver.partition(".")[0]) < MIN_DRIVER
            and not envs.VLLM_ENABLE_CUDA_COMPATIBILITY
            and nvml.nvmlSystemGetCudaDriverVersion() < MIN_CUDA
        ):
            cause = f"version {driver} does not support CUDA 13, which vLLM needs"
            raise GGUFError("NVIDIA driver", cause, _UPGRADE)
        return _visible(gpus)
    finally:
        nvml.nvmlShutdown()
