# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The tables that `plan` prints for a reader."""

import math
from typing import Any

from vllm.entrypoints.cli.gguf.plan.gpus import GIB
from vllm.entrypoints.cli.gguf.plan.projection import MEASURED_GPU
from vllm.transformers_utils.gguf import printable

_COLUMNS = {
    "gpu_count": "GPUs",
    "max_context_tokens": "context",
    "cache_tokens": "cached tokens",
    "host_bytes": "host GiB",
    "estimated_decode_tokens_per_second": "decode*",
    "estimated_prefill_tokens_per_second": "prefill*",
}
_FOOTNOTE = (
    "* Projected tokens/s for one request at a context of 2k, and for a prompt of 8k: "
    f"one rank's\n  step time on one {MEASURED_GPU}, plus assumed all-reduces. MTP and "
    "prefill are upper bounds."
)
_LEFT_OUT = "working_bytes_by_part", "remedies", "layouts", "recommended"
_ONLY_IF_ANY = (
    *("offloaded_bytes_per_gpu", "missing_bytes_per_gpu", "cpu_moe_layers"),
    *("host_expert_bytes", "host_bytes", "missing_host_bytes"),
)


def summary(report: dict[str, Any]) -> dict[str, Any]:
    """What is printed above the tables."""
    idle = [n for n in _ONLY_IF_ANY if not report[n]]
    if report["cache_tokens_per_replica"] == report["cache_tokens"]:
        idle.append("cache_tokens_per_replica")
    return {k: v for k, v in report.items() if k not in (*idle, *_LEFT_OUT)}


def _table(title: str, rows: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in _COLUMNS if any(row[key] for row in rows)]
    cells = [[title, *(_COLUMNS[key] for key in keys)]]
    for row in rows:
        row = row | {"host_bytes": math.ceil(row["host_bytes"] / GIB)}
        numbers = (f"{row[key]:,}" if row[key] else "" for key in keys)
        cells.append([printable(row["flags"]), *numbers])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in cells
    ]
    return ["", *lines, *([_FOOTNOTE] if "*" in lines[0] else [])]


def tables(report: dict[str, Any]) -> list[str]:
    lines = []
    for name, title in {"remedies": "remedy", "layouts": "layout"}.items():
        lines += _table(title, report[name]) if report[name] else []
    for aim, row in report["recommended"].items():
        lines += ["", f"For {aim}:", f"  {printable(row['command'])}"]
    return lines
