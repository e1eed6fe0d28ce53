# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Settings, checks and defaults for experts in host memory: docs/host-experts.md."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm.config.offload import OffloadConfig
from vllm.config.utils import config as as_config
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import (
    Footprints,
    Layout,
    StorageOptions,
    host_layers_of,
)
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.transformers_utils.gguf.planning.working_memory import host_bytes

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DROP = "drop --cpu-moe and --n-cpu-moe"
# Beyond these, a step is far too long to gain from a graph, and each capture could
# upload every layer.
_MOST_GRAPH_TOKENS = 128
_GIB = 1 << 30


@as_config
class HostOffloadConfig(OffloadConfig):
    """Stands in for OffloadConfig if some experts are on the host."""

    n_cpu_moe: int = 0
    """The layers below this number have their routed experts there."""
    cpu_moe_threads: int | None = None
    """For all ranks of a machine together."""
    cpu_moe_upload_tokens: int | None = None
    """The fewest tokens for which a layer's experts go to the GPU."""
    is_memory_checked: bool = False
    """A draft's config is checked again, when the experts have taken their memory."""


def obstacles(config: "VllmConfig") -> Iterator[tuple[str, str]]:
    """Each cause, with its remedy."""
    if not host_layers_of(config):
        return
    from vllm.kernels.common import cuda_library

    parallel = config.parallel_config
    if "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        yield (
            "under Ray, ranks do not know which of them share a machine's cores",
            f"Use the mp backends, or {_DROP}",
        )
    if parallel.numa_bind:
        yield (
            "its experts on the host choose their NUMA nodes themselves",
            "Drop --numa-bind",
        )
    if not cuda_library.LIBRARY.exists():
        yield (
            "this build lacks the CUDA kernels that hand its experts to the host",
            f"Build it again with nvcc 12.8, or {_DROP}",
        )


def check_memory(source: str, config: "VllmConfig", layout: Layout) -> None:
    """Pinned memory cannot be swapped, so Linux would kill a worker in mid-load."""
    from vllm.platforms.host_memory import total_and_available

    parallel, model = config.parallel_config, config.model_config
    offload = config.offload_config
    if not isinstance(offload, HostOffloadConfig) or offload.is_memory_checked:
        return
    offload.is_memory_checked = True
    if parallel._api_process_count > 1 and parallel._api_process_rank >= 0:
        return  # one of several API servers, which start during the load
    storage = StorageOptions(
        offload_bytes=int(offload.uva.cpu_offload_gb * _GIB),
        offload_names=tuple(offload.uva.cpu_offload_params),
        host_layers=offload.n_cpu_moe,
    )
    footprints = Footprints(LoadPlan.read(model.model), model.hf_config.to_dict())
    here = parallel.local_world_size * parallel.data_parallel_size_local
    first = parallel.node_rank * here % layout.ranks
    needed = host_bytes(footprints.of(layout, storage)[first : first + here])
    total, available = total_and_available()
    if needed > available:
        raise GGUFError(
            source,
            f"with its experts on the host, it needs {needed / _GIB:,.1f} GiB of host "
            f"memory, but only {available / _GIB:,.1f} of the {total / _GIB:,.1f} GiB "
            "that this machine or its container has are free",
            "Free memory or raise the container's limit, keep more layers on the GPUs "
            "with --n-cpu-moe auto, or use a smaller quantization",
        )


def choose_defaults(config: "VllmConfig") -> None:
    if not host_layers_of(config):
        return
    # vLLM would keep each worker, with all its threads and memory, on its GPU's node.
    config.parallel_config.numa_bind = False
    graphs = config.compilation_config
    given = graphs.max_cudagraph_capture_size, graphs.cudagraph_capture_sizes
    decoded = config.scheduler_config.max_num_seqs * config.uniform_decode_query_len
    if given == (None, None) and 2 * decoded > _MOST_GRAPH_TOKENS:
        graphs.max_cudagraph_capture_size = _MOST_GRAPH_TOKENS
