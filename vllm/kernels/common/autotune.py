# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Applies this GPU's fastest launch configurations: cached ones, or newly measured."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vllm.kernels.common import cache_file, cuda_library, kernel_set, tuning
from vllm.kernels.common.autotune_results import (
    Results,
    compute_max_decode_tokens,
    format_table,
    get_changes,
)
from vllm.kernels.common.autotune_search import (
    TIME_LIMIT_SECONDS,
    Instruments,
    Search,
    Workload,
    apply_choices,
)
from vllm.kernels.common.backend_status import STATUS

# Links are not followed, as for `cuda_library.LIBRARY`.
_KERNELS_DIRECTORY = Path(__file__).parents[1]


class Report(NamedTuple):
    results: Results
    path: Path
    seconds: float | None
    """The time spent measuring. None if `results` come from the cache."""

    def format(self) -> str:
        """The table and its heading. From the cache, it omits the default choices."""
        rows, is_complete = self.results
        changes = get_changes(rows)
        source = f"Read the autotuned kernel settings from {self.path}"
        if self.seconds is not None:
            source = f"Autotuned the kernels in {self.seconds:.1f} s"
        heading = (
            f"{source}: {len(changes)} of {len(rows)} choices differ from the default. "
            f"The decode kernels serve up to {compute_max_decode_tokens(rows)} tokens."
        )
        if not is_complete:
            heading += " The time limit left other cases at their defaults."
        shown = changes if self.seconds is None else rows
        return f"{heading}\n\n{format_table(shown)}" if shown else heading


@functools.cache
def _hash_kernels() -> str:
    """Covers the compiled kernels and the Python that lists their options."""
    digest = hashlib.sha256()
    for path in [*sorted(_KERNELS_DIRECTORY.rglob("*.py")), cuda_library.LIBRARY]:
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe_gpu(device: torch.device) -> list[object]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [name, tuning.multiprocessors(device)]


def _compute_rank_key(
    workloads: Sequence[Workload], device: torch.device, max_tokens: int
) -> str:
    return cache_file.compute_digest(
        {
            "gpu": _describe_gpu(device),
            "torch": torch.__version__,
            "kernels": [_hash_kernels(), kernel_set.choice()],
            "disabled": sorted(group.name for group in STATUS.disabled),
            "stored_settings": tuning.tuned(device),
            "workloads": list(map(repr, workloads)),
            "max_tokens": min(max_tokens, cuda_library.MAX_DECODE_TOKENS),
        }
    )


def autotune(
    workloads: Sequence[Workload],
    device: torch.device,
    max_tokens: int = cuda_library.MAX_DECODE_TOKENS,
    *,
    read_cache: bool = True,
    write_cache: bool = True,
    time_limit: float = TIME_LIMIT_SECONDS,
    instruments: Instruments = Instruments(),  # noqa: B008
) -> Report:
    """A collective: every rank of `instruments.all_gather` must call it.

    `workloads` are this rank's, the most common first, and may be empty. `max_tokens`
    is the largest batch that will be served.
    """
    all_gather, start = instruments.all_gather, instruments.clock()
    rank_keys = all_gather(_compute_rank_key(workloads, device, max_tokens))
    key = cache_file.compute_digest(sorted(set(rank_keys)))
    path = cache_file.get_cache_root() / "gguf" / "autotune" / f"{key}.json"
    local = (
        cache_file.read_measurements(path, Results.from_json) if read_cache else None
    )
    # Nodes have their own files, and another server may replace one between two reads.
    results, seconds = next(filter(None, all_gather(local)), None), None
    if results is None:
        results = Search(device, max_tokens, time_limit, instruments).run(workloads)
        seconds = instruments.clock() - start
    apply_choices(results.measurements, device)
    if write_cache and results.measurements and results != local:
        cache_file.write_measurements(path, results)
    return Report(results, path, seconds)
