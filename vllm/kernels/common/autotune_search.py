# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Measures launch configurations and the decode crossover, on all ranks in lockstep.

In each step a rank measures at most one case, and all ranks exchange their results and
elapsed times. So they make the same choices and stop together, even if their shapes
differ. A configuration applies only to its own case, whose batch size is rounded up to
a power of two: it never serves at a size where its output was not checked.
"""

import functools
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from vllm.kernels.common import cuda_library, tuning
from vllm.kernels.common.autotune_results import (
    CROSSOVER,
    DECODE,
    PREFILL,
    Measurement,
    Results,
    compute_max_decode_tokens,
    get_changes,
    merge_measurements,
)
from vllm.kernels.common.cuda_library import DEFAULT_DECODE_TOKENS, LaunchError
from vllm.kernels.common.self_check import LIMIT, KernelMismatch, compare
from vllm.kernels.common.timing import Timing, time_with_cold_l2

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 30.0
# One request and 32 requests, each without and with MTP. Then the other sizes.
_PRIMARY_BATCH_SIZES = (1, 4, 32, 128)
_BATCH_SIZES = (*_PRIMARY_BATCH_SIZES, 2, 8, 16, 64, 256, 512)
_LARGER_CROSSOVERS, _SMALLER_CROSSOVERS = (256, 512), (128, 64)

Run = Callable[[], Sequence[torch.Tensor]]
"""Launches the kernels, and returns new tensors with outputs to check."""
AllGather = Callable[[Any], list[Any]]
"""Returns each rank's object, in the order of the ranks."""
Timer = Callable[[Sequence[Run], torch.device], list[Timing]]


class Runs(NamedTuple):
    """The same layers and inputs on either set of kernels."""

    decode: Run
    prefill: Run | None
    """None if it cannot be timed on one rank."""
    num_layers: int


class Workload(Protocol):
    """A layer to tune. Its `repr` is part of the cache key."""

    @property
    def count(self) -> int:
        """How many of the model's layers it represents."""

    def build(self, num_tokens: int) -> Runs:
        """Allocates random weights and inputs."""


class Instruments(NamedTuple):
    """What the search uses of the GPU, the host's clock and the other ranks."""

    all_gather: AllGather = lambda local: [local]  # noqa: E731
    timer: Timer = time_with_cold_l2
    clock: Callable[[], float] = time.monotonic


def apply_choices(measurements: Sequence[Measurement], device: torch.device) -> None:
    tuning.set_autotuned({each.case: each.choice for each in get_changes(measurements)})
    cuda_library.set_max_decode_tokens(device, compute_max_decode_tokens(measurements))


def find_failure(
    run: Run, expected: Sequence[torch.Tensor], limit: float = LIMIT
) -> str | None:
    """Why the settings in force are invalid, if `run` fails or its outputs differ."""
    try:
        for actual, reference in zip(run(), expected, strict=True):
            output = actual.clone()
            # The next run may get this memory, and must not pass by writing nothing.
            actual.fill_(torch.nan if actual.is_floating_point() else -1)
            compare("the output", output, reference, limit)
    except (KernelMismatch, LaunchError) as error:
        return str(error)
    return None


def _run_with(run: Run, case: str, option: object) -> Sequence[torch.Tensor]:
    with tuning.trying({case: option}, keep_tuned=True):
        return run()


