# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""FlashInfer's all-reduce over CUDA IPC, for the sizes of decode."""

import bisect
from typing import Any

import torch
import torch.distributed as dist

from vllm.distributed.collectives.collective import Collective, Rank
from vllm.distributed.collectives.results import DECODE_TOKENS, Group
from vllm.distributed.collectives.toolkit import build_tools
from vllm.platforms import current_platform

# A larger workspace slows small batches down, and takes minutes to tune.
_MOST_TOKENS = 128
_TUNED = [tokens for tokens in DECODE_TOKENS if tokens <= _MOST_TOKENS]


class FlashInferPcie(Collective):
    """Each launch names its kernel, so no rank consults a tuner's cache of its own."""

    sizes = range(1, _MOST_TOKENS + 1)
    start_seconds = 240  # its tuner times some 200 settings at each size

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        hidden = rank.group.hidden_size
        peers: Any = rank.peers
        if tuning is None:  # the tuner checks each kernel against NCCL
            peers = dist.new_group(backend=current_platform.dist_backend)
        with build_tools():
            from flashinfer.comm import PcieIpcAllReduceWorkspace, pcie_ipc_tuning

            self._workspace = PcieIpcAllReduceWorkspace(
                group=peers,
                max_numel=_MOST_TOKENS * hidden,
                dtype=rank.dtype,
                tune_batches=_TUNED,
                tune_cache=str(rank.folder / "flashinfer.json"),
            )
        if tuning is None:
            best = self._workspace.tune(
                [hidden], dtype=rank.dtype, tune_group=rank.peers
            )
            tuning = [pcie_ipc_tuning.config_to_tactic(best[hidden, n]) for n in _TUNED]
        self.tuning = [list(tactic) for tactic in tuning]
        self._configs = [pcie_ipc_tuning.tactic_to_config(each) for each in tuning]

    @classmethod
    def fits(cls, group: Group) -> bool:
        ranks, has_halves = len(group.devices), group.dtype in ("bfloat16", "float16")
        return ranks in (2, 4, 8) and has_halves and not group.hidden_size % (8 * ranks)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        config = self._configs[bisect.bisect(_TUNED, len(x)) - 1]
        self._workspace.rebind_stream()  # our callers order their streams
        # With dependent launch, it would let the next kernel start too early.
        return self._workspace.all_reduce(x, config=config, enable_pdl=False)
