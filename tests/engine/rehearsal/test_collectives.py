# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From the probe to the tokens, with a stand-in for a library's all-reduce."""

import os
import subprocess
import sys

import pytest

from tests.engine.rehearsal.conftest import SITE, SMALL
from tests.models import FORKED, ROOT, path_of
from tools.check import server
from tools.check.rehearsal.kernels import SWITCH
from vllm.kernels.common.backend_status import BackendRecord

OVERLAP = "--enable-dbo --dbo-schedule all-reduce-overlap"


@pytest.mark.slow
def test_decode_takes_the_measured_all_reduce(check_parity, tmp_path):
    calls = tmp_path / "calls"
    env = {"PYTHONPATH": str(ROOT / "tests/collectives/site"), "CALLS": str(calls)}
    env |= FORKED | {"VLLM_GGUF_ALL_REDUCE": "counted", SWITCH: "1"}
    options = f"{SMALL} --tensor-parallel-size 2 {OVERLAP}".split()
    options += "--dbo-prefill-token-threshold", 32
    with server.launch(path_of("glm5"), *options, env=env) as served:
        served.wait_until_ready()
        records = served.get_backends()
        calls.unlink()
        check_parity(served, "glm5", "--together")
        log = served.log()
    assert log.count("Measuring all-reduces on GPUs [0, 1]") == 1
    assert [record for record in records if record.operator == "all_reduce"] == [
        BackendRecord("all_reduce", "counted", phase="decode"),
        BackendRecord("all_reduce", "nccl-p2p", phase="decode"),
        BackendRecord("all_reduce", "nccl-p2p", phase="prefill"),
    ]
    assert "cuda_fused" in {record.backend for record in records}
    assert not any(record.is_fallback for record in records)
    rows = map(str.split, calls.read_text().splitlines())
    tokens, in_graph, level = zip(*rows, strict=True)
    assert max(map(int, tokens)) <= 8 and "True" in in_graph and set(level) == {"SYS"}


COPY = """
import torch
from unittest import mock
from vllm.distributed.collectives import checks, collective, results

group, peers = results.Group((0, 1)), mock.Mock(rank=int)
rank = collective.Rank(group, peers, torch.device("cpu"), None)
x = rank.zeros(5).normal_()
with mock.patch.object(checks, "enter", wraps=checks.enter) as run:
    assert torch.equal(checks.Checker(rank, None)._as_in_decode(x), x)
assert [launch.name for launch in run.call_args.args[0].launches] == ["add_norm"]
"""


@pytest.mark.slow
def test_the_checks_graph_has_our_own_kernel_beside_each_call():
    env = os.environ | SITE | {SWITCH: "1"}
    subprocess.run([sys.executable, "-c", COPY], env=env, check=True)
