# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The host memory that may be used: the machine's, or its container's."""

from pathlib import Path

import psutil

from vllm.utils import cpu_resource_utils

# For cgroup v2 and v1: the statistics, and how their names for the whole group start.
_STATISTICS = {
    Path("/sys/fs/cgroup/memory.stat"): "",
    Path("/sys/fs/cgroup/memory/memory.stat"): "total_",
}


def _cached_file_bytes() -> int:
    for path, prefix in _STATISTICS.items():
        if path.exists():
            sizes = dict(map(str.split, path.read_text().splitlines()))
            names = f"{prefix}active_file", f"{prefix}inactive_file"
            return sum(int(sizes.get(name, 0)) for name in names)
    return 0


def total_and_available() -> tuple[int, int]:
    """In bytes."""
    machine = psutil.virtual_memory()
    if (limit := cpu_resource_utils.get_cgroup_memory_limit()) is None:
        return machine.total, machine.available
    # A container's usage counts the model's files, which the system caches after the
    # load and drops on demand. Upstream's `get_available_memory` takes them as lost.
    used = (cpu_resource_utils.get_cgroup_memory_usage() or 0) - _cached_file_bytes()
    free = max(limit - max(used, 0), 0)
    return min(machine.total, limit), min(machine.available, free)
