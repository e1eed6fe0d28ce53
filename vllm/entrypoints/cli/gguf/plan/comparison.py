# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The layouts that fit on a number of GPUs, and the best for latency and capacity."""

from collections.abc import Iterator
from typing import NamedTuple

from vllm.entrypoints.cli.gguf.plan.drafts import mtp_config
from vllm.entrypoints.cli.gguf.plan.fit import Fit
from vllm.entrypoints.cli.gguf.plan.speeds import DRAFT_TOKENS
from vllm.transformers_utils.gguf.configs.rules import expert_count
from vllm.transformers_utils.gguf.planning.footprint import Layout

_COUNTS = *range(1, 9), 16, 24, 32  # one node, and then whole nodes
_ABOUT_AS_MUCH = 0.9


class Comparison(NamedTuple):
    rows: list[Fit]
    latency: Fit
    capacity: Fit


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if not number % n]


def _slowness(fit: Fit) -> tuple[int, ...]:
    """Orders layouts by how fast they should decode one stream.

    Decode is bound by reading weights, and only tensor-parallel ranks read a token's
    at the same time. Replicas, whole experts and a divided cache each add exchanges.
    """
    layout = fit.options.layout
    return (
        -layout.tensor_parallel,
        layout.data_parallel,
        layout.expert_parallel,
        -fit.options.storage.cache_value_bytes,  # fp8 is no slower, but less exact
        layout.context_parallel,
        not layout.mtp,
    )


def _with_fp8(fit: Fit) -> list[Fit]:
    is_open = fit.options.kv_cache_dtype == "auto"
    return [fit.but(kv_cache_dtype="fp8")] if is_open else []


def _divisions(base: Fit, count: int) -> Iterator[Fit]:
    for tensor in divisors(count):
        for replicas in divisors(count // tensor):
            stages = count // tensor // replicas
            # Every size of -dcp on one group of ranks, and elsewhere only the ends.
            contexts = divisors(tensor) if tensor == count else {1, tensor}
            for context in contexts:
                yield base.but(
                    tensor_parallel_size=tensor,
                    pipeline_parallel_size=stages,
                    data_parallel_size=replicas,
                    decode_context_parallel_size=context,
                    enable_expert_parallel=False,
                )


def _first_that_fits(fit: Fit) -> Fit | None:
    """With whole experts or an fp8 cache, if it takes those."""
    choices = [fit]
    if expert_count(fit.model.config) and fit.options.layout.expert_ranks > 1:
        # Replicas exchange tokens anyway, and then whole experts are the usual choice.
        place = 0 if fit.options.data_parallel_size > 1 else 1
        choices.insert(place, fit.but(enable_expert_parallel=True))
    choices += [other for choice in choices for other in _with_fp8(choice)]
    fitting = (each for each in choices if not each.is_refused and each.fits)
    return next((each for each in choices if each.is_useful), next(fitting, None))


def _roomiest(fits: list[Fit]) -> Fit:
    """The fastest of those that serve and cache about the most."""
    for measure in ("context", "cache_tokens"):
        least = _ABOUT_AS_MUCH * max(getattr(fit, measure) for fit in fits)
        fits = [fit for fit in fits if getattr(fit, measure) >= least]
    return min(fits, key=_slowness)


def _layouts(base: Fit, count: int) -> list[Fit]:
    """Of those with replicas, only the roomiest for each number of replicas."""
    found = list(filter(None, map(_first_that_fits, _divisions(base, count))))
    rows = [fit for fit in found if fit.options.data_parallel_size == 1]
    for replicas in divisors(count)[1:]:
        if same := [f for f in found if f.options.data_parallel_size == replicas]:
            rows.append(_roomiest(same))
    return sorted(rows, key=_slowness)


def compare(base: Fit, count: int) -> Comparison | None:
    """`base` gives all options but the layout. None if no layout fits."""
    if not (rows := _layouts(base, count)):
        return None
    latency = next((fit for fit in rows if fit.is_useful), rows[0])
    capacity = _roomiest(rows)
    if not base.options.speculative_config:
        drafting = latency.but(speculative_config=mtp_config(DRAFT_TOKENS))
        if drafting.is_useful:
            rows.append(latency := drafting)
    for smaller in _with_fp8(capacity):
        if not smaller.is_refused and smaller.cache_tokens > capacity.cache_tokens:
            rows.append(capacity := smaller)
    return Comparison(sorted(rows, key=_slowness), latency, capacity)


def on_fewest_gpus(base: Fit, least: int = 1) -> Comparison | None:
    """On the fewest GPUs, from `least` up, that hold a useful context."""
    storage = base.options.storage
    (whole,) = base.model.footprints.of(Layout(), storage)
    for count in sorted({least, *(n for n in _COUNTS if n > least)}):
        room = count * (base.gpu.memory_bytes + storage.offload_bytes)
        found = compare(base, count) if whole.weight_bytes < room else None
        if found and found.latency.is_useful:
            return found
    return None
