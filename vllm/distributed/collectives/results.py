# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What was measured on a group of GPUs, and which all-reduce follows from it."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

DECODE_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
PREFILL_TOKENS = (2048, 8192)
TOKENS = DECODE_TOKENS + PREFILL_TOKENS

# `Trial.failure` is stored in the cache and in doctor reports, so these stay the same.
NO_TIME = "no time was left for it"
RANK_DEPENDENT_ORDER = "not tried, as its summation order depends on the rank"
WRONG_SUMS, INACCURATE_SUMS = "tokens are wrong", "tokens lose accuracy"
# What another candidate must gain over the plain one, so that noise decides nothing.
_MARGIN = 1.05


@dataclass(frozen=True)
class Group:
    """GPUs that sum rows of `hidden_size` values. `devices` count the visible GPUs."""

    devices: tuple[int, ...]
    hidden_size: int = 6144
    dtype: str = "bfloat16"


@dataclass(frozen=True)
class Trial:
    """How one candidate did. One that failed has no times."""

    name: str
    microseconds: dict[int, float] = field(default_factory=dict)
    """By tokens, on the slowest rank, for each size that the candidate takes."""
    failure: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    """The settings of NCCL under which it ran."""
    hung: bool = False
    tuning: Any = None
    """What its library's tuner found, as JSON. The workers launch it the same way."""

    @property
    def is_nccl(self) -> bool:
        return self.name.startswith("nccl")

    @property
    def is_skipped(self) -> bool:
        return self.failure == NO_TIME

    @property
    def is_unsupported(self) -> bool:
        return self.failure == RANK_DEPENDENT_ORDER

    @property
    def has_wrong_sums(self) -> bool:
        """Whether its output was corrupt. A rounding difference does not count."""
        failure = self.failure or ""
        return WRONG_SUMS in failure or INACCURATE_SUMS in failure

    def takes(self, tokens: int) -> bool:
        sizes = self.microseconds
        return bool(sizes) and min(sizes) <= tokens <= max(sizes)

    def time_of(self, tokens: int) -> float:
        """Linear between the measured sizes, and in proportion beyond them."""
        sizes, times = zip(*sorted(self.microseconds.items()), strict=True)
        return float(np.interp(tokens, sizes, times)) * max(1, tokens / sizes[-1])


def _typical_time(trial: Trial) -> float:
    """The geometric mean of decode's and prefill's, which so count equally."""
    logs = [
        np.mean([math.log(trial.time_of(tokens)) for tokens in sizes])
        for sizes in (DECODE_TOKENS, PREFILL_TOKENS)
    ]
    return math.exp(np.mean(logs))


@dataclass(frozen=True)
class Measurements:
    trials: tuple[Trial, ...]
    forced: str | None = None
    """The candidate that the user has named. It wins at every size that it takes."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Measurements":
        """The inverse of `dataclasses.asdict`, also after JSON made strings of keys."""
        trials = []
        for trial in saved["trials"]:
            times = {int(n): float(us) for n, us in trial["microseconds"].items()}
            if not all(0 < time < math.inf for time in times.values()):
                raise ValueError(f"{times} are no times")
            trials.append(Trial(**trial | {"microseconds": times}))
        return cls(tuple(trials))

    @functools.cached_property
    def nccl(self) -> Trial | None:
        """NCCL's best settings. A process has only one set of them, for all sizes."""
        return min(
            (trial for trial in self.trials if trial.is_nccl and trial.microseconds),
            key=lambda t: _typical_time(t) * (_MARGIN if t.environment else 1),
            default=None,
        )

    def fastest(self, tokens: int) -> Trial | None:
        """NCCL, unless another that takes this size is clearly faster."""
        if (best := self.nccl) is None:
            return None
        to_beat = best.time_of(tokens) / _MARGIN
        for trial in self.trials:
            if not trial.is_nccl and trial.takes(tokens):
                if trial.name == self.forced:
                    return trial
                if (time := trial.time_of(tokens)) < to_beat:
                    best, to_beat = trial, time
        return best

    def spans(self) -> list[tuple[Trial, range]]:
        """Each winner in turn, and the numbers of tokens that it gets."""
        runs = itertools.groupby(range(1, TOKENS[-1] + 1), self.fastest)
        sizes = [(trial, list(run)) for trial, run in runs]
        return [(trial, range(run[0], run[-1] + 1)) for trial, run in sizes if trial]

    def all_reduce_us(self, tokens: int) -> float | None:
        trial = self.fastest(tokens)
        return trial.time_of(tokens) if trial else None

    def table(self) -> list[str]:
        """A row for each candidate. A star marks the choice for each size."""
        lines = [f"{'µs for tokens':<18}" + "".join(f"{n:>7} " for n in TOKENS)]
        for trial in self.trials:
            cells = [
                f"{trial.microseconds[n]:>7.0f}{'*' * (self.fastest(n) is trial):1}"
                if n in trial.microseconds
                else f"{'-':>7} "
                for n in TOKENS
            ]
            lines.append(f"{trial.name:<18}{trial.failure or ''.join(cells)}")
        return [line.rstrip() for line in lines]
