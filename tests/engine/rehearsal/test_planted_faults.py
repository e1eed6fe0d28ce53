# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rehearsal can fail. Without their faults, these servers pass."""

import pytest

from tests.models import ROOT, path_of

pytestmark = pytest.mark.slow

PLANTED = "tests.engine.rehearsal.planted"
UNCOMPILED = "-cc.mode=NONE", "-cc.cudagraph_mode=FULL_DECODE_ONLY"
# The indexer and attention are then in one graph, which the compiler may reorder.
# Upstream would also write the cache itself, and its fp8 rows are not ours.
UNSPLIT = "-cc.splitting_ops=[]", UNCOMPILED[1], "--kv-cache-dtype=fp8"
# vLLM's cache cannot tell a model with a planted fault from a sound one.
ENV = {"PYTHONPATH": str(ROOT), "VLLM_DISABLE_COMPILE_CACHE": "1"}


@pytest.fixture
def complaint(rehearse, check_parity):
    def complaint(fault, options):
        """What the start or the parity check says, if either fails."""
        worker = ["--worker-cls", f"{PLANTED}.{fault}"] if fault else []
        with rehearse(path_of("glm5"), *options, *worker, **ENV) as server:
            try:
                server.wait_until_ready()
                check_parity(server, "glm5", "--prompts", "medium", "--tokens", "12")
            except (RuntimeError, AssertionError) as error:
                return f"{error}\n{server.log()}"
        return ""

    return complaint


@pytest.mark.parametrize(
    "fault, options, expected",
    [
        ("HostRead", UNCOMPILED, "does not allow reading a value on the host"),
        ("MovingBuffer", UNCOMPILED, "A graph's buffer was freed after capture"),
        ("TrueLength", UNCOMPILED, "FAIL medium decode"),
        ("HiddenDependency", UNSPLIT, "FAIL medium prefill"),
    ],
)
def test_a_fault_shows(complaint, fault, options, expected):
    assert expected in complaint(fault, options)


@pytest.mark.parametrize(
    "worker, options", [("LateIndexer", UNSPLIT), (None, UNCOMPILED)]
)
def test_without_one_all_holds(complaint, worker, options):
    assert not complaint(worker, options)
