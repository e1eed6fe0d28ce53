# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prefill and decode of a running server, over concurrency and context."""

import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.node import prompts
from benchmarks.node.results import Point
from benchmarks.serving.comparison.ours import arrivals
from tools.check.server import Client

_DRAFTS = "spec_decode_num_drafts_total"
_ACCEPTED = "spec_decode_num_accepted_tokens_total"
# A stream's last block, and its drafts.
_SPARE_TOKENS = 128
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Grid:
    concurrency: Sequence[int]
    contexts: Sequence[int]
    tokens: int
    """Decoded by each stream."""
    rounds: int


def has_drafts(server: Client) -> bool:
    return f"vllm:{_DRAFTS}" in server.get("/metrics")


def cached_tokens(server: Client) -> int:
    line = re.search(r"^vllm:cache_config_info.*", server.get("/metrics"), re.M)
    info = dict(re.findall(r'(\w+)="([^"]*)"', line[0] if line else ""))
    if not info.get("kv_cache_size_tokens", "").isdecimal():
        raise RuntimeError(
            "Its /metrics do not give the cache's size. Start it without "
            "--disable-log-stats."
        )
    return int(info["kv_cache_size_tokens"])


def decode_rate(times: list[list[float]]) -> float | None:
    """All streams' tokens a second, while every one of them is decoding."""
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    count = sum(start < moment <= end for each in times for moment in each)
    return count / (end - start) if end > start else None


def _counts(server: Client) -> tuple[float, float]:
    if not has_drafts(server):
        return 0, 0
    return server.metric(_DRAFTS), server.metric(_ACCEPTED)


def _measure(server: Client, point: Point, ids: list[int], grid: Grid) -> None:
    size = point.context
    batch = [ids[n * size : (n + 1) * size] for n in range(point.streams)]

    def run(tokens: int) -> list[list[float]]:
        # With a new salt, no prompt is found in the prefix cache.
        return arrivals(server, batch, tokens, cache_salt=uuid.uuid4().hex)

    run(_WARM_UP_TOKENS)  # a GPU compiles some kernels on first use
    before = _counts(server)
    for _ in range(grid.rounds):
        times = run(1 + grid.tokens)
        point.prefill.append(len(batch) * size / max(each[0] for each in times))
        if rate := decode_rate(times):
            point.decode.append(rate)
    if not point.decode:
        point.obstacle = "a stream ended before the last began"
    drafts, accepted = (b - a for a, b in zip(before, _counts(server), strict=True))
    point.tokens_per_step = 1 + accepted / drafts if drafts else None


def points(server: Client, grid: Grid) -> Iterator[Point]:
    """Each workload, shortest first. One that the server cannot hold is not run."""
    longest, cached = prompts.longest_context(server), cached_tokens(server)
    wanted = [
        Point(n, c) for c in sorted(grid.contexts) for n in sorted(grid.concurrency)
    ]
    for point in wanted:
        length = point.context + 1 + grid.tokens
        if length > longest:
            point.obstacle = f"the context ends at {longest:,}"
        elif point.streams > 1 and point.streams * (length + _SPARE_TOKENS) > cached:
            point.obstacle = f"the cache holds {cached:,} tokens"
    sizes = (point.streams * point.context for point in wanted if not point.obstacle)
    ids = prompts.corpus(server, max(sizes, default=0))
    for point in wanted:
        if not point.obstacle:
            _measure(server, point, ids, grid)
        yield point
