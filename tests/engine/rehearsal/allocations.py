# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a rehearsed engine's workers have allocated, against what `plan` counts."""

import json
import re
import shlex

import pytest

from tests.engine.rehearsal.conftest import SMALL
from tests.models import ROOT
from tests.planning import plan

OPTIONS = "--worker-extension-cls", "tests.engine.rehearsal.counting.Counting"
ENV = {"PYTHONPATH": str(ROOT), "VLLM_SERVER_DEV_MODE": "1"}


def check_against_plan(server, file, *options):
    """`options` are the server's. Returns the plan, and each worker's counts."""
    server.open("/collective_rpc", method="print_allocations").close()
    workers = [json.loads(x) for x in re.findall("ALLOCATED ({.*})", server.log())]
    report = plan(file, f"{SMALL} {shlex.join(map(str, options))}")
    assert len(workers) == report["gpu_count"]

    def most(name):
        return max(worker[name] for worker in workers)

    # A router's bias stays in float32, and a few scalars are in no file.
    weights = report["weight_bytes_per_gpu"] + report["offloaded_bytes_per_gpu"]
    assert most("weights") == pytest.approx(weights, rel=1e-3)
    beyond = most("offloaded") - report["offloaded_bytes_per_gpu"]
    assert 0 <= beyond <= most("largest parameter") * bool(most("offloaded"))
    assert most("cache per token") == report["cache_bytes_per_token"]
    parts = report["working_bytes_by_part"]
    for name in workers[0]["buffers"]:
        allocated = max(worker["buffers"][name] for worker in workers)
        assert allocated == parts.get(name, 0), name
    return report, workers
