# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The autotuner in a server on simulated GPUs, with emulated kernels."""

import pytest

from tests.engine.rehearsal.test_planted_faults import ENV
from tests.models import path_of
from tools.check.rehearsal.kernels import SWITCH

OPTIONS = (
    "--tensor-parallel-size 2 --enforce-eager --max-num-batched-tokens 256 "
    "--worker-cls tests.engine.rehearsal.autotuned.FixedTimings"
)


@pytest.mark.slow
def test_tuned_server_passes_parity_and_restarts_from_the_cache(
    rehearse, check_parity, tmp_path
):
    env = ENV | {SWITCH: "1", "VLLM_GGUF_AUTOTUNE": "auto"}
    env["VLLM_CACHE_ROOT"] = str(tmp_path)
    with rehearse(path_of("glm5"), *OPTIONS.split(), **env) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", "--together")
        assert not any(record.is_fallback for record in server.get_backends())
        log = server.log()
    assert log.count("Autotuned the kernels") == 1
    assert "The decode kernels serve up to 256 tokens" in log
    assert "The kernel self-test for 129 to 256 tokens" in log
    assert "| l2_prefetch_next" in log and "dropped (" not in log
    assert "Cannot autotune" not in log
    with rehearse(path_of("glm5"), *OPTIONS.split(), **env) as server:
        server.wait_until_ready()
        log = server.log()
    assert "Read the autotuned kernel settings" in log
    assert "The decode kernels serve up to 256 tokens" in log
