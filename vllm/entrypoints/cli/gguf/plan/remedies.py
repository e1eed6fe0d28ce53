# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""By how much a model does not fit, and the flags with which it would."""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.entrypoints.cli.gguf.plan.automatic import on_the_host
from vllm.entrypoints.cli.gguf.plan.comparison import divisors, on_fewest_gpus
from vllm.entrypoints.cli.gguf.plan.fit import Fit
from vllm.entrypoints.cli.gguf.plan.gpus import GIB
from vllm.entrypoints.cli.gguf.plan.options import long_flag

_UTILIZATIONS = [
    percent / 100 for percent in range(50, 98)
]  # the driver needs the rest
_SMALL_BATCH = {"max_num_seqs": 32, "max_num_batched_tokens": 2048}

_Change = dict[str, Any]


def shortfall(fit: Fit) -> str:
    whole = fit.model.whole_context(fit.options)
    if fit.context > whole and fit.options.max_model_len:
        return f"The model has a context of only {whole:,} tokens."
    if fit.missing_host_bytes and not fit.missing_bytes:
        return f"The host lacks {fit.missing_host_bytes / GIB:,.2f} GiB."
    missing = fit.missing_bytes
    amount = f"{missing / 1e9:,.2f} GB" if missing >= 1e7 else f"{missing:,} bytes"
    if not fit.options.max_model_len:
        return f"A GPU lacks {amount} for even the shortest context."
    return f"A GPU lacks {amount} for a context of {fit.context:,} tokens."


def _savings(fit: Fit) -> list[list[_Change]]:
    """The ways to gain room on the same GPUs, each in steps from small to large."""
    options, work = fit.options, fit.workload(fit.context)
    sizes = divisors(options.tensor_parallel_size)
    divided, used = options.decode_context_parallel_size, options.gpu_memory_utilization
    batch = dict(zip(_SMALL_BATCH, (work.requests, work.batch_tokens), strict=True))
    smaller = {name: n for name, n in _SMALL_BATCH.items() if n < batch[name]}
    ways: list[list[_Change]] = [
        [{"kv_cache_memory_bytes": None, "num_gpu_blocks_override": None}],
        [{"decode_context_parallel_size": n} for n in sizes if n > divided],
        [{"gpu_memory_utilization": x} for x in _UTILIZATIONS if x > used],
        [smaller],
        [{"kv_cache_dtype": "fp8"}] if options.storage.cache_value_bytes > 1 else [],
        [{"speculative_config": None}],
    ]
    return [[c for c in way if not fit.but(**c).is_refused] for way in ways]


def _first_useful(fits: Iterable[Fit]) -> Fit | None:
    return next((fit for fit in fits if fit.is_useful), None)


def _together(fit: Fit, ways: list[list[_Change]]) -> Fit | None:
    """The largest step of each way, without those that it can spare."""

    def with_all(changes: list[_Change]) -> Fit:
        return fit.but(**{name: v for each in changes for name, v in each.items()})

    changes = [way[-1] for way in ways if way]
    if not with_all(changes).is_useful:
        return None
    for spare in changes[::-1]:
        rest = [change for change in changes if change is not spare]
        changes = rest if with_all(rest).is_useful else changes
    return with_all(changes)


def _offloaded(fit: Fit) -> Fit | None:
    """With the fewest whole GiB on the host."""
    most = max(rank.weight_bytes + rank.offloaded_bytes for rank in fit.ranks)
    sizes = range(1, math.ceil(most / GIB) + 1)
    index = bisect.bisect_left(
        sizes, True, key=lambda gib: fit.but(cpu_offload_gb=gib).has_room_on_gpus
    )
    return fit.but(cpu_offload_gb=sizes[index]) if index < len(sizes) else None


def _candidates(fit: Fit) -> Iterator[Fit | None]:
    if fit.longest_context:
        yield fit.but(max_model_len=fit.longest_context)
    if (fit.options.max_model_len or 0) > fit.model.whole_context(fit.options):
        return
    ways = _savings(fit)
    alone = [_first_useful(fit.but(**change) for change in way) for way in ways]
    yield from alone if any(alone) else [_together(fit, ways)]
    base = fit.but(cpu_moe=False, n_cpu_moe=0) if fit.missing_host_bytes else fit
    if elsewhere := on_fewest_gpus(base, least=fit.options.layout.ranks):
        drafts = fit.options.speculative_config
        yield elsewhere.latency.but(speculative_config=drafts)
    hosted = on_the_host(fit)
    yield hosted if hosted.has_room_on_gpus else _together(hosted, _savings(hosted))
    yield _offloaded(fit)  # the slowest by far


def remedies(fit: Fit) -> list[Fit]:
    found: list[Fit] = []
    for each in _candidates(fit):
        if each and each.fits and all(each.options != f.options for f in found):
            found.append(each)
    return found


def change_of(fit: Fit, remedy: Fit) -> str:
    """The flags to add or alter, and those to drop."""
    names = remedy.options.differences(fit.options)
    if remedy.options.layout.ranks != fit.options.layout.ranks:
        names = list(dict.fromkeys(["tensor_parallel_size", *names]))
    dropped = [name for name in names if getattr(remedy.options, name) is None]
    flags = remedy.options.flags([name for name in names if name not in dropped])
    without = (f"without {long_flag(name)}" for name in dropped)
    return ", ".join(filter(None, [flags, *without]))
