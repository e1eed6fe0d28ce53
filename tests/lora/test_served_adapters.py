# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adapters through the server: named at the start, loaded later, and faulty."""

import argparse
import json
import shutil
import subprocess
import urllib.error

import pytest
import torch

from tests.engine.rehearsal.conftest import REHEARSE
from tests.lora import adapters
from tests.models import FORKED
from tools.check.server import VLLM, serve
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.gguf import check_adapters
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.transformers_utils.gguf import GGUFError

pytestmark = pytest.mark.xdist_group("lora-server")

PROMPT = list(range(5, 105))  # more than a block of the cache
OPTIONS = "--dtype=float32", "--max-model-len=128", "--enable-lora"
ENV = FORKED | {"TRITON_INTERPRET": "0", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def server(made):
    """It has room for one adapter, so each request for another one reads its files."""
    glm = made("glm5")
    with serve(
        glm.path, *OPTIONS, "--lora-modules", f"first={glm.saved}", env=ENV
    ) as server:
        yield server
        assert "Traceback" not in server.log()


@torch.no_grad()
def assert_serves(server, name, model, tolerance=1e-3):
    request = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    request |= {"model": name, "prompt": PROMPT, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", **request)["choices"]
    ids = torch.tensor(PROMPT + choice["token_ids"])
    expected = model(ids[None]).logits[0, -5:-1].log_softmax(-1)
    expected = expected.gather(1, ids[-4:, None])[:, 0].tolist()
    found = choice["logprobs"]["token_logprobs"]
    assert found == pytest.approx(expected, abs=tolerance)


def load(server, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path)} | more
    server.open("/v1/load_lora_adapter", **body).close()


def failure(call, *arguments):
    with pytest.raises(urllib.error.HTTPError) as caught:
        call(*arguments)
    return caught.value.code, json.load(caught.value)["error"]["message"]


def test_the_base_and_an_adapter_share_no_prefix(server, made):
    for _ in range(2):
        assert_serves(server, "first", made("glm5").wrapped)
        assert_serves(server, None, made("glm5").model)
    assert server.metric("prefix_cache_hits_total") > 0


def test_a_file_that_is_overwritten_gives_its_new_answers(server, made, tmp_path):
    path = tmp_path / "lora.gguf"
    for rank in (2, 3, 5):
        wrapped = adapters.attach(made("glm5").model, rank)
        written = adapters.convert("glm5", wrapped, path).read_bytes()
        if rank == 5:
            server.open("/v1/unload_lora_adapter", lora_name="later").close()
        load(server, "later", path, load_inplace=rank == 3)
        assert_serves(server, "later", wrapped)
        assert path.read_bytes() == written


def test_a_faulty_load_fails_alone(server, made, tmp_path):
    other = adapters.convert("llama3", made("llama3").wrapped, tmp_path / "other.gguf")
    code, message = failure(load, server, "other", other)
    assert code == 400 and "other.gguf" in message and "architecture llama" in message
    code, message = failure(load, server, "other", made("llama3").saved)
    assert code == 400 and "the model that the adapter was trained on" in message
    assert failure(load, server, "other", tmp_path / "absent")[0] == 404
    assert '"other"' not in server.get("/v1/models")
    assert_serves(server, "first", made("glm5").wrapped)


def test_an_evicted_adapter_that_was_damaged_fails_alone(server, made, tmp_path):
    glm = made("glm5")
    load(server, "gone", copy := shutil.copytree(glm.saved, tmp_path / "copy"))
    assert_serves(server, "first", glm.wrapped)
    (copy / "adapter_model.safetensors").write_bytes(b"")
    code, message = failure(assert_serves, server, "gone", None)
    assert code == 400 and "Cannot load copy as the LoRA gone" in message
    assert_serves(server, "first", glm.wrapped)


def test_a_faulty_adapter_ends_the_start_before_any_weight_is_read(made):
    wrong = made("llama3").saved
    command = [VLLM, "serve", made("glm5").path, "--host", "127.0.0.1", "--enable-lora"]
    result = subprocess.run(
        [*command, "--lora-modules", f"a={wrong}"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"error: {wrong}: it changes")
    for word in ("Traceback", "EngineCore"):
        assert word not in result.stdout + result.stderr


def test_lora_modules_need_the_flag(made):
    glm = made("glm5")
    args = argparse.Namespace(**vars(AsyncEngineArgs(str(glm.path))))
    args.lora_modules = [LoRAModulePath("a", str(glm.saved))]
    with pytest.raises(GGUFError, match="Start with --enable-lora"):
        check_adapters(args)


@pytest.mark.slow
def test_room_for_kv_b_alone(made, tmp_path):
    glm = made("glm5")
    wrapped = adapters.attach(glm.model, target_modules=["kv_b_proj"])
    options = "--lora-modules", f"a={adapters.save(wrapped, tmp_path)}"
    options += "--lora-target-modules", "kv_b_proj"
    with serve(glm.path, *OPTIONS, *options, env=ENV) as server:
        assert_serves(server, "a", wrapped)


@pytest.mark.slow
def test_data_parallelism_on_rehearsed_gpus(made):
    base = made("deepseek3")
    options = "--lora-modules", f"a={base.saved}", "--dtype=float16", "--enforce-eager"
    options += "--data-parallel-size=2", "--api-server-count=1", "--max-num-seqs=4"
    with serve(base.path, *OPTIONS, *options, env=ENV, program=[REHEARSE]) as server:
        for _ in range(2):
            assert_serves(server, "a", base.wrapped, tolerance=0.03)
            assert_serves(server, None, base.model, tolerance=0.03)
