# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Stock vLLM's features on a GGUF model. The GPU is a real one, or else rehearsed."""

import base64
import contextlib
import io
import json
import os
import re
import sys

import numpy as np
import pytest
import torch

from tests import ordinary
from tests.engine import drafts
from tests.models import FORKED, ROOT, original_config, path_of, rewrite, values_of
from tools.check import server

GLM_5 = path_of("glm5")
PROMPT = list(range(5, 205))
SMALL = "--max-model-len 1024 --max-num-seqs 8 --max-num-batched-tokens 512"
# So that several servers fit one card.
SHARED = "--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.05
FEW_TOKENS = "--prompts", "medium", "--tokens", "12"

slow = pytest.mark.slow
CPU, GPU = pytest.param("cpu", marks=slow), pytest.param("gpu", marks=slow)


def on(*devices):
    return pytest.mark.parametrize("device", devices)


@pytest.fixture
def start(device):
    is_real = torch.cuda.is_available()
    if device == "cpu" and is_real:
        pytest.skip("the CPU serves only where there is no GPU")
    program, env = (), {"TRITON_INTERPRET": "0"}
    if is_real:
        program = sys.executable, "-m", "vllm.entrypoints.cli.main"
    elif device == "gpu":
        program, env = [ROOT / "tools/rehearse"], FORKED

    @contextlib.contextmanager
    def start(model, *options, **more):
        options = *SMALL.split(), *(SHARED if is_real else ()), *options
        with server.serve(model, *options, env=env | more, program=program) as running:
            try:
                yield running
            finally:
                print(running.log())

    return start


def complete(running, prompt=PROMPT, **request):
    request = {"max_tokens": 16, "temperature": 0, "ignore_eos": True} | request
    request = {"logprobs": 0, "return_token_ids": True} | request
    return running.post("/v1/completions", prompt=prompt, **request)["choices"]


def logprobs(choice):
    return choice["logprobs"]["token_logprobs"]


def reference(name, choice):
    """What transformers gives the same tokens after PROMPT."""
    ids = torch.tensor(PROMPT + choice["token_ids"])
    rows = ordinary.build(name)(ids[None]).logits[0, len(PROMPT) - 1 : -1]
    return rows.log_softmax(-1).gather(1, ids[len(PROMPT) :, None])[:, 0].tolist()


def drafting(**settings):
    return "--speculative-config", json.dumps({"num_speculative_tokens": 2} | settings)


def accepted_share(running):
    accepted = running.metric("spec_decode_num_accepted_tokens_total")
    return accepted / running.metric("spec_decode_num_draft_tokens_total")


@on("cpu", GPU)
def test_a_normal_start_has_no_idle_warning(start, tmp_path):
    path = rewrite("glm5", tmp_path / "m.gguf", {"general.sampling.top_p": 0.95})
    # These name their remedies: `ulimit -n` and `vllm download-kernels`.
    useful = "ulimit|download-kernels"
    with start(path, "--tokenizer", GLM_5) as running:
        warnings = re.findall(r".*(?:WARNING|Warning|ERROR).*", running.log())
    assert [line for line in warnings if not re.search(useful, line)] == []


@on(CPU, GPU)
def test_several_samples_and_beam_search(start):
    with start(GLM_5) as running:
        samples = complete(running, n=3, temperature=1, seed=0)
        assert len({tuple(choice["token_ids"]) for choice in samples}) == 3
        (first,) = complete(running, max_tokens=1, logprobs=2)
        beams = complete(running, n=2, max_tokens=1, use_beam_search=True)
        assert [logprobs(beam)[0] for beam in beams] == pytest.approx(
            sorted(first["logprobs"]["top_logprobs"][0].values())[::-1], abs=0.1
        )


@on(CPU)
def test_replicas_of_a_dense_model(start, tmp_path):
    path = ordinary.convert("qwen2", tmp_path / "m.gguf")
    options = "--data-parallel-size", 2, "--api-server-count", 1, "--max-model-len", 512
    with start(path, *options, "--dtype", "float32", **FORKED) as running:
        choices = complete(running, [PROMPT] * 8)
        assert running.metric('prompt_tokens_total.*engine="0"') > 0
        assert running.metric('prompt_tokens_total.*engine="1"') > 0
    for choice in choices:
        assert logprobs(choice) == pytest.approx(reference("qwen2", choice), abs=1e-3)


