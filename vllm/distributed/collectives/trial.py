# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One rank's part in checking and timing a candidate."""

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from vllm.distributed.collectives.candidates import Candidate
from vllm.distributed.collectives.checks import Checker
from vllm.distributed.collectives.collective import Collective, Nccl, Rank
from vllm.distributed.collectives.results import DECODE_TOKENS, TOKENS, Trial

_CALLS_IN_GRAPH, _ROUNDS = 10, 5


def _median_us(run: Callable[[], object]) -> float:
    """A first run, which is not timed, brings the ranks into step."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for event in events:
        run()
        event.record()
    torch.accelerator.synchronize()
    return 1e3 * statistics.median(
        map(torch.cuda.Event.elapsed_time, events, events[1:])
    )


def _time(collective: Collective, x: torch.Tensor) -> float:
    """Decode's sizes run in a graph and prefill's do not, as in the engine."""
    if len(x) not in DECODE_TOKENS:
        return _median_us(lambda: collective.all_reduce(x))
    graph = torch.cuda.CUDAGraph()
    with collective.capture(), torch.cuda.graph(graph):
        for _ in range(_CALLS_IN_GRAPH):
            collective.all_reduce(x)
    return _median_us(graph.replay) / _CALLS_IN_GRAPH


def run_trial(
    candidate: Candidate, rank: Rank, allow: Callable[[float], None]
) -> Trial:
    """Raises if it is wrong. `allow` says how many seconds the next stage may take."""
    allow(Nccl.start_seconds)
    nccl = Nccl(rank)
    checker = Checker(rank, nccl.all_reduce)
    allow(candidate.collective.start_seconds)
    collective = nccl if candidate.collective is Nccl else candidate.collective(rank)
    sizes, times = collective.get_sizes(rank.group), {}
    for tokens in (tokens for tokens in TOKENS if tokens in sizes):
        allow(collective.size_seconds)
        if collective is nccl:
            checker.check_nccl(tokens)
        checker.check_eagerly(collective, tokens)
        checker.check_in_graph(collective, tokens)
        checker.check_accuracy(collective, tokens)
        checker.check_agreement(collective, tokens)
        checker.check_agreement_in_graph(collective, tokens)
        x = rank.zeros(tokens).normal_()
        times[tokens] = _time(collective, x)
    # The sizes in between, and eager calls once there are graphs.
    for tokens in () if collective is nccl else sizes:
        if tokens <= DECODE_TOKENS[-1] or tokens % 1000 == 1:
            allow(collective.size_seconds)
            checker.check_eagerly(collective, tokens)
            checker.check_agreement(collective, tokens)
    slowest = torch.tensor(list(times.values()), dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group=rank.peers)
    times = dict(zip(times, slowest.tolist(), strict=True))
    return Trial(candidate.name, times, tuning=collective.tuning)
