# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A missing wait in DBO or in an expert upload fails the parity check."""

import pytest

from tests.engine.rehearsal.test_planted_faults import UNCOMPILED
from tests.models import ROOT, path_of

pytestmark = pytest.mark.slow

DBO = "--tensor-parallel-size 2 --enable-dbo --dbo-prefill-token-threshold 32"
UPLOADS = "--cpu-moe --cpu-moe-upload-tokens 32"
EXTENSION = "tests.engine.rehearsal.missing_waits.MissingWaits"
ENV = {"PYTHONPATH": str(ROOT), "VLLM_SERVER_DEV_MODE": "1"}
PARITY = "--prompts", "medium", "long", "--tokens", "4"
# The server cannot encode NaN logprobs.
WRONG_LOGPROBS = r"FAIL \w+ prefill|not JSON compliant: nan"


@pytest.mark.parametrize(
    "options, wait",
    [
        (DBO, "collective_for_input"),
        (DBO, "kernel_for_collective"),
        (UPLOADS, "upload_for_last_reader"),
        (UPLOADS, "kernel_for_upload"),
    ],
)
def test_removed_wait_gives_wrong_logprobs(rehearse, check_parity, options, wait):
    options = *options.split(), *UNCOMPILED, "--worker-extension-cls", EXTENSION
    with rehearse(path_of("glm5"), *options, **ENV) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", *PARITY)
        server.open("/collective_rpc", method="remove_wait", args=[wait]).close()
        server.open("/reset_prefix_cache").close()
        with pytest.raises(AssertionError, match=WRONG_LOGPROBS):
            check_parity(server, "glm5", *PARITY)
