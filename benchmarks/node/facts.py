# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints the GPUs, the versions and a model's sizes, as JSON.

This is a process of its own, so that the report holds neither torch nor a GPU. It takes
no memory of a GPU's, since a server may be running.
"""

import json
import os
import sys
from importlib.metadata import version
from typing import Any

import cpuinfo

from vllm.entrypoints.cli.gguf import report_errors
from vllm.kernels.common import native
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf.resolve import resolve


def machine() -> dict[str, Any]:
    count = current_platform.device_count() if current_platform.is_cuda() else 0
    return {
        "gpus": [current_platform.get_device_name(index) for index in range(count)],
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", "an unknown processor"),
        "cores": len(os.sched_getaffinity(0)),
        "cpu_level": native.supported_levels()[-1],
        "versions": {name: version(name) for name in ("vllm", "torch", "triton")},
    }


def model(reference: str) -> dict[str, Any]:
    resolved = resolve(reference)
    config = resolved.config.values
    return {
        "bytes": sum(resolved.plan.files.values()),
        "layers": config["num_hidden_layers"],
        "has_mtp": bool(config.get("num_nextn_predict_layers")),
    }


if __name__ == "__main__":
    with report_errors():
        print(json.dumps(model(sys.argv[1]) if sys.argv[1:] else machine()))
