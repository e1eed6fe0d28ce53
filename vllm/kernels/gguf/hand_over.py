# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hands a layer's routed experts from a GPU's stream to the host's threads, and back.

csrc/mailbox.h explains how, and with csrc/cuda/hand_over.h the structures here.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch

from vllm.kernels.common import native
from vllm.kernels.common.cuda_library import alike, struct
from vllm.kernels.gguf.cuda_moe import Mlp, Routes
from vllm.kernels.gguf.cuda_plan import Launch, divide_up
from vllm.kernels.gguf.panels import describe

MAX_TEAMS = 16
PATIENCE_SECONDS = 30.0
"""For each 512 tokens. Without the host's answer, the GPU then ends in an error."""

_THREADS = 512
_MOST_BLOCKS = 32  # each polls the host, and leaves less room for other streams
_REQUEST_BYTES = 64

_Mailbox = struct(
    "Mailbox",
    x=native.Array,
    **alike(c_void_p, "ids scales sums requests"),
    top_k=c_int64,
)
_Problem = struct(
    "HandOver",
    mailbox=_Mailbox,
    weights=c_void_p * MAX_TEAMS,
    x=native.Array,
    **alike(c_void_p, "ids scales"),
    out=native.Array,
    patience=c_int64,
    **alike(c_int, "teams adds"),
)


class Team(NamedTuple):
    """Threads that compute one share of each expert, on one NUMA node."""

    node: int
    cpus: tuple[int, ...]
    threads: int

    def pool(self, threads: int = 1) -> ThreadPoolExecutor:
        """Python's threads on those CPUs. Threads that they start stay there too."""
        return ThreadPoolExecutor(
            threads, initializer=os.sched_setaffinity, initargs=(0, self.cpus)
        )


def _end_teams(teams: list[c_void_p], process: int, memory: object) -> None:
    """Holds the memory that they poll, until they have ended."""
    for team in teams if os.getpid() == process else ():  # a fork has no threads
        native.call("end_team", team)


class Mailbox:
    """Its teams answer for as long as it lives. It serves one layer at a time."""

    def __init__(
        self,
        teams: Sequence[Team],
        most_tokens: int,
        hidden: int,
        top_k: int,
        dtype: torch.dtype,
    ) -> None:
        self.teams, self.most_tokens = teams, most_tokens
        x, *others = memory = [
            torch.zeros(shape, dtype=each, device="cpu").pin_memory()
            for *shape, each in (
                (most_tokens, hidden, dtype),
                (most_tokens, top_k, torch.int32),
                (most_tokens, top_k, torch.float32),
                (len(teams), most_tokens, hidden, torch.float32),
                (len(teams), _REQUEST_BYTES, torch.uint8),
            )
        ]
        addresses = (tensor.data_ptr() for tensor in others)
        self.described = _Mailbox(native.array(x), *addresses, top_k)
        started: list[c_void_p] = []
        self._memory = memory
        self.close = weakref.finalize(self, _end_teams, started, os.getpid(), memory)
        """Ends the teams. A later hand-over then ends in an error."""
        for number, team in enumerate(teams):
            handle = c_void_p()
            arguments = self.described, number, team.threads, ctypes.byref(handle)
            with team.pool() as pool:
                pool.submit(native.call, "start_team", *arguments).result()
            started.append(handle)


class Hosted:
    """A layer's experts in host memory. `shares` has each team's, or None."""

    def __init__(self, mailbox: Mailbox, shares: Sequence[Mlp | None]) -> None:
        self.mailbox, self.shares = mailbox, shares
        # The teams read these long after a call has returned.
        self._grids = [weight.grid for share in shares for weight in share or ()]
        self._described = [share and describe(share) for share in shares]

    def _problem(self, tokens: native.Array, **fields: Any) -> Any:
        room = self.mailbox.described.x
        if not (0 < tokens.outer <= room.outer and tokens.width == room.width):
            raise ValueError(
                f"{tokens.outer} tokens of width {tokens.width} do not fit a mailbox "
                f"for {room.outer} of width {room.width}."
            )
        return _Problem(
            mailbox=self.mailbox.described,
            weights=tuple(each and ctypes.addressof(each) for each in self._described),
            teams=len(self.shares),
            patience=int(PATIENCE_SECONDS * 1e9 * divide_up(tokens.outer, 512)),
            **fields,
        )

    def ask(self, x: native.Array, routes: Routes) -> Launch:
        """`collect` must follow on the same stream, before another layer asks."""
        ids = native.pointer(routes.ids, torch.int32)
        scales = native.pointer(routes.weights, torch.float32)
        return Launch("ask", self._problem(x, x=x, ids=ids, scales=scales), 1, _THREADS)

    def collect(self, out: torch.Tensor, adds: bool = False) -> Launch:
        rows = native.array(out)
        blocks = min(divide_up(out.numel(), _THREADS), _MOST_BLOCKS)
        problem = self._problem(rows, out=rows, adds=adds)
        return Launch("collect", problem, blocks, _THREADS)

    def moe(
        self, x: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        """What `ops.moe` gives for the sum of the shares. The caller does not wait."""
        x, out = x.contiguous(), x.new_empty(x.shape)
        routes = Routes(ids.int().contiguous(), scales.float().contiguous())
        if len(x):
            for launch in (self.ask(native.array(x), routes), self.collect(out)):
                launch.run(x.device)
        return out
