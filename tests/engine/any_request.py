# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The property that no request stops a server, for the tests that have one running."""

import json
import random
import urllib.error

import pytest

from tools.check import fuzz_requests
from tools.check.fuzz_requests import ANSWERED, FAULT, REFUSED, TOKENS

# The fuzzer's prompts of token ids hold a "#", so its thinking budgets take effect.
_THINKING = {"reasoning_start_str": "#", "reasoning_end_str": "~"}
EVERY_FIELD = "--enable-scale-out"
OPTIONS = EVERY_FIELD, "--reasoning-config", json.dumps(_THINKING)


def check_survival(server, mixtures, share_of_extremes=1):
    target, rng = fuzz_requests.Target(server.url), random.Random(0)
    assert target.widest_route() == TOKENS
    size = target.vocab_size()
    cases = [
        case
        for case in fuzz_requests.extremes(size)
        if case.name.startswith("conflict") or rng.random() < share_of_extremes
    ]
    cases += [fuzz_requests.mixture(size, seed) for seed in range(mixtures)]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        server.post("/scale_elastic_ep", new_data_parallel_size=10**12)
    found = target.run(cases)
    assert not found[FAULT], "\n".join([server.log()[-3000:], *found[FAULT][:10]])
    # Refusing everything would pass otherwise.
    assert len(found[ANSWERED]) > len(cases) / 3 and found[REFUSED]
    assert "recompile_limit" not in server.log()
