# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Every Triton kernel compiles for each GPU, and fits its memory and registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.launches import triton_kernels
from vllm.utils.gguf_formats import BY_NAME

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {120: 101_376, 90: 232_448, 80: 166_912}


@pytest.mark.parametrize(
    "capability, formats",
    [
        (120, ["Q6_K"]),
        *(pytest.param(gpu, BY_NAME, marks=pytest.mark.slow) for gpu in SHARED_MEMORY),
    ],
)
def test_at_the_shapes_of_glm_5(capability, formats):
    command = [sys.executable, "-m", "tools.check.compile_kernels", str(capability)]
    command += ["--formats", *formats]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    launches = [
        json.loads(line) for line in result.stdout.splitlines() if line[:1] == "{"
    ]

    assert {launch["kernel"] for launch in launches} == triton_kernels()
    for kernel in ("matvec", "tiled_matmul"):
        found = {k["settings"]["FORMAT"] for k in launches if k["kernel"] == kernel}
        assert found == {"Q8_0", "Q4_K", "Q5_K", *formats}
    for launch in launches:
        assert launch["shared"] <= SHARED_MEMORY[capability], launch
        assert max(launch["grid"][1:], default=0) <= 65_535, launch
        # Without tensor cores, a dot holds whole rows of 512 values in registers.
        is_exempt = (launch["kernel"], launch["input"]) == ("attend", "*fp32")
        assert is_exempt or not launch["spilled"], launch
        if launch["kernel"] in ("tiled_matmul", "score_keys", "attend"):
            assert launch["tensor_cores"] == (launch["input"] != "*fp32"), launch
