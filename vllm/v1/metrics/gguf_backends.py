# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Carries the workers' backend status to the log and to `/metrics`."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.kernels.common.backend_status import STATUS, BackendRecord, format_table
from vllm.logger import init_logger
from vllm.transformers_utils.gguf import is_gguf_model

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

METRIC_NAME = "vllm:gguf_backend_info"
Labels = dict[str, str]


def _report_nccl_communicator() -> None:
    """vLLM disables its communicator without a message if it cannot load NCCL."""
    from vllm.distributed import get_tp_group

    communicator = getattr(get_tp_group().device_communicator, "pynccl_comm", None)
    if communicator is None:
        return
    backend, reason, is_fallback = "torch_distributed", "", False
    if communicator.available:
        backend = "pynccl"
    elif envs.VLLM_DISABLE_PYNCCL:
        reason = "VLLM_DISABLE_PYNCCL is set"
    else:
        reason, is_fallback = "vLLM could not load NCCL 2.29.7 or newer", True
    STATUS.report(BackendRecord("nccl", backend, reason, is_fallback))


def _get_worker_labels(worker: Any) -> list[Labels]:
    _report_nccl_communicator()
    return [record.to_labels() for record in STATUS.get_records()]


def _uses_our_kernels(vllm_config: "VllmConfig") -> bool:
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return any(
        is_gguf_model(model) or hasattr(model.hf_config, "index_topk")
        for model in filter(None, (vllm_config.model_config, draft))
    )


def collect_backends(
    vllm_config: "VllmConfig", collective_rpc: Callable[..., list[list[Labels]]]
) -> None:
    """In the engine core: merges the records of all ranks, logs and stores them."""
    if not _uses_our_kernels(vllm_config):
        return
    replies = collective_rpc(_get_worker_labels)
    records = sorted({BackendRecord.from_labels(r) for rank in replies for r in rank})
    if not records:
        return
    is_degraded = any(r.is_fallback or r.backend == "unfused" for r in records)
    level = logging.WARNING if is_degraded else logging.INFO
    logger.log(level, "Operator backends:\n%s", format_table(records))
    engine = {"engine": str(vllm_config.parallel_config.data_parallel_index)}
    labels = [record.to_labels() | engine for record in records]
    vllm_config.observability_config.gguf_backends = labels


def export_backends(vllm_config: "VllmConfig", gauge_cls: Callable[..., Any]) -> None:
    """In the front end: one sample of value 1 for each record of each engine."""
    if not (samples := vllm_config.observability_config.gguf_backends):
        return
    gauge = gauge_cls(
        name=METRIC_NAME,
        documentation="The backend of each operator, and why not a faster one.",
        multiprocess_mode="mostrecent",
        labelnames=list(samples[0]),
    )
    for labels in samples:
        gauge.labels(**labels).set(1)
