# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A rename in vLLM must not leave one of the simulator's fakes without effect."""

import json
import subprocess
import sys

from tests.models import ROOT

# Two entries as a rename would leave them: a module, and a name within a module.
SCRIPT = """
import runpy
from tools.check import rehearsal
rehearsal._FAKES["vllm.renamed_module"] = "engine:unavailable"
rehearsal._FAKES["vllm.utils.math_utils"] = "engine:unavailable"
runpy.run_module("tests.engine.rehearsal.stale_fakes", run_name="__main__")
"""


def test_fakes_and_stand_ins_match_upstream_except_injected_renames():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT)
    assert sorted(json.loads(output.splitlines()[-1])) == [
        "vllm.renamed_module: No module named 'vllm.renamed_module'",
        "vllm.utils.math_utils:is_available",
    ]
