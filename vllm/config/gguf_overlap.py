# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a GGUF model's steps are split in two, so that one half computes during the
other's all-reduces. docs/overlap.md gives the reasons.
"""

import os
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import gguf_unset
from vllm.config.compilation import CompilationMode, CUDAGraphMode
from vllm.config.utils import is_runtime_default
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf.planning.footprint import host_layers_of
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

logger = init_logger(__name__)

PREFILL_THRESHOLD = 2048
"""The fewest tokens of a split step that has a prompt."""
DECODE_THRESHOLD = 1 << 30
"""And of one that has none. No step has so many."""

# A split layer reads its weights twice, and doubles the host's work. For GLM-5 that is
# about 800 µs, which the layer's two all-reduces must make up for.
_LEAST_ALL_REDUCE_US = 400
_PCIE_BYTES_PER_US = 38_000
_WORKER = "vllm.v1.worker.gguf_overlap_worker.OverlapWorker"
_STOCK_WORKERS = "auto", "vllm.v1.worker.gpu_worker.Worker"


def _is_sparse(config: VllmConfig) -> bool:
    return hasattr(config.model_config.hf_config, "index_topk")


def _has_only_piecewise_graphs(config: VllmConfig) -> bool:
    """Upstream settles this later, and would then refuse to start."""
    model, graphs = config.model_config, config.compilation_config.cudagraph_mode
    if is_runtime_default(graphs):
        defaults: dict[str, Any] = OPTIMIZATION_LEVEL_TO_CONFIG[
            config.optimization_level
        ]
        graphs = defaults["compilation_config"]["cudagraph_mode"]
    if model.pooler_config is not None and graphs.has_full_cudagraphs():
        graphs = CUDAGraphMode.PIECEWISE
    return graphs == CUDAGraphMode.PIECEWISE and not model.enforce_eager


def _swaps_code(config: VllmConfig) -> bool:
    """Then vLLM puts compiled code in a method's place during a call. Two calls that
    overlap leave it there, and decode would never reach the fused layer.
    """
    is_compiled = not (
        config.model_config.enforce_eager
        or config.compilation_config.mode == CompilationMode.NONE
    )
    return is_compiled and envs.VLLM_USE_BYTECODE_HOOK and not envs.VLLM_USE_AOT_COMPILE


def _can_order_batches(config: VllmConfig) -> bool:
    """As our worker does, which an executor of the user's may not accept."""
    parallel = config.parallel_config
    if parallel.worker_cls in (*_STOCK_WORKERS, _WORKER):
        executors = "uni", "mp", "ray", "external_launcher"
        return parallel.distributed_executor_backend in executors
    return issubclass(*map(resolve_obj_by_qualname, (parallel.worker_cls, _WORKER)))


