# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The autotuner's measurements, the choices that follow from them, and their table."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vllm.kernels.common.cuda_library import DEFAULT_DECODE_TOKENS
from vllm.kernels.common.timing import Timing

CROSSOVER = "crossover"
"""The setting that selects DECODE or PREFILL kernels for a batch size."""
DECODE, PREFILL = "decode", "prefill"

# Graphs of identical launches differ by their buffers' addresses, which the spread of
# one graph's replays does not show.
_MIN_RELATIVE_GAIN = 0.005


class Measurement(NamedTuple):
    """One case of `tuning.choose`. Options are identified by their `str`."""

    case: str
    num_tokens: int
    default: str
    timings: dict[str, Timing]
    """The time of one layer with each valid option."""
    failures: dict[str, str]
    """Why each other option was dropped."""

    @property
    def setting(self) -> str:
        """`case` without its batch size."""
        return self.case.removesuffix(f", {self.num_tokens} tokens")

    @property
    def choice(self) -> str:
        """The fastest option that beats the default by more than the noise."""
        winners = self.timings
        if baseline := self.timings.get(self.default):
            min_gain = max(baseline.noise_us, _MIN_RELATIVE_GAIN * baseline.median_us)
            winners = {
                option: timing
                for option, timing in self.timings.items()
                if baseline.median_us - timing.median_us
                > max(min_gain, timing.noise_us)
            }
        return min(winners, key=winners.__getitem__, default=self.default)


class Results(NamedTuple):
    measurements: list[Measurement]
    is_complete: bool
    """False if the time limit left cases unmeasured."""

    @classmethod
    def from_json(cls, content: Any) -> "Results":
        rows, is_complete = content
        measurements = []
        for case, num_tokens, default, timings, failures in rows:
            timings = {option: Timing(*pair) for option, pair in timings.items()}
            measurements.append(
                Measurement(case, num_tokens, default, timings, failures)
            )
        return cls(measurements, is_complete)


def merge_measurements(by_rank: Sequence[Measurement]) -> Measurement:
    """Averages one case over ranks. An option must be valid on all of them."""
    first = by_rank[0]
    timings = {}
    for option in first.timings:
        if all(option in each.timings for each in by_rank):
            columns = zip(*(each.timings[option] for each in by_rank), strict=True)
            timings[option] = Timing(*map(statistics.fmean, columns))
    failures = {k: v for each in by_rank for k, v in each.failures.items()}
    return first._replace(timings=timings, failures=failures)


def get_changes(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Those whose choice is not the default."""
    return [each for each in measurements if each.choice != each.default]


def compute_max_decode_tokens(measurements: Iterable[Measurement]) -> int:
    """`measurements` are in the order of the search, which moves in one direction."""
    max_tokens = DEFAULT_DECODE_TOKENS
    for each in get_changes(measurements):
        if each.setting == CROSSOVER:
            max_tokens = each.num_tokens // (1 if each.choice == DECODE else 2)
    return max_tokens


def format_table(measurements: Iterable[Measurement]) -> str:
    """Markdown, by batch size. A row's first option is the default."""
    lines = ["| Setting | Tokens | µs per layer | Choice |", "| --- " * 4 + "|"]
    for each in sorted(measurements, key=lambda each: each.num_tokens):
        cells = {each.default: "not timed"}
        cells |= {k: f"{timing.median_us:.1f}" for k, timing in each.timings.items()}
        cells |= {k: f"dropped ({reason})" for k, reason in each.failures.items()}
        options = "; ".join(f"{option}: {cell}" for option, cell in cells.items())
        choice = each.choice + (" (default)" if each.choice == each.default else "")
        lines.append(f"| {each.setting} | {each.num_tokens} | {options} | {choice} |")
    return "\n".join(lines)
