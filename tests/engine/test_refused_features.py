# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A feature that cannot work ends the start with one line, before any worker exists."""

import functools
import json
import re
import subprocess
import sys

import pytest

from tests.models import ROOT, path_of

MODEL, TP = path_of("glm5"), "--tensor-parallel-size 2"
CONNECTOR = (
    """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'"""
)
MTP = "-sc.method=mtp -sc.num_speculative_tokens=1"
DRAFT = f"-sc.method=draft_model -sc.model={MODEL} -sc.num_speculative_tokens=1"
DIVIDED = f"{TP} --decode-context-parallel-size 2"
# The options, and a part of the reason.
ANYWHERE = {
    "--model-impl transformers": "Drop --model-impl",
    "VLLM_BATCH_INVARIANT=1": "Unset VLLM_BATCH_INVARIANT",
    "--prefill-context-parallel-size 2": "prompts cannot be divided",
    "-tp 4 -dcp 3": "(?i)divi.*(dcp|context|tensor)",
    f"{DIVIDED} --cp-kv-cache-interleave-size 16": "Drop --cp-kv-cache-interleave",
    f"VLLM_MLA_DISABLE=1 {DIVIDED}": "only on TRITON_MLA_SPARSE",
    f"{DIVIDED} {DRAFT}": "draft model's context cannot be divided",
    f"{DIVIDED} {MTP} -sc.draft_decode_context_parallel_size=1": "like the rest",
    "--cpu-moe --n-cpu-moe 2": "Drop one of the two",
    "--n-cpu-moe some": "from 0 up, or auto",
    "--n-cpu-moe=-1": "from 0 up, or auto",
    "--cpu-moe --cpu-moe-threads 0": "from 1 up",
    "--cpu-moe-upload-tokens 64": "Add --cpu-moe",
    "--convert classify": "(?i)classif",
    "--quantization fp8": "fp8",
    "--load-format safetensors": "Drop --load-format",
    "--max-model-len 300000": "max_model_len",
    f"{TP} --enable-expert-parallel --enable-eplb": "(?i)expert",
    f"--pipeline-parallel-size 2 {MTP} --no-async-scheduling": "Drop --no-async",
    "-dp 2 -ep --all2all-backend deepep_low_latency": "Set --all2all-backend",
    "--pipeline-parallel-size 4": "3 layers cannot fill 4 stages",
    "--data-parallel-size 3": "Add --enable-expert-parallel",
    "-dp 3 -tp 3 --enable-expert-parallel": "8 experts cannot be spread over 9",
    "-tp 3 --enable-lora --fully-sharded-loras": "Drop --fully-sharded-loras",
}
REFUSED = {
    "cpu": ANYWHERE
    | {
        "--kv-offloading-size 1": "cannot be offloaded",
        CONNECTOR: "sent elsewhere",
        "--enable-prompt-embeds": "prompt embeddings",
        "--logits-processors tests.engine.forced_token:Forced": "logits processors",
        "--enable-return-routed-experts": "routed-expert",
        "--enable-sleep-mode": "(?i)sleep mode",
    },
    "gpu": ANYWHERE
    | {
        "--enable-dbo": "one rank has no all-reduces",
        f"{TP} --enable-dbo --enable-expert-parallel": "only all-reduce-overlap",
        f"{TP} --ubatch-size 2 --pipeline-parallel-size 2": "pipeline parallelism",
        f"{TP} --enable-dbo --cpu-moe": "each half would upload",
        "--cpu-moe --numa-bind": "Drop --numa-bind",
        "--cpu-moe --distributed-executor-backend ray": "Use the mp backends",
        "--offload-group-size 2": "Use --cpu-offload-gb",
        CONNECTOR: "indexer's keys",
        "--kv-offloading-size 1 --kv-offloading-backend lmcache": "indexer's keys",
    },
}


@functools.cache
def endings(device):
    lines = [f"{options} --model {MODEL}" for options in REFUSED[device]]
    command = [sys.executable, "-m", "tests.engine.refusals", device, *lines]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])
    return dict(zip(REFUSED[device], found, strict=True))


@pytest.mark.xdist_group("refused-features")
@pytest.mark.parametrize(
    "device, options", [(d, options) for d in REFUSED for options in REFUSED[d]]
)
def test_it_is_refused_with_its_reason(device, options):
    line = endings(device)[options]
    assert line.startswith(f"error: {MODEL}: ") and len(line.splitlines()) == 1
    assert re.search(REFUSED[device][options], line) and len(line) < 800


def test_the_manual_names_tests_that_exist():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/features.md").read_text())
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert named and [name for name in named if f"def {name}(" not in tests] == []
