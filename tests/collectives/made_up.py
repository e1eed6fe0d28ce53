# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times as a node might give them."""

from vllm.distributed.collectives.results import TOKENS, Trial


def trial(name, start, per_token, sizes=TOKENS, **fields):
    return Trial(name, {n: start + per_token * n for n in sizes}, **fields)


P2P = {"NCCL_P2P_LEVEL": "SYS"}
NCCL = trial("nccl", 48, 1.0)
TUNED = trial("nccl-p2p", 23, 0.6, environment=P2P)
ONE_SHOT = trial("b12x-oneshot", 8, 3.0, TOKENS[:7])
FLASHINFER = trial("flashinfer", 15, 0.8, TOKENS[:9], tuning=[[1, 2, 64]])
RING = trial("b12x-ring", 900, 0.3, TOKENS[-2:])
ALL = NCCL, TUNED, ONE_SHOT, FLASHINFER, RING
