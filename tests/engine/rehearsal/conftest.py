# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import pytest

from tests.models import FORKED, ROOT
from tools.check import server

REHEARSE = ROOT / "tools/rehearse"
SITE = {
    "PYTHONPATH": str(ROOT / "tools/check/rehearsal/site")
}  # fakes them for any Python
# Fewer graphs to capture, and less to profile.
SMALL = "--max-model-len 1024 --max-num-seqs 8 --max-num-batched-tokens 512"


@pytest.fixture(scope="session")
def rehearse():
    """Launches `tools/rehearse serve`, without waiting for it."""

    def rehearse(*arguments, small=True, **env):
        model, *options = arguments
        options = [*SMALL.split(), *options] if small else options
        return server.launch(model, *options, env=FORKED | env, program=[REHEARSE])

    return rehearse
