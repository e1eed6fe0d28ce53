# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The figures that the report shows beside a measurement, in tokens per second.

docs/performance.md has their sources.
"""

from typing import NamedTuple

from benchmarks.node.results import MTP, PLAIN
from vllm.entrypoints.cli.gguf.plan import projection

DESCRIPTION = (
    "The projection is for GLM-5 on eight RTX PRO 6000 at TP=8, without DCP. It adds "
    "assumed all-reduces to one rank's steps as measured on one "
    f"{projection.MEASURED_GPU}, and is an upper bound for MTP and for prefill. The "
    "baseline is the vLLM fork `local-inference-lab/rtx6kpro`, self-reported for "
    "GLM-5.2 in NVFP4 on those GPUs."
)


class Reference(NamedTuple):
    projected: int
    baseline: int


_CONTEXT, _PROMPT = projection.DECODE_CONTEXT, projection.PREFILL_TOKENS
# By phase, server variant, concurrent requests and prompt tokens.
REFERENCES = {
    ("decode", PLAIN, 1, _CONTEXT): Reference(projection.project_decode_rate(1), 95),
    ("decode", MTP, 1, _CONTEXT): Reference(projection.project_mtp_rate(), 144),
    ("decode", PLAIN, 32, _CONTEXT): Reference(projection.project_decode_rate(32), 956),
    ("prefill", PLAIN, 1, _PROMPT): Reference(projection.project_prefill_rate(), 6731),
}
