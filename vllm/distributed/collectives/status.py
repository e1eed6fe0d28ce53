# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Describes the chosen all-reduces as records of the backend status."""

from collections.abc import Iterator, Sequence

from vllm.distributed.collectives.candidates import get_collective
from vllm.distributed.collectives.results import TOKENS, Group, Measurements, Trial
from vllm.kernels.common.backend_status import BackendRecord
from vllm.kernels.common.cuda_library import DEFAULT_DECODE_TOKENS

OPERATOR = "all_reduce"
_PHASES = {
    "decode": range(1, DEFAULT_DECODE_TOKENS + 1),
    "prefill": range(DEFAULT_DECODE_TOKENS + 1, TOKENS[-1] + 1),
}


def make_default_record(reason: str, is_fallback: bool = False) -> BackendRecord:
    """For a group whose all-reduce upstream's communicator selects."""
    return BackendRecord(OPERATOR, "vllm-default", reason, is_fallback)


def make_records(
    measured: Measurements,
    spans: Sequence[tuple[Trial, range]],
    group: Group,
    excluded: Sequence[str],
) -> Iterator[BackendRecord]:
    """One record for each phase and each backend that serves some of its `spans`.

    Its reason lists the candidates for the same token counts that have no timings.
    """
    for phase, phase_sizes in _PHASES.items():
        served: dict[str, set[int]] = {}
        for trial, sizes in spans:
            if overlap := set(sizes).intersection(phase_sizes):
                served.setdefault(trial.name, set()).update(overlap)
        for backend, token_counts in served.items():
            reasons, is_fallback = [], False
            for trial in (trial for trial in measured.trials if trial.failure):
                collective = get_collective(trial.name)
                sizes = collective.get_sizes(group) or collective.sizes
                if not token_counts.isdisjoint(sizes):
                    reasons.append(f"{trial.name}: {trial.failure}")
                    is_fallback |= not (
                        trial.is_nccl or trial.is_skipped or trial.is_unsupported
                    )
            reasons += [
                f"{name}: excluded by the user's settings"
                for name in excluded
                if not token_counts.isdisjoint(get_collective(name).get_sizes(group))
            ]
            reason = "; ".join(reasons)
            yield BackendRecord(OPERATOR, backend, reason, is_fallback, phase)
