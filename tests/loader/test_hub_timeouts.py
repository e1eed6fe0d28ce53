# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hub timeouts beyond what poll(2) accepts."""

import os
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from tests.hub import REPOSITORY, TIMEOUTS
from tests.loader.hub_files import SINGLE
from vllm.transformers_utils.gguf.sources.timeouts import (
    MAX_TIMEOUT_SECONDS,
    clamp_hub_timeouts,
)

# The library reads the variables on import, which here precedes vLLM's.
SCRIPT = f"""
from huggingface_hub import file_exists
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
assert file_exists({REPOSITORY!r}, "config.json")
assert get_hf_file_to_dict("config.json", {REPOSITORY!r}) == {{}}

from vllm.entrypoints.cli.gguf import run_early
for command in ("inspect", "check"):
    run_early(["gguf", command, "{REPOSITORY}:Q8_0"])
"""


def test_hub_requests_with_huge_timeouts_succeed(hub, tmp_path):
    huge_timeouts = dict.fromkeys(TIMEOUTS, "1500000000")
    environment = os.environ | hub.environment(tmp_path) | huge_timeouts
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
    assert {name for name, _ in hub.downloads} == {"config.json", SINGLE}


@pytest.mark.parametrize("variable", TIMEOUTS)
@pytest.mark.parametrize("seconds", [5, MAX_TIMEOUT_SECONDS + 1, 10**20])
def test_custom_client_factory_is_kept_and_clamped(
    hub, monkeypatch, request, variable, seconds
):
    previous_factory = _http._GLOBAL_CLIENT_FACTORY
    request.addfinalizer(lambda: huggingface_hub.set_client_factory(previous_factory))
    huggingface_hub.set_client_factory(lambda: httpx2.Client(headers={"X-Test": "1"}))
    for name in TIMEOUTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(seconds))
    clamp_hub_timeouts()
    url = f"{hub.url}/api/models/{REPOSITORY}"
    sent = huggingface_hub.get_session().get(url, timeout=seconds).request
    assert sent.headers["X-Test"] == "1"
    assert sent.extensions["timeout"]["connect"] == min(seconds, MAX_TIMEOUT_SECONDS)
