# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Projects GLM-5's speed at TP=8 from one rank's step times, measured on one GPU.

The all-reduces are assumed, and the difference between that GPU and the node's is
ignored. docs/performance.md shows these figures, and a test compares the two.
"""

MEASURED_GPU = "H100"
DECODE_CONTEXT, PREFILL_TOKENS = 2048, 8192
# From `python -m benchmarks.serving.one_rank`, with UD-Q4_K_XL's types, at ed21428.
DECODE_STEP_MS = {1: 8.4, 3: 10.6, 32: 36.6}
"""By tokens per step."""
PREFILL_STEP_MS = 921.0

DRAFT_TOKENS = 2
# Assumptions.
MTP_TOKENS_PER_STEP = 2.4
_ALL_REDUCE_US_AT_1, _ALL_REDUCE_US_AT_32 = 15, 45
_LINK_BYTES_PER_SECOND = 38e9

_ALL_REDUCES_PER_STEP = 2 * 78 + 1
# In a ring of eight, each rank sends 7/8 of a token's 16-bit hidden state twice.
_RING_BYTES_PER_TOKEN = 2 * 7 / 8 * 6144 * 2


def _round_rate(tokens_per_second: float) -> int:
    """To two significant digits, since the inputs justify no more."""
    return int(float(f"{tokens_per_second:.2g}"))


def _project_decode_seconds(num_tokens: int) -> float:
    us_per_token = (_ALL_REDUCE_US_AT_32 - _ALL_REDUCE_US_AT_1) / 31
    all_reduce_us = _ALL_REDUCE_US_AT_1 + (num_tokens - 1) * us_per_token
    all_reduces_ms = _ALL_REDUCES_PER_STEP * all_reduce_us / 1e3
    return (DECODE_STEP_MS[num_tokens] + all_reduces_ms) / 1e3


def project_decode_rate(num_requests: int) -> int:
    """Tokens per second over all requests. `num_requests` is a measured batch size."""
    return _round_rate(num_requests / _project_decode_seconds(num_requests))


def project_mtp_rate() -> int:
    """For one request. An upper bound, since it omits the draft's forward passes."""
    return _round_rate(MTP_TOKENS_PER_STEP / _project_decode_seconds(1 + DRAFT_TOKENS))


def project_prefill_rate() -> int:
    """An upper bound, since it lets kernels and all-reduces overlap fully."""
    sent_bytes = _ALL_REDUCES_PER_STEP * PREFILL_TOKENS * _RING_BYTES_PER_TOKEN
    seconds = max(PREFILL_STEP_MS / 1e3, sent_bytes / _LINK_BYTES_PER_SECOND)
    return _round_rate(PREFILL_TOKENS / seconds)
