# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A rehearsal in which a stand-in is among the candidates."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
runpy.run_path(str(ROOT / "tools/check/rehearsal/site/sitecustomize.py"))
sys.path.append(str(ROOT))


def add_stand_in(module):
    from tests.collectives.stand_ins import Counted

    module.Nccl.size_seconds = 300  # the emulated kernels may have to be compiled
    module.CANDIDATES[:] = [module.CANDIDATES[1], module.Candidate("counted", Counted)]


sys.modules["tools.check.stand_ins.imports"].after_import(
    {"vllm.distributed.collectives.candidates": "sitecustomize:add_stand_in"}
)
