# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ranks that divide a cache, as threads that take turns between their collectives."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from vllm.kernels.sparse_mla.shard import Shard


def on_ranks(ranks, work):
    """The result of `work(shard)` on each rank."""
    turn, barrier = threading.Lock(), threading.Barrier(ranks, timeout=600)
    sent = [None] * ranks

    def meet():
        turn.release()
        try:
            barrier.wait()
        finally:
            turn.acquire()

    def run(rank):
        def exchange(out, mine, pick):
            assert out.is_contiguous() and mine.is_contiguous()
            sent[rank] = mine
            meet()
            out.copy_(torch.stack([pick(theirs) for theirs in sent]))
            meet()

        def all_gather(out, mine, **options):
            exchange(out, mine, lambda theirs: theirs)

        def all_to_all(out, mine):
            exchange(out, mine, lambda theirs: theirs[rank])

        with turn:
            try:
                return work(Shard(rank, ranks, all_gather, all_to_all))
            except threading.BrokenBarrierError:
                return None  # another rank has failed, and tells why
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    assert not barrier.broken, "The ranks did not make the same collectives."
    return results


def own_part(cache, context, shard):
    """Of a whole cache whose blocks hold a multiple of the ranks."""
    own = context._replace(
        lengths=(context.lengths + shard.ranks - 1 - shard.rank) // shard.ranks,
        max_length=-(-context.max_length // shard.ranks),
    )
    return cache[:, shard.rank :: shard.ranks], own