class Search:
    def __init__(
        self,
        device: torch.device,
        max_tokens: int,
        time_limit: float,
        instruments: Instruments,
    ) -> None:
        """`max_tokens` is the largest batch that will be served."""
        self._device, self._max_tokens = device, max_tokens
        self._instruments, self._time_limit = instruments, time_limit
        self._measurements: dict[str, Measurement] = {}
        self._start = instruments.clock()
        self._elapsed = self._longest_step = 0.0
        self._is_out_of_time = False

    def run(self, workloads: Sequence[Workload]) -> Results:
        """Applies each choice as it is made. `workloads[0]` decides the crossover."""
        apply_choices([], self._device)
        main = workloads[:1]
        self._run_steps(self._tune(itertools.product(main, _PRIMARY_BATCH_SIZES)))
        if not self._move_crossover(main, _LARGER_CROSSOVERS):
            self._move_crossover(main, _SMALLER_CROSSOVERS)
        tasks = [
            (workload, size)
            for workload, size in itertools.product(workloads, _BATCH_SIZES)
            if workload not in main or size not in _PRIMARY_BATCH_SIZES
        ]
        tasks.sort(key=lambda task: (1 + _BATCH_SIZES.index(task[1])) / task[0].count)
        self._run_steps(self._tune(tasks))
        return Results(list(self._measurements.values()), not self._is_out_of_time)

    def _run_steps(self, steps: Iterator[Measurement | None]) -> None:
        """Returns when all ranks have exhausted their `steps`, or the time is up."""
        while not self._is_out_of_time:
            step = list(itertools.islice(steps, 1))
            elapsed = self._instruments.clock() - self._start
            gathered = self._instruments.all_gather((step, elapsed))
            steps_by_rank, elapsed_by_rank = zip(*gathered, strict=True)
            if not any(steps_by_rank):
                return
            by_case = defaultdict(list)
            for measurement in filter(None, itertools.chain(*steps_by_rank)):
                by_case[measurement.case].append(measurement)
            for case, by_rank in by_case.items():
                self._measurements[case] = merge_measurements(by_rank)
            apply_choices(list(self._measurements.values()), self._device)
            previous, self._elapsed = self._elapsed, max(elapsed_by_rank)
            self._longest_step = max(self._longest_step, self._elapsed - previous)
            self._is_out_of_time = self._elapsed + self._longest_step > self._time_limit

    def _is_served(self, num_tokens: int) -> bool:
        """Whether any batch rounds up to `num_tokens`, a power of two."""
        return num_tokens // 2 < self._max_tokens

    def _tune(
        self, tasks: Iterable[tuple[Workload, int]]
    ) -> Iterator[Measurement | None]:
        for workload, num_tokens in tasks:
            max_decode_tokens = cuda_library.get_max_decode_tokens(self._device)
            if num_tokens <= max_decode_tokens and self._is_served(num_tokens):
                yield from _skip_on_error(
                    self._measure_cases(workload, num_tokens), num_tokens
                )

    def _is_pending(self, case: str) -> bool:
        if case in self._measurements or case in tuning.tuned(self._device):
            return False
        # Triton's tiles take minutes to compile. `--tune` tries those.
        return not case.startswith(f"{cuda_library.USES_CUDA}:")

    def _measure_cases(
        self, workload: Workload, num_tokens: int
    ) -> Iterator[Measurement | None]:
        """Each case is measured with the choices for the earlier ones in force."""
        runs = workload.build(num_tokens)
        with tuning.trying({}):
            expected = [output.float().clone() for output in runs.decode()]
        yield None
        while True:
            # One choice can raise further cases.
            with tuning.trying({}, keep_tuned=True) as asked:
                failure = find_failure(runs.decode, expected)
            if failure:
                yield self._revoke_choice(asked, runs.decode, expected, failure)
                continue
            pending = (c for c in asked if len(asked[c]) > 1 and self._is_pending(c))
            if (case := next(pending, None)) is None:
                return
            candidates: dict[str, Run] = {
                str(option): functools.partial(_run_with, runs.decode, case, option)
                for option in asked[case]
            }
            default, *others = candidates
            failures = {
                option: failure
                for option in others
                if (failure := find_failure(candidates[option], expected))
            }
            valid = {k: run for k, run in candidates.items() if k not in failures}
            timings = self._time_options(valid, runs.num_layers)
            yield Measurement(case, num_tokens, default, timings, failures)

    def _revoke_choice(
        self,
        asked: Mapping[str, Sequence[Any]],
        run: Run,
        expected: Sequence[torch.Tensor],
        failure: str,
    ) -> Measurement:
        """Drops a choice that was valid in another layer, but makes `run` fail."""
        changes = [
            c for c in get_changes(self._measurements.values()) if c.case in asked
        ]
        if not changes:
            raise KernelMismatch(failure)
        for change in changes:  # if no single one is the cause, the last is dropped
            default = asked[change.case][0]
            reverted = functools.partial(_run_with, run, change.case, default)
            if not find_failure(reverted, expected):
                break
        timings = {k: v for k, v in change.timings.items() if k != change.choice}
        failures = change.failures | {change.choice: failure}
        return change._replace(timings=timings, failures=failures)

    def _time_options(self, runs: dict[str, Run], num_layers: int) -> dict[str, Timing]:
        timings = self._instruments.timer(list(runs.values()), self._device)
        return {
            option: Timing(*(us / num_layers for us in timing))
            for option, timing in zip(runs, timings, strict=True)
        }

    def _move_crossover(self, main: Sequence[Workload], sizes: Sequence[int]) -> bool:
        """Measures `sizes` until the default wins. Returns whether it ever lost."""
        for num_tokens in filter(self._is_served, sizes):
            before = cuda_library.get_max_decode_tokens(self._device)
            steps = self._measure_crossover(main, num_tokens)
            self._run_steps(_skip_on_error(steps, num_tokens))
            if cuda_library.get_max_decode_tokens(self._device) == before:
                break
        return cuda_library.get_max_decode_tokens(self._device) != DEFAULT_DECODE_TOKENS

    def _measure_crossover(
        self, main: Sequence[Workload], num_tokens: int
    ) -> Iterator[Measurement | None]:
        for runs in (workload.build(num_tokens) for workload in main):
            if runs.prefill is None:
                return
            valid, failures = {DECODE: runs.decode, PREFILL: runs.prefill}, {}
            for option, run in list(valid.items()):
                try:
                    run()  # loads or compiles its kernels, which a capture cannot
                except LaunchError as error:
                    failures[option] = str(error)
                    del valid[option]
            yield Measurement(
                f"{CROSSOVER}, {num_tokens} tokens",
                num_tokens,
                DECODE if num_tokens <= DEFAULT_DECODE_TOKENS else PREFILL,
                self._time_options(valid, runs.num_layers) if valid else {},
                failures,
            )


def _skip_on_error(
    steps: Iterator[Measurement | None], num_tokens: int
) -> Iterator[Measurement | None]:
    try:
        yield from steps
        return
    except (torch.OutOfMemoryError, KernelMismatch, LaunchError) as error:
        reason = str(error).partition("\n")[0]
        logger.warning("Cannot autotune a layer at %d tokens: %s", num_tokens, reason)
    yield None
