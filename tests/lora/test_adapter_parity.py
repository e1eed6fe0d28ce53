# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Logprobs under adapters, through `vllm.LLM`, against transformers and PEFT."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.engine.rehearsal.conftest import SITE
from tests.engine.test_architectures import EP2, PP2, TP2
from tests.models import FORKED, ROOT

TOLERANCE = 1e-3
TABLES = {"tables": True}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
# A label starts with the name of its base.
QUICK = {
    "glm5": {"reload": True},
    "deepseek-lite": TP2,
    "llama3": TABLES,
    "glm4moe": {},
    "granitemoe": {},
}
SLOW = {
    "glm5 in parallel": TP2 | PP2 | TABLES,
    "glm5 with MTP": MTP | TABLES,
    "glm5 with spare heads": {"tensor_parallel_size": 3} | TABLES,
    "deepseek32": EP2,
    "deepseek3": TP2 | {"fully_sharded_loras": True},
    "llama-biased": TP2 | TABLES,  # the ranks share one key-value head
    "mixtral": {},
    "qwen2": TABLES,
    "qwen3": PP2,
    "qwen3moe": {},
    "glm4moe in parallel": TP2,
    "granitemoe with tables": TABLES,
}


def measured(cases, dtype="float32", env=None):
    cases = {label: {"dtype": dtype} | options for label, options in cases.items()}
    command = [sys.executable, "-m", "tests.lora.parity", json.dumps(cases)]
    env = os.environ | FORKED | {"TRITON_INTERPRET": "0"} | (env or {})
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])


@pytest.fixture(scope="module")
def quick():
    return measured(QUICK)


def check(found):
    assert found["weakest"] > 10 * TOLERANCE  # so no module can be ignored unnoticed
    assert found["worst"] < TOLERANCE


@pytest.mark.xdist_group("lora-parity")
@pytest.mark.parametrize("label", QUICK)
def test_logprobs_equal_those_of_peft(quick, label):
    check(quick[label])


@pytest.mark.slow
@pytest.mark.parametrize("label", SLOW)
def test_with_other_bases_and_layouts(label):
    check(measured({label: SLOW[label]})[label])


@pytest.mark.slow
def test_where_ranks_pad_their_columns():
    """Each rank has 1.5 blocks of a row. Blocks round their inputs to 8 bits."""
    options = TP2 | {"quantized": ["blk.0.ffn_down"]}
    (found,) = measured({"deepseek3": options}).values()
    assert found["mean"] < found["weakest"] / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "label, options",
    [("glm5", {"sleep": True}), ("deepseek3", TP2), ("llama3", TABLES)],
)
def test_on_a_rehearsed_gpu(label, options):
    """Compiled and in graphs, on upstream's LoRA kernels, which take no float32."""
    (found,) = measured({label: options}, "float16", SITE).values()
    assert found["mean"] < found["weakest"] / 3
