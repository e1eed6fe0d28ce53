# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Models with ordinary attention, through `vllm.LLM`, against transformers."""

import json
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests import ordinary
from tests.models import FORKED, ROOT

PROMPTS = [random.Random(n).choices(range(690), k=n) for n in (150, 3, 37)]
# Prefill is chunked, and mixes with the other requests' decode.
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
}
TP2 = {"tensor_parallel_size": 2}
EP2 = TP2 | {"enable_expert_parallel": True}
PP2 = {"pipeline_parallel_size": 2}
# Here two ranks share the one key-value head, and its bias.
QUICK = {name: TP2 if name == "llama-biased" else {} for name in ordinary.MODELS}
SLOW = {
    "llama3": PP2,
    "mixtral": TP2,
    "qwen2": {"tensor_parallel_size": 4},
    "qwen3": PP2,
    "qwen3moe": EP2,
    "glm4moe": TP2,
    "granitemoe": PP2 | TP2,
}


def scored(folder, layouts, *changes, env=None):
    models = {}
    for name, layout in layouts.items():
        path = ordinary.convert(name, folder / f"{name}.gguf", *changes)
        models[name] = {"model": str(path)} | OPTIONS | layout
    return scores_of(models, env)


def scores_of(models, env=None):
    command = [
        sys.executable,
        "-m",
        "tests.engine.score",
        json.dumps([PROMPTS, models]),
    ]
    env = os.environ | FORKED | {"TRITON_INTERPRET": "0"} | (env or {})
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])


def score_with_server(server):
    request = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    request |= {"logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
    choices = server.post("/v1/completions", prompt=PROMPTS, **request)["choices"]
    sequences = []
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        steps = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [step[str(token)]["logprob"] for token, step in steps]
        logprobs += choice["logprobs"]["token_logprobs"]
        sequences.append((prompt + choice["token_ids"], logprobs))
    return sequences


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("quick"), QUICK)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("slow"), SLOW)


@torch.no_grad()
def get_logprob_errors(model, sequences):
    """Each token's absolute difference from the transformers `model`."""
    errors = []
    for prompt, (ids, logprobs) in zip(PROMPTS, sequences, strict=True):
        assert ids[:-8] == prompt
        ids = torch.tensor(ids)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1)
        expected = expected.gather(1, ids[1:, None])[:, 0]
        assert len(logprobs) == len(expected)
        errors.append((torch.tensor(logprobs) - expected).abs())
    return torch.cat(errors)


def compare(name, sequences, tolerance=1e-3):
    assert get_logprob_errors(ordinary.build(name), sequences).max() <= tolerance


@pytest.mark.xdist_group("architectures")
@pytest.mark.parametrize("name", QUICK)
def test_logprobs_equal_those_of_transformers(quick, name):
    compare(name, quick[name])


@pytest.mark.slow
@pytest.mark.xdist_group("parallel-architectures")
@pytest.mark.parametrize("name", SLOW)
def test_in_parallel(slow, name):
    compare(name, slow[name])


@pytest.mark.slow
def test_glm4moe_drafts_with_its_mtp_layer(serve, tmp_path):
    _, tensors = ordinary.contents("glm4moe", ordinary.build("glm4moe"))
    draft = {"blk.2" + n[5:]: t for n, t in tensors.items() if n.startswith("blk.1.")}
    for name in ("enorm", "hnorm", "shared_head_norm"):
        draft[f"blk.2.nextn.{name}.weight"] = np.ones(128)
    draft["blk.2.nextn.eh_proj.weight"] = np.eye(128, 256)
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    path = ordinary.convert("glm4moe", tmp_path / "m.gguf", keys, draft)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    options += ["-sc.method=mtp", "-sc.num_speculative_tokens=1"]
    with serve(path, *options, **FORKED) as server:
        sequences = score_with_server(server)
        # Seven tokens follow a prefill, and a step with one draft gives two at most.
        assert server.metric("spec_decode_num_draft_tokens_total") >= 3 * len(PROMPTS)
    compare("glm4moe", sequences)
