# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps measurements for as long as nothing has changed that they depend on."""

import dataclasses
import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path

from vllm import envs
from vllm.distributed.collectives.candidates import Candidate
from vllm.distributed.collectives.results import Group, Measurements
from vllm.kernels.common import cache_file
from vllm.platforms import current_platform

CHECK_VERSION = 2
"""The version of `checks`. Measurements from another version are not reused."""

# Slots, ACS and the IOMMU change with a boot. Settings that have passed under other
# ones could hang the engine.
_MACHINE = ("/proc/sys/kernel/random/boot_id", "/proc/driver/nvidia/version")
_LIBRARIES = ("vllm", "torch", "flashinfer", "nvidia-nccl", "nvidia-cutlass-dsl")
_SETTINGS = ("NCCL_", "VLLM_NCCL_", "B12X_", "CUDA_", "FLASHINFER_")


def folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "gguf", "all-reduce")


def path_for(group: Group, candidates: Sequence[Candidate]) -> Path:
    physical = map(
        current_platform.visible_device_id_to_physical_device_id, group.devices
    )
    facts = {
        "check_version": CHECK_VERSION,
        "gpus": list(physical),
        "rows": [group.hidden_size, group.dtype],
        "candidates": [[each.name, each.environment] for each in candidates],
        "machine": [Path(f).read_text() for f in _MACHINE if os.path.exists(f)],
        "libraries": sorted(
            (package.name, package.version)
            for package in importlib.metadata.distributions()
            if (package.name or "").replace("_", "-").startswith(_LIBRARIES)
        ),
        "settings": sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_SETTINGS) and not name.startswith("NCCL_DEBUG")
        ),
    }
    return folder() / f"{cache_file.compute_digest(facts)}.json"


def read(path: Path) -> Measurements | None:
    return cache_file.read_measurements(path, Measurements.from_json)


def write(path: Path, measurements: Measurements) -> None:
    cache_file.write_measurements(path, dataclasses.asdict(measurements))
