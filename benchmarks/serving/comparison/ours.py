# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Our side: a real server on loopback, with sampling on and the prefix cache off."""

import functools
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.serving.comparison.idle import undisturbed
from benchmarks.serving.comparison.workloads import Workload
from tools.check.server import Client, Server, serve

_WARM_UP = Workload(2, 32, 4)


def arrivals(
    server: Client, prompts: list[list[int]], tokens: int, **more: object
) -> list[list[float]]:
    """When each stream's tokens came, in seconds from the request."""
    times: list[list[float]] = [[] for _ in prompts]
    # Sampled tokens vary, and so reach many experts, as llama.cpp's random ones do.
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1}
    options |= {"stream": True, "return_token_ids": True}
    start = time.perf_counter()
    with server.open("/v1/completions", prompt=prompts, **options, **more) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                now = time.perf_counter() - start
                for choice in json.loads(line[6:]).get("choices", ()):
                    times[choice["index"]] += [now] * len(choice["token_ids"])
    if any(len(stream) != tokens for stream in times):
        raise RuntimeError(f"The server ended a stream early:\n{server.log()[-4000:]}")
    return times


def rates(times: list[list[float]], prompt: int) -> tuple[float, float]:
    """Prefill lasts until every stream has a token, and decode from then to the end."""
    started, ended = (max(stream[i] for stream in times) for i in (0, -1))
    decoded = sum(moment > started for stream in times for moment in stream)
    return len(times) * prompt / started, decoded and decoded / (ended - started)


def peak_bytes(server: Server) -> int:
    """All its processes at their own peaks, with pages that they share counted once."""
    parent, total = psutil.Process(server.process.pid), 0
    for process in (parent, *parent.children(recursive=True)):
        folder = Path(f"/proc/{process.pid}")
        text = (folder / "status").read_text() + (folder / "smaps_rollup").read_text()
        sizes = {k: int(v) for k, v in re.findall(r"^(\w+):\s+(\d+) kB", text, re.M)}
        total += sizes["Pss"] + sizes["VmHWM"] - sizes["VmRSS"]
    return 1024 * total


def measure(
    model: str,
    options: Sequence[object],
    workloads: Sequence[Workload],
    vocabulary: int,
    threads: int,
    patience: float = 0,
) -> dict[str, float]:
    """One round's figures, from a server that is started for it.

    No server outlives its round, since GPUs could not hold both engines at once.
    `threads` is each CPU worker's count, or 0 on GPUs. `patience` is `undisturbed`'s.
    """
    start = time.perf_counter()
    env = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    with serve(model, "--no-enable-prefix-caching", *options, env=env) as server:
        arrivals(server, prompts=[[1]], tokens=1)
        figures = {"load": time.perf_counter() - start}
        for work in (_WARM_UP, *workloads):
            if not threads:  # a GPU compiles a kernel for a batch size on first use
                arrivals(server, work.prompts(vocabulary), tokens=2)
            prompts = work.prompts(vocabulary)
            run = functools.partial(arrivals, server, prompts, 1 + work.tokens)
            times = undisturbed(run, 0 if work is _WARM_UP else patience)
            figures |= work.figures(*rates(times, work.prompt))
        return figures | {"memory": peak_bytes(server) / 1e9}