def obstacles(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """What overlap cannot work with, and what to do about that."""
    parallel, passes = config.parallel_config, config.compilation_config.pass_config
    if parallel.tensor_parallel_size == 1:
        yield "one rank has no all-reduces to hide", "Set --tensor-parallel-size"
    elif parallel.dbo_schedule != "all-reduce-overlap":
        yield (
            "only all-reduce-overlap can run packed experts",
            "Drop --dbo-schedule, --enable-expert-parallel and --data-parallel-size",
        )
    if _has_only_piecewise_graphs(config):
        yield "all graphs are piecewise", "Set -cc.cudagraph_mode=NONE"
    for feature in config._get_dbo_unsupported_features():
        yield f"vLLM does not support {feature}", "Drop that feature"
    is_ours = config.model_config.use_mla and config.attention_config.backend in (
        None,
        AttentionBackendEnum.TRITON_MLA_SPARSE,
    )
    if _is_sparse(config) and not is_ours:
        yield (
            "on this backend, one half would read the other's top-k",
            "Drop --attention-backend and VLLM_MLA_DISABLE",
        )
    if config.offload_config.uva.cpu_offload_gb:
        yield "each half would fetch the offloaded weights", "Drop --cpu-offload-gb"
    if host_layers_of(config):
        yield "each half would upload the experts", "Drop --cpu-moe and --n-cpu-moe"
    connector = getattr(config.kv_transfer_config, "kv_connector", None)
    if connector not in (None, "OffloadingConnector") or (
        config.cache_config.kv_offloading_backend != "native"
    ):
        yield (
            "a KV connector could save a layer that is half written",
            "Drop --kv-transfer-config and --kv-offloading-backend",
        )
    if config.cache_config.enable_prefix_caching and not _can_order_batches(config):
        yield (
            "with a custom worker or executor, a half could read an unwritten prefix",
            f"Derive the worker from {_WORKER}, or set --no-enable-prefix-caching",
        )
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        yield "the GPU would move tokens between requests", "Drop adaptive verification"
    if passes.fuse_allreduce_rms:
        yield (
            "fuse_allreduce_rms could take the all-reduces of only one half",
            "Drop it from -cc",
        )
    if _swaps_code(config):
        yield (
            "without ahead-of-time compilation, the halves would swap the model's code",
            "Set VLLM_USE_BYTECODE_HOOK=0",
        )


def _all_reduce_us(config: VllmConfig) -> tuple[float, str] | None:
    """Of PREFILL_THRESHOLD tokens, and how that is known."""
    from vllm.distributed.collectives import prefill_all_reduce_us

    if measured := prefill_all_reduce_us(config, PREFILL_THRESHOLD):
        return measured, "measured"
    has_no_nvlink = current_platform.is_device_capability(
        89
    ) or current_platform.is_device_capability_family(120)
    if not has_no_nvlink:
        return None
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    assert not isinstance(model.dtype, str)
    nbytes = PREFILL_THRESHOLD * model.get_hidden_size() * model.dtype.itemsize
    return 2 * (ranks - 1) / ranks * nbytes / _PCIE_BYTES_PER_US, "assumed for PCIe"


def _by_default(config: VllmConfig) -> tuple[bool, str]:
    """Whether it wins, and why."""
    if not _is_sparse(config):
        return False, "only sparse models get it without --enable-dbo"
    if config.scheduler_config.max_num_batched_tokens < PREFILL_THRESHOLD:
        return False, f"--max-num-batched-tokens is under {PREFILL_THRESHOLD}"
    if envs.VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC:
        return False, "it would turn VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC off"
    if (known := _all_reduce_us(config)) is None:
        return False, "all-reduces were not measured, and these GPUs may have NVLink"
    time, source = known
    reason = (
        f"an all-reduce of {PREFILL_THRESHOLD} tokens takes {time:.0f} µs, {source}"
    )
    return time >= _LEAST_ALL_REDUCE_US, reason


def _turn_on(config: VllmConfig, decode: int | None, prefill: int | None) -> None:
    parallel = config.parallel_config
    if not parallel.use_ubatching:
        parallel.enable_dbo = True
    decode = DECODE_THRESHOLD if decode is None else decode
    prefill = PREFILL_THRESHOLD if prefill is None else prefill
    parallel.dbo_decode_token_threshold = max(decode, parallel.num_ubatches)
    parallel.dbo_prefill_token_threshold = max(prefill, parallel.num_ubatches)
    if (
        config.cache_config.enable_prefix_caching
        and parallel.worker_cls in _STOCK_WORKERS
    ):
        parallel.worker_cls = _WORKER
    config.compilation_config.pass_config.fuse_allreduce_rms = False
    # Or each split step would configure DeepGEMM, which need not even load here.
    os.environ.setdefault("VLLM_DBO_COMM_SMS", "0")
    if decode <= config.scheduler_config.max_num_batched_tokens:
        logger.warning_once(
            "From %d tokens, decode is split, and runs without graphs or the fused "
            "layer. Drop --dbo-decode-token-threshold to keep them.",
            decode,
        )


def choose_overlap(config: VllmConfig) -> None:
    """`check_features` has refused an --enable-dbo that cannot work."""
    parallel = config.parallel_config
    enabled, decode, prefill = gguf_unset.take(parallel)
    if config.device_config.device_type != "cuda":
        return
    has_threshold = decode is not None or prefill is not None
    if parallel.use_ubatching:
        is_on, reason = True, "as asked"
    elif enabled is not None or parallel.tensor_parallel_size == 1:
        return
    elif obstacle := next(obstacles(config), None):
        is_on, reason = False, obstacle[0]
    else:
        is_on, reason = (True, "as asked") if has_threshold else _by_default(config)
    if is_on:
        _turn_on(config, decode, prefill)
        logger.info_once(
            "Prefill overlaps its all-reduces from %d tokens: %s.",
            parallel.dbo_prefill_token_threshold,
            reason,
        )
    else:
        log = logger.warning_once if has_threshold else logger.info_once
        log("Prefill does not overlap its all-reduces: %s.", reason)
