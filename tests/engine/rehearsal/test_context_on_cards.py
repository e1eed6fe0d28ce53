# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fixtures over a cache that faked cards divide: compiled, in graphs, and split."""

import pytest

from tests.engine.rehearsal.backends import uses_fused_layer
from tests.engine.rehearsal.test_overlap import (  # noqa: F401
    OVERLAP,
    check_a_prefix_of_the_same_step,
    check_in_mixed_batches,
    watch,
)
from tests.engine.test_context import check_drafts
from tests.engine.test_parallel import DCP, MTP, TP
from tests.models import EXAMPLE, path_of
from tools.check.gpu_kit.jobs import late_compilations
from tools.check.rehearsal.kernels import SWITCH

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name, options",
    [
        ("glm52", f"{TP} 4 {DCP} 2 --no-enable-dbo --max-num-batched-tokens 160"),
        ("glm5", f"{TP} 8 {DCP} 8 {OVERLAP}"),
        ("glm5_topk128", f"{TP} 2 {DCP} 2 {OVERLAP} --kv-offloading-size 0.1"),
        ("deepseek_v32", f"{TP} 4 {DCP} 4 {OVERLAP}"),
    ],
)
def test_in_graphs(watch, check_in_mixed_batches, name, options):  # noqa: F811
    with watch(path_of(name), options) as server:
        steps = check_in_mixed_batches(server, name)
        if OVERLAP in options:
            check_a_prefix_of_the_same_step(server, name)
    assert any(step.is_split for step in steps) == (OVERLAP in options)
    assert any(step.is_divided for step in steps)
    assert any(step.in_full_graph for step in steps)


@pytest.mark.parametrize(
    "name, options", [("glm52", OVERLAP), ("glm5", f"{MTP}=2 --kv-cache-dtype fp8")]
)
def test_on_the_gpus_own_kernels(rehearse, check_parity, name, options):
    options = f"{TP} 2 {DCP} 2 --max-num-seqs 2 --max-num-batched-tokens 300 {options}"
    with rehearse(path_of(name), *options.split(), **{SWITCH: "1"}) as server:
        server.wait_until_ready()
        check_parity(server, name, "--together", "--tokens", "12")
        assert uses_fused_layer(server) and not late_compilations(server.log())


def test_drafts_are_accepted_in_graphs(rehearse):
    options = f"{TP} 2 {DCP} 2 --max-model-len 256 {MTP}=2"
    with rehearse(EXAMPLE, *options.split()) as server:
        server.wait_until_ready()
        check_drafts(server)
