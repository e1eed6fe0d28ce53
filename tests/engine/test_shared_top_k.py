# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""GLM-5.2's later draft steps attend to the tokens that the first one selected."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.engine.rehearsal.conftest import SITE
from tests.models import FORKED, ROOT, config_folder, path_of, rewrite
from vllm.transformers_utils.gguf.resolve import resolve

FIELD = "index_share_for_mtp_iteration"
AS_GLM_52 = {"glm-dsa.attention.indexer.types": [True, True, False]}


@pytest.mark.parametrize(
    "keys, original, shares",
    [
        ({}, None, False),
        (AS_GLM_52, None, True),
        ({"glm-dsa.context_length": 1 << 20}, None, True),
        (AS_GLM_52, {}, True),
        (AS_GLM_52, {FIELD: False}, False),
        ({}, {FIELD: True}, True),
    ],
)
def test_which_files_share(tmp_path, keys, original, shares):
    path = rewrite("glm5", tmp_path / "m.gguf", keys)
    folder = original is not None and str(config_folder(tmp_path, "glm5", **original))
    assert resolve(str(path), folder).config.values.get(FIELD, False) is shares


@pytest.mark.slow
@pytest.mark.parametrize("shares", [True, False])
def test_in_a_compiled_draft_model(tmp_path, shares):
    """Without graphs, whose replays could not be watched."""
    path = (
        rewrite("glm5", tmp_path / "m.gguf", AS_GLM_52) if shares else path_of("glm5")
    )
    options = {
        "model": str(path),
        "max_model_len": 128,
        "max_num_seqs": 2,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        "compilation_config": {"cudagraph_mode": "NONE", "backend": "eager"},
        "kernel_config": {"enable_jit_warmup": False},
    }
    command = [sys.executable, "-m", "tests.engine.shared_top_k", json.dumps(options)]
    env = os.environ | FORKED | SITE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env["TRITON_INTERPRET"] = "0"
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "Dynamo bytecode transform" in result.stdout
    steps = json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])
    first, second, third, next_first = steps[:4]
    assert (first == second == third) == shares
    assert next_first != first
