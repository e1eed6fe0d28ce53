# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A CPU's cache is sized from its container's memory."""

from types import SimpleNamespace

import psutil
import pytest

from vllm.platforms import host_memory
from vllm.utils import cpu_resource_utils
from vllm.v1.worker.cpu.cpu_only_worker import CpuOnlyWorker

GIB = 2**30
# The limit, the usage, the statistics, and how their names start.
V2 = "memory.max", "memory.current", "memory.stat", ""
V1 = "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"
V1 = *V1, "memory/memory.stat", "total_"


@pytest.fixture(params=[V2, V1], ids=["v2", "v1"])
def contain(request, monkeypatch, tmp_path):
    """Puts the process in a container, on a machine with 1,000 GiB."""

    def moved(path):
        return tmp_path / str(path).removeprefix("/sys/fs/cgroup/")

    def contain(limit, used, cached=0):
        *names, prefix = request.param
        if limit is None:
            limit = "max" if request.param is V2 else 2**63 - 4096
        half = cached // 2
        statistics = f"{prefix}active_file {half}\n{prefix}inactive_file {half}\n"
        for name, content in zip(names, (limit, used, statistics), strict=True):
            moved(name).parent.mkdir(exist_ok=True)
            moved(name).write_text(str(content))

    read = cpu_resource_utils._read_int_file
    monkeypatch.setattr(cpu_resource_utils, "_read_int_file", lambda p: read(moved(p)))
    paths = {moved(path): start for path, start in host_memory._STATISTICS.items()}
    monkeypatch.setattr(host_memory, "_STATISTICS", paths)
    machine = SimpleNamespace(total=1000 * GIB, available=900 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    cpu_resource_utils.get_cgroup_memory_limit.cache_clear()
    yield contain
    cpu_resource_utils.get_cgroup_memory_limit.cache_clear()


def cache_size(context_bytes):
    layer = SimpleNamespace(
        max_memory_usage_bytes=lambda config: context_bytes,
        spec=SimpleNamespace(page_size_bytes=0),
    )
    worker = SimpleNamespace(
        vllm_config=None,
        get_kv_cache_layer_configs=lambda: {"layer": layer},
        cache_config=SimpleNamespace(
            kv_cache_memory_bytes=None, resolved_gpu_memory_utilization=0.5
        ),
        parallel_config=SimpleNamespace(local_world_size=1),
        scheduler_config=SimpleNamespace(max_num_seqs=1000),
    )
    return CpuOnlyWorker.determine_available_memory(worker)


@pytest.mark.parametrize(
    "limit, expected", [(20 * GIB, GIB), (None, 50 * GIB), (2000 * GIB, 50 * GIB)]
)
def test_the_cache_takes_its_share_of_the_lower_limit(contain, limit, expected):
    contain(limit, used=GIB)
    assert cache_size(GIB // 4) == expected


def test_a_long_context_gets_no_more_than_the_container_has_left(contain):
    contain(20 * GIB, used=16 * GIB)
    assert cache_size(8 * GIB) == 2 * GIB


def test_cached_model_files_do_not_count_as_used(contain):
    contain(20 * GIB, used=20 * GIB, cached=12 * GIB)
    assert cache_size(8 * GIB) == 6 * GIB
