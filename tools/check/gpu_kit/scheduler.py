# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs a step's jobs in order, a few at a time, and yields results as they come."""

import time
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from tools.check.gpu_kit.jobs import Job, Outcome, Verdict


class Result(NamedTuple):
    job: Job
    outcome: Outcome
    seconds: float


def _run_job(job: Job, deadline: float) -> Result:
    if (start := time.monotonic()) > deadline:
        hint = f"Not started. Try --only {job.name!r}."
        return Result(job, Outcome(Verdict.LATE, hint), 0)
    try:
        outcome = job.run(deadline)
    except Exception:  # the other jobs' results must still reach the report
        outcome = Outcome(Verdict.FAILED, traceback.format_exc())
    return Result(job, outcome, time.monotonic() - start)


def run_jobs(jobs: Iterable[Job], max_jobs: int, deadline: float) -> Iterator[Result]:
    """A job waits for its `after` only if that is among `jobs`."""
    pending = list(jobs)
    unfinished = {job.name for job in pending}
    running: set[Future[Result]] = set()
    with ThreadPoolExecutor(max_jobs) as pool:
        while pending or running:
            ready = [job for job in pending if job.after not in unfinished]
            for job in ready[: max_jobs - len(running)]:
                pending.remove(job)
                running.add(pool.submit(_run_job, job, deadline))
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for result in map(Future.result, finished):
                unfinished.discard(result.job.name)
                yield result
