# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An engine in the caller's process: its parts, stop tokens and `reload_weights`."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.models import ROOT, path_of

pytestmark = pytest.mark.xdist_group("in-process")


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.engine.in_process"]
    env = os.environ | {"TRITON_INTERPRET": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-4000:]
    return json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are the CPU's parts")
def test_upstream_builds_and_calls_what_we_registered(found):
    fused = ["FusedRMSNorm", "FusedRotaryEmbedding", "FusedRouter"]
    assert found["classes"] == ["DecoderLayer", *fused]
    assert found["dense"] == [8, 32, 128]  # the router, weights_proj and wk


def test_each_of_the_files_stop_tokens_ends_an_answer(found):
    assert len(found["stops"]) > 1 and set(found["stops"]) == {"stop"}


def test_a_reload_reads_the_file_again(found):
    assert found["reloaded"] == found["first"] != found["erased"]


@pytest.mark.parametrize("source", ["path", "tensors"])
def test_other_weights_are_refused_and_the_model_stays(found, source):
    message, logprobs = found[source]
    assert str(path_of("glm5").parent) in message and "they were kept" in message
    assert logprobs == found["first"]
