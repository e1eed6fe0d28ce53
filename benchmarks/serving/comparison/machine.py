# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints the hardware, its memory bandwidth and a model's sizes, as JSON.

This is a process of its own, so that the benchmark holds neither torch nor a GPU.
"""

import json
import os
import platform
import sys
from importlib.metadata import version
from typing import Any

import cpuinfo
import psutil
import torch

from benchmarks.kernels.timing import seconds_each
from vllm.entrypoints.cli.gguf import report_errors
from vllm.kernels.gguf.ops import describe
from vllm.transformers_utils.gguf.configs.rules import Split
from vllm.transformers_utils.gguf.resolve import resolve
from vllm.utils.torch_utils import available_cpu_count


def model_facts(reference: str) -> dict[str, Any]:
    resolved = resolve(reference)
    config, plan, read = resolved.config.values, resolved.plan, 0.0
    for target, assignment in plan.assignments.items():
        nbytes = sum(tensor.nbytes for tensor in assignment.tensors)
        if assignment.split == Split.EXPERTS:
            read += (
                nbytes * config["num_experts_per_tok"] / assignment.tensors[0].shape[0]
            )
        elif target != "model.embed_tokens":
            read += nbytes
    return {
        "path": plan.source,
        "bytes": sum(plan.files.values()),
        "bytes_per_token": round(read),
        "vocabulary": config["vocab_size"],
        "context": config["max_position_embeddings"],
    }


def hardware() -> dict[str, Any]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    memory = torch.ones(1 << 28, device=device)
    fastest = min(seconds_each([memory.sum], device) for _ in range(5))
    gpus = range(torch.cuda.device_count())
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "threads": min(torch.get_num_threads(), available_cpu_count()),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
        "kernels": describe(device),
        "read_bytes_per_second": round(memory.nbytes / fastest),
    }


if __name__ == "__main__":
    with report_errors():
        facts = {"model": model_facts(sys.argv[1]), "hardware": hardware()}
    facts["versions"] = {name: version(name) for name in ("vllm", "torch", "triton")}
    print(json.dumps(facts))