@on(CPU, GPU)
def test_a_longer_context_by_yarn(start, tmp_path):
    """The file has no scaling. Its twin in transformers has the same as the flag."""
    keys = ("type", "factor", "original_context_length")
    changes = {f"qwen3.rope.scaling.{key}": None for key in keys}
    changes["qwen3.context_length"] = 128
    path = ordinary.convert("qwen3", tmp_path / "m.gguf", changes)
    longer = {"rope_parameters": ordinary.YARN, "max_position_embeddings": 512}
    options = "--hf-overrides", json.dumps(longer), "--max-model-len", 512
    with start(path, *options, "--dtype", "float16") as running:
        (choice,) = complete(running)
    assert logprobs(choice) == pytest.approx(reference("qwen3", choice), abs=0.03)


@on(CPU, GPU)
@pytest.mark.parametrize("stages", [1, 2])
def test_a_second_gguf_drafts(start, tmp_path, stages):
    """The draft is the target's twin, which upstream would take for an MTP layer."""
    twin = rewrite("glm5", tmp_path / "twin.gguf")
    with start(GLM_5, *drafting(model=str(twin)), "-pp", stages) as running:
        complete(running, PROMPT[:20], max_tokens=12)
        assert accepted_share(running) > 0.7


@on(CPU, GPU)
def test_a_gguf_of_another_architecture_drafts(start, check_parity, tmp_path):
    longer = {"qwen2.context_length": 1024}
    draft = ordinary.convert("qwen2", tmp_path / "draft.gguf", longer)
    with start(GLM_5, *drafting(model=str(draft))) as running:
        check_parity(running, "glm5", *FEW_TOKENS)
        assert accepted_share(running) < 0.5


@on(CPU, GPU)
def test_an_eagle_head_drafts(start, check_parity, tmp_path):
    draft = str(drafts.eagle3(tmp_path, "glm5"))
    with start(GLM_5, *drafting(method="eagle3", model=draft)) as running:
        check_parity(running, "glm5", *FEW_TOKENS)
        assert accepted_share(running) < 0.5


@on(CPU, GPU)
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_the_context_drafts(start, check_parity, method):
    with start(GLM_5, *drafting(method=method)) as running:
        check_parity(running, "glm5", *FEW_TOKENS)
        complete(running, [7] * 30, logit_bias={7: 100})
        assert running.metric("spec_decode_num_accepted_tokens_total") > 4


@on(GPU)
def test_prompt_embeddings(start):
    table = torch.from_numpy(values_of("glm5")["token_embd.weight"])
    torch.save(table[PROMPT].bfloat16(), saved := io.BytesIO())
    encoded = base64.b64encode(saved.getvalue()).decode()
    with start(
        GLM_5, "--enable-prompt-embeds", "--no-enable-prefix-caching"
    ) as running:
        (embedded,) = complete(running, None, prompt_embeds=encoded)
        assert logprobs(embedded) == pytest.approx(
            logprobs(*complete(running)), abs=1e-3
        )


@on(GPU)
def test_a_custom_logits_processor(start):
    from tests.engine import forced_token

    name = f"{forced_token.__name__}:Forced"
    path = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
    with start(GLM_5, "--logits-processors", name, PYTHONPATH=path) as running:
        assert set(complete(running)[0]["token_ids"]) == {forced_token.TOKEN}


@on(GPU)
def test_routed_experts_are_returned(start):
    with start(GLM_5, "--enable-return-routed-experts") as running:
        (choice,) = complete(running)
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    config = original_config("glm5")
    routes = np.sort(routes[:, config["first_k_dense_replace"] :])
    assert len(routes) == len(PROMPT) + 15 and np.diff(routes).all()
    assert set(routes.flat) == set(range(config["n_routed_experts"]))


@on(GPU)
@pytest.mark.parametrize("name", ["glm5", "glm52"])
def test_the_cache_comes_back_from_the_host(start, name):
    """Without the indexer's keys, the second answer would attend to other tokens."""
    options = "--kv-offloading-size", 0.25, "--num-gpu-blocks-override", 20
    with start(path_of(name), *options) as running:
        complete(running)
        (kept,) = complete(running)
        for first in (210, 220, 230):
            complete(running, list(range(first, first + 450)) * 2)
        (restored,) = complete(running)
        assert running.metric("external_prefix_cache_hits_total") > 100
        assert logprobs(restored) == pytest.approx(logprobs(kept), abs=1e-3)


@on(GPU)
def test_a_connector_hands_a_prefill_to_another_server(start, tmp_path):
    path = ordinary.convert("qwen3", tmp_path / "m.gguf")
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    options = "--max-model-len", 512, "--kv-transfer-config", json.dumps(connector)
    options += ("--enforce-eager",)
    with start(path, *options) as running:
        (computed,) = complete(running, max_tokens=1)
    with start(path, *options) as running:
        (received,) = complete(running, max_tokens=1)
        assert running.metric("external_prefix_cache_hits_total") > 100
    assert logprobs(received) == pytest.approx(logprobs(computed), abs=0.05)
