# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The features of stock vLLM that a GGUF model cannot have. docs/features.md lists all.

Upstream refuses some by itself. These would fail in a worker, hang, or be wrong.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from vllm import envs
from vllm.config import gguf_context, gguf_host, gguf_overlap
from vllm.logger import init_logger
from vllm.transformers_utils.gguf import GGUFError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

# The others need vLLM's own kernels for experts.
_EXCHANGE: Final = "allgather_reducescatter"

_Refusal = tuple[str, str]
"""The cause and the remedy."""


def _on_any_device(config: "VllmConfig") -> Iterator[_Refusal]:
    parallel = config.parallel_config
    if config.model_config.model_impl not in ("auto", "vllm"):
        yield "only vLLM's own model classes can hold its weights", "Drop --model-impl"
    if envs.VLLM_BATCH_INVARIANT:
        yield (
            "its kernels round differently for different sizes of batch",
            "Unset VLLM_BATCH_INVARIANT",
        )
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        yield (
            "its packed experts cannot move between ranks",
            "Drop --enable-eplb and --enable-elastic-ep",
        )
    yield from gguf_context.obstacles(config)


def _among_replicas(config: "VllmConfig") -> Iterator[_Refusal]:
    parallel = config.parallel_config
    exchanges = config.model_config.is_moe and parallel.data_parallel_size > 1
    if exchanges and parallel.all2all_backend != _EXCHANGE:
        yield (
            f"{parallel.all2all_backend} cannot send tokens to its packed experts",
            f"Set --all2all-backend {_EXCHANGE}",
        )


def _in_a_pipeline(config: "VllmConfig") -> Iterator[_Refusal]:
    speculation = config.speculative_config
    if not speculation or config.parallel_config.pipeline_parallel_size == 1:
        return
    if speculation.method == "eagle3" and config.model_config.use_mla:
        yield (
            "its pipeline stages do not pass on the states that EAGLE-3 reads",
            "Draft with MTP, or use --tensor-parallel-size instead",
        )
    if config.scheduler_config.async_scheduling is False:
        yield (
            "drafts reach the earlier pipeline stages only with async scheduling",
            "Drop --no-async-scheduling",
        )


def _on_a_cpu(config: "VllmConfig") -> Iterator[_Refusal]:
    if config.cache_config.kv_offloading_size or config.kv_transfer_config:
        yield (
            "on a CPU, its cache cannot be offloaded or sent elsewhere",
            "Drop --kv-offloading-size and --kv-transfer-config",
        )


def _on_a_gpu(config: "VllmConfig") -> Iterator[_Refusal]:
    if config.parallel_config.use_ubatching:
        for cause, remedy in gguf_overlap.obstacles(config):
            yield (
                f"its steps cannot be split for overlap, since {cause}",
                f"{remedy}, or drop --enable-dbo and --ubatch-size",
            )
    yield from gguf_host.obstacles(config)
    offload = config.offload_config
    if offload.offload_backend != "uva" and offload.prefetch.offload_group_size:
        yield (
            "prefetching layers from the host has not been checked on packed weights",
            "Use --cpu-offload-gb instead of --offload-group-size",
        )
    connector = getattr(config.kv_transfer_config, "kv_connector", None)
    is_native = connector in (None, "OffloadingConnector") and (
        config.cache_config.kv_offloading_backend == "native"
    )
    if hasattr(config.model_config.hf_config, "index_topk") and not is_native:
        yield (
            "only vLLM's own offloading is known to carry its indexer's keys",
            "Drop --kv-transfer-config and --kv-offloading-backend",
        )


def check_features(source: str, config: "VllmConfig") -> None:
    is_cpu = config.device_config.device_type == "cpu"
    by_device = _on_a_cpu if is_cpu else _on_a_gpu
    if config.parallel_config._all2all_backend_auto_one_sided:  # not the user's choice
        config.parallel_config.all2all_backend = _EXCHANGE
    for refusals in (_on_any_device, _among_replicas, _in_a_pipeline, by_device):
        for cause, remedy in refusals(config):
            raise GGUFError(source, cause, remedy)
    if is_cpu and config.parallel_config.enable_dbo:
        logger.warning("--enable-dbo has no effect on a CPU. Drop it.")
