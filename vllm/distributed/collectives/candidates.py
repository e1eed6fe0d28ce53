# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The all-reduces that are tried, and which of them the user's settings leave."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import regex as re

from vllm.distributed.collectives import b12x_pcie
from vllm.distributed.collectives.collective import Collective, Nccl, VllmCustom
from vllm.distributed.collectives.flashinfer_pcie import FlashInferPcie
from vllm.distributed.collectives.results import Group

STOCK = "vllm-custom"
STOCK_SWITCH = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"
_TUNES_NCCL = re.compile("NCCL_(P2P_|SHM_|MIN_|MAX_|ALGO|PROTO|CONF_FILE)")
_NCCL_FILES = ("/etc/nccl.conf", "~/.nccl.conf")
_P2P = {"NCCL_P2P_LEVEL": "SYS"}


@dataclass(frozen=True)
class Candidate:
    name: str
    collective: type[Collective]
    environment: dict[str, str] = field(default_factory=dict)
    after: str | None = None
    """It is skipped if that one hung or gave wrong sums, as both use peer access."""

    @property
    def is_nccl(self) -> bool:
        return self.name.startswith("nccl")


def _with_channels(count: int) -> Candidate:
    environment = _P2P | {"NCCL_MIN_NCHANNELS": str(count)}
    return Candidate(f"nccl-p2p-{count}", Nccl, environment, "nccl-p2p")


# In the order of trying. The others run beside NCCL under its best settings.
CANDIDATES = [
    Candidate("nccl", Nccl),
    Candidate("nccl-p2p", Nccl, _P2P),
    _with_channels(8),
    _with_channels(16),
    Candidate("nccl-no-p2p", Nccl, {"NCCL_P2P_DISABLE": "1"}),
    Candidate(STOCK, VllmCustom, after="nccl-p2p"),
    Candidate("flashinfer", FlashInferPcie, after="nccl-p2p"),
    Candidate("b12x-oneshot", b12x_pcie.OneShot, after="nccl-p2p"),
    Candidate("b12x-oneshot-norm", b12x_pcie.OneShotNorm, after="nccl-p2p"),
    Candidate("b12x-twoshot", b12x_pcie.TwoShot, after="nccl-p2p"),
    Candidate("b12x-ring", b12x_pcie.CopyRing, after="nccl-p2p"),
]


def get_collective(name: str) -> type[Collective]:
    return {candidate.name: candidate.collective for candidate in CANDIDATES}[name]


def _user_tunes_nccl() -> bool:
    has_file = any(Path(name).expanduser().is_file() for name in _NCCL_FILES)
    return has_file or any(map(_TUNES_NCCL.match, os.environ))


def candidates_for(group: Group) -> list[Candidate]:
    stock = os.getenv(STOCK_SWITCH)
    # Without peer access, no kernel works. With the switch on, upstream's one serves.
    only_nccl = os.getenv("NCCL_P2P_DISABLE", "0") != "0" or stock not in (None, "0")
    is_tuned = _user_tunes_nccl()

    def is_allowed(candidate: Candidate) -> bool:
        if candidate.is_nccl:
            return not (candidate.environment and is_tuned)
        return not (only_nccl or (stock == "0" and candidate.name == "flashinfer"))

    return [c for c in CANDIDATES if is_allowed(c) and c.collective.fits(group)]
