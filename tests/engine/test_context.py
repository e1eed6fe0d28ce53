# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fixtures over a cache that ranks divide."""

import pytest

from tests.engine.test_mtp import ANSWERS, ask, mtp
from tests.engine.test_parallel import DCP, DP, EP, MTP, PP, TP, slow
from tests.models import EXAMPLE, FORKED, path_of

CHUNKS = "--max-num-batched-tokens 48"


@pytest.mark.parametrize(
    "name, options",
    [
        slow("glm52", f"{TP} 2 {DCP} 2 --block-size 20"),
        slow("glm52", f"{TP} 4 {DCP} 2 {EP} {CHUNKS}"),
        slow("glm5", f"{PP} 2 {TP} 2 {DCP} 2 {MTP}=2"),
        slow("glm5", f"{DP} 2 {TP} 2 {DCP} 2 {EP}"),
        slow("glm5", f"{TP} 8 {DCP} 8"),
        slow("glm5", f"{TP} 6 {DCP} 3"),
        slow("glm5", f"{TP} 2 {DCP} 2 --kv-cache-dtype fp8 {CHUNKS}"),
        slow("deepseek_v32", f"{TP} 4 {DCP} 4"),
    ],
)
def test_a_divided_cache(serve, check_parity, name, options):
    options = "--max-model-len", 1024, *options.split()
    with serve(path_of(name), *options, **FORKED) as server:
        check_parity(server, name, "--together", "--tokens", "12")
        assert server.metric("prefix_cache_hits_total") > 0


@pytest.mark.slow
def test_drafts_are_accepted_over_a_divided_cache(serve):
    """Wrong drafts would change no token, and only cost speed."""
    options = "--max-model-len", 256, "--max-num-seqs", 4, TP, 2, DCP, 2
    with serve(EXAMPLE, *options, *mtp(2)) as server:
        check_drafts(server)


def check_drafts(server):
    assert {q: ask(server, q, temperature=0) for q in ANSWERS} == ANSWERS
    first = 'spec_decode_num_accepted_tokens_per_pos_total.*position="0"'
    assert server.metric(first) > server.metric("spec_decode_num_drafts_total") / 2
