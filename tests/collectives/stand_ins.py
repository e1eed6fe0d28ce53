# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Collectives for the rehearsal's cards: a sound one, and one for each fault."""

import importlib
import os
import signal
import subprocess
import time

import torch

from tests.collectives import arithmetic
from vllm.distributed.collectives.collective import Nccl

DELAY = 0.002


class Sound(Nccl):
    sizes = range(1, 5)

    def __init__(self, rank, tuning=None):
        super().__init__(rank)
        self.is_last = rank.peers.rank() == rank.peers.size() - 1
        self.tuning = tuning or {"p2p": os.getenv("NCCL_P2P_LEVEL")}


class Slow(Sound):
    sizes = range(1, 2)

    def all_reduce(self, x):
        from tools.check.rehearsal import streams

        total = super().all_reduce(x)
        streams.launch(lambda: time.sleep(DELAY * self.is_last))
        return total


class WrongOnOneRank(Sound):
    def all_reduce(self, x):
        total = super().all_reduce(x)
        total[-1, -1] += self.is_last
        return total


class WrongBetweenSizes(Sound):
    def all_reduce(self, x):
        return super().all_reduce(x) + (len(x) == 3)


class StaleInGraph(Sound):
    """A replay gives the sums of the inputs that the capture saw."""

    def all_reduce(self, x):
        from tools.check.rehearsal import streams

        with streams.run_immediately():
            self.kept = [*getattr(self, "kept", []), super().all_reduce(x)]
        return self.kept[-1].clone()


class OneBuffer(Sound):
    def all_reduce(self, x):
        self.buffer = getattr(self, "buffer", x.clone())
        return self.buffer.copy_(super().all_reduce(x))


class InPlace(Sound):
    def all_reduce(self, x):
        return x.copy_(super().all_reduce(x))


class Lossy(Sound):
    """Right for whole numbers."""

    def all_reduce(self, x):
        return super().all_reduce((x * 4).round() / 4)


class RoundsByRank(Sound):
    """Right for whole numbers, and within a rounding for others."""

    def all_reduce(self, x):
        total = super().all_reduce(x)
        nudged = total * (1 + self.is_last / 256)
        return torch.where(total == total.round(), total, nudged)


class Transcribed(Sound):
    """Gathers all ranks' inputs, and sums them as a library's kernel does."""

    def __init__(self, rank, tuning=None):
        super().__init__(rank)
        self.rank, self.world_size = rank.peers.rank(), rank.peers.size()

    def all_reduce(self, x):
        gathered = x.new_zeros(self.world_size, *x.shape)
        gathered[self.rank].copy_(x)
        inputs = list(super().all_reduce(gathered))
        return self.select_kernel(x)(inputs, self.rank)


class NegativeZero(Transcribed):
    def select_kernel(self, x):
        return arithmetic.flashinfer_reduce_scatter


class RotatedOrderInGraph(Transcribed):
    def select_kernel(self, x):
        from tools.check.rehearsal import graphs

        is_rotated = graphs.is_capturing()
        return arithmetic.b12x_pull if is_rotated else arithmetic.b12x_two_shot


class RotatedOrderBetweenSizes(Transcribed):
    def select_kernel(self, x):
        return arithmetic.b12x_pull if len(x) == 3 else arithmetic.b12x_two_shot


class RotatedOrderAtOneToken(Transcribed):
    def select_kernel(self, x):
        return arithmetic.b12x_pull if len(x) == 1 else arithmetic.b12x_two_shot


class RestrictedSizes(RotatedOrderAtOneToken):
    @classmethod
    def get_sizes(cls, group):
        return range(2, 5)


class Missing(Sound):
    def __init__(self, rank, tuning=None):
        importlib.import_module("an_absent_library")


class DoesNotCompile(Sound):
    def __init__(self, rank, tuning=None):
        raise RuntimeError("Ninja build failed.\n" + "flags " * 999 + "\nno nvcc")


class Crashes(Sound):
    def all_reduce(self, x):
        if self.is_last:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().all_reduce(x)


class HangsInCompiler(Sound):
    start_seconds = 1

    def __init__(self, rank, tuning=None):
        subprocess.run(["sleep", "600"])


class Hangs(Sound):
    size_seconds = 1

    def all_reduce(self, x):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600 * self.is_last)
        return super().all_reduce(x)


class Counted(Sound):
    """Notes the tokens of each call that runs, and whether a graph made it."""

    sizes = range(1, 9)

    def all_reduce(self, x):
        from tools.check.rehearsal import graphs, streams

        line = f"{len(x)} {graphs.is_capturing()} {os.getenv('NCCL_P2P_LEVEL')}\n"

        def note():
            with open(os.environ["CALLS"], "a") as calls:
                calls.write(line)

        streams.launch(note)
        return super().all_reduce(x)
