# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tries each candidate in processes of its own, one to a GPU, and ends them.

It is a program: `measuring` starts it with a folder. It never starts CUDA itself, so it
can fork its ranks, which then need not import torch again.
"""

import dataclasses
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist

from vllm.distributed.collectives import measuring
from vllm.distributed.collectives.candidates import Candidate
from vllm.distributed.collectives.checks import describe_error
from vllm.distributed.collectives.collective import Rank
from vllm.distributed.collectives.results import (
    NO_TIME,
    RANK_DEPENDENT_ORDER,
    Group,
    Measurements,
    Trial,
)
from vllm.distributed.collectives.trial import run_trial
from vllm.platforms import current_platform
from vllm.utils.nccl import pin_nccl_env

_CUDA_START_SECONDS = 60


def _run_rank(
    candidate: Candidate, group: Group, index: int, folder: Path, pipe: Connection
) -> None:
    """Sends the seconds that each stage may take, and at last a Trial."""

    def allow(seconds: float) -> None:
        pipe.send(seconds)
        signal.alarm(int(seconds) + 60)  # ends this rank if the probe itself has died

    try:
        allow(_CUDA_START_SECONDS)
        if candidate.environment:
            pin_nccl_env(candidate.environment)
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(group.devices[index])
        device = torch.zeros(1, device=current_platform.device_type).device
        size, meeting = len(group.devices), (folder / "meeting").as_uri()
        dist.init_process_group("gloo", meeting, world_size=size, rank=index)
        assert dist.group.WORLD is not None
        rank = Rank(group, dist.group.WORLD, device, folder)
        pipe.send(run_trial(candidate, rank, allow))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Trial(candidate.name, failure=describe_error(error)))
    # Leaving now would fail the other ranks' calls, and hide the cause.
    time.sleep(_CUDA_START_SECONDS)


def _death(process: multiprocessing.process.BaseProcess) -> str:
    process.join(1)
    code = process.exitcode or 0
    return f"it crashed ({signal.strsignal(-code) if code < 0 else f'status {code}'})"


def _outcome(
    name: str, ranks: dict[Connection, multiprocessing.process.BaseProcess], end: float
) -> Trial:
    """The first failure of any rank, or else the result on which they have agreed."""
    allowed, since = float(_CUDA_START_SECONDS), time.monotonic()
    running = list(ranks)
    while True:
        ready = wait(running, max(0, min(since + allowed, end) - time.monotonic()))
        if not ready and since + allowed > end:
            return Trial(name, failure=NO_TIME)
        if not ready:
            return Trial(name, failure=f"it hung for {allowed:g} s", hung=True)
        messages = []
        for pipe in (pipe for pipe in running if pipe in ready):
            try:
                messages.append((pipe, pipe.recv()))
            except EOFError:  # first, since the other ranks' errors follow from it
                return Trial(name, failure=_death(ranks[pipe]))
        for pipe, message in messages:
            if not isinstance(message, Trial):
                allowed, since = message, time.monotonic()
                continue
            running.remove(pipe)
            if message.failure or not running:
                return message


def _try(candidate: Candidate, group: Group, folder: Path, end: float) -> Trial:
    context = multiprocessing.get_context("fork")
    own = Path(tempfile.mkdtemp(dir=folder))
    ranks: dict[Connection, multiprocessing.process.BaseProcess] = {}
    try:
        for index in range(len(group.devices)):
            pipe, its_end = context.Pipe(duplex=False)
            arguments = candidate, group, index, own, its_end
            (process := context.Process(target=_run_rank, args=arguments)).start()
            ranks[pipe] = process
            its_end.close()
        trial = _outcome(candidate.name, ranks, end)
    finally:
        measuring.end_processes([process.pid for process in ranks.values()])
    return dataclasses.replace(trial, environment=candidate.environment)


def main(folder: Path) -> None:
    group, candidates, end = pickle.loads((folder / measuring.REQUEST).read_bytes())
    trials: list[Trial] = []
    for candidate in candidates:
        best = Measurements(tuple(trials)).nccl
        prerequisite = next((t for t in trials if t.name == candidate.after), None)
        if not candidate.collective.get_sizes(group):
            trial = Trial(candidate.name, failure=RANK_DEPENDENT_ORDER)
        elif prerequisite and (prerequisite.hung or prerequisite.has_wrong_sums):
            error = "hung" if prerequisite.hung else "gave wrong sums"
            failure = f"not tried, as {prerequisite.name} {error}"
            trial = Trial(candidate.name, failure=failure)
        elif time.monotonic() > end:
            trial = Trial(candidate.name, failure=NO_TIME)
        elif candidate.is_nccl:
            trial = _try(candidate, group, folder, end)
        elif best is None:
            trial = Trial(candidate.name, failure="not tried, as NCCL failed")
        else:
            beside = dataclasses.replace(candidate, environment=best.environment)
            trial = _try(beside, group, folder, end)
        trials.append(trial)
        (folder / "writing").write_bytes(pickle.dumps(trials))
        (folder / "writing").replace(folder / measuring.TRIALS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # at once: a rank that a GPU holds on to would be waited for
