# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Embeddings, through `vllm.LLM` and the server, against transformers."""

import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests import ordinary
from tests.engine.rehearsal.conftest import SITE
from tests.models import (
    FIXTURES,
    FORKED,
    ROOT,
    import_model_classes,
    metadata_of,
    path_of,
    values_of,
)
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.gguf import GGUFError

TEXTS = ["The first text is longer than one step's 48 tokens. " * 3, "a", "Third, 3."]
EOS = metadata_of("glm5")["tokenizer.ggml.eos_token_id"]
MEAN, CLS, LAST = 1, 2, 3
POOLERS = {MEAN: lambda x: x.mean(0), CLS: lambda x: x[0], LAST: lambda x: x[-1]}


class Case(NamedTuple):
    model: str
    stated: int | None
    options: dict = {}
    adds_eos: bool = False
    is_causal: bool = True
    pooling: int | None = None
    """If it is not what the file states."""

    def file(self, path):
        prefix = ordinary.MODELS[self.model][0]
        keys = {
            f"{prefix}.pooling_type": self.stated,
            f"{prefix}.attention.causal": self.is_causal,
            "tokenizer.ggml.add_eos_token": self.adds_eos,
        }
        return ordinary.convert(self.model, path, keys)

    @torch.no_grad()
    def check(self, results, tolerance=1e-4):
        model = ordinary.build(self.model).model
        for _, (ids, embedding) in zip(TEXTS, results, strict=True):
            assert (ids[-1] == EOS) == self.adds_eos
            mask = None if self.is_causal else torch.zeros(1, 1, len(ids), len(ids))
            states = model(torch.tensor([ids]), mask).last_hidden_state[0]
            expected = POOLERS[self.pooling or self.stated](states)
            torch.testing.assert_close(
                torch.tensor(embedding),
                expected / expected.norm(),
                rtol=0,
                atol=tolerance,
            )


QUICK = {
    "last": Case("qwen3", LAST, {"max_num_batched_tokens": 48}, adds_eos=True),
    "mean": Case("llama3", MEAN, {"runner": "pooling"}),
    "not causal": Case("qwen2", CLS, is_causal=False),
    "unstated": Case("mixtral", None, {"convert": "embed"}, pooling=LAST),
}
SLOW = {
    "cls": Case("qwen2", CLS),
    "not causal": Case("llama-biased", MEAN, is_causal=False),
    "tp": Case("qwen3moe", MEAN, {"tensor_parallel_size": 2}),
    "pp": Case("qwen2", LAST, {"pipeline_parallel_size": 2}),
    "granite": Case("granitemoe", None, {"runner": "pooling"}, pooling=LAST),
    "glm": Case("glm4moe", LAST),
}
OPTIONS = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4}


def embedded(models, env=None, prompts=TEXTS):
    command = [sys.executable, "-m", "tests.engine.embed"]
    command.append(json.dumps([prompts, models]))
    env = os.environ | FORKED | {"TRITON_INTERPRET": "0"} | (env or {})
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return json.loads(re.search("^RESULTS (.*)", result.stdout, re.M)[1])


def check_all(cases, folder, options=OPTIONS, env=None, **limits):
    models = {
        name: {"model": str(case.file(folder / f"{name}.gguf"))}
        | options
        | case.options
        for name, case in cases.items()
    }
    for name, results in embedded(models, env).items():
        cases[name].check(results, **limits)


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_embeddings_equal_those_of_transformers(cases, tmp_path):
    check_all(cases, tmp_path)


@pytest.mark.slow
def test_on_a_rehearsed_gpu(tmp_path):
    options = OPTIONS | {"dtype": "float16"}  # FlashAttention takes no float32
    check_all({"last": QUICK["last"]}, tmp_path, options, SITE, tolerance=5e-3)


@pytest.mark.slow
def test_latent_attention_gives_the_states_behind_the_reference_logprobs():
    reference = np.load(FIXTURES / "glm52/reference.npz")
    options = {"model": str(path_of("glm52")), "runner": "pooling"} | OPTIONS
    options["pooler_config"] = {"task": "token_embed", "use_activation": False}
    prompts = [{"prompt_token_ids": reference["medium.ids"].tolist()}]
    ((_, states),) = embedded({"glm52": options}, prompts=prompts)["glm52"]
    logits = torch.tensor(states) @ torch.tensor(values_of("glm52")["output.weight"]).T
    errors = logits.log_softmax(1).numpy() - reference["medium.logprobs"]
    limits = json.loads((FIXTURES / "glm52/limits.json").read_text())
    assert abs(errors).mean() < limits["medium"]["prefill"]


@pytest.mark.slow
def test_through_the_server(serve, tmp_path):
    case = QUICK["last"]
    with serve(case.file(tmp_path / "m.gguf"), "--dtype=float32", **FORKED) as server:
        data = server.post("/v1/embeddings", input=TEXTS)["data"]
        ids = [server.post("/tokenize", prompt=text)["tokens"] for text in TEXTS]
    case.check(zip(ids, (item["embedding"] for item in data), strict=True))


def configured(case, folder, **options):
    import_model_classes()
    path = case.file(folder / "m.gguf")
    return EngineArgs(model=str(path), **options).create_engine_config().model_config


def test_flags_win_over_the_file(tmp_path):
    case = Case("qwen3", MEAN)
    assert configured(case, tmp_path, runner="generate").runner_type == "generate"
    pooler = PoolerConfig(pooling_type="LAST")
    model = configured(case, tmp_path, pooler_config=pooler)
    assert model.pooler_config.seq_pooling_type == "LAST"


@pytest.mark.parametrize(
    "case, options, cause",
    [
        (Case("qwen3", 4), {}, r"reranker \(4\) needs a classifier"),
        (Case("qwen3", None), {"convert": "classify"}, "cannot classify"),
        (Case("qwen3", None, is_causal=False), {}, "--runner pooling"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(tmp_path, case, options, cause):
    with pytest.raises(GGUFError, match=cause):
        configured(case, tmp_path, **options)
