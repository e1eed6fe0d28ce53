# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Experts in host memory, on faked cards. test_sleep.py has them in the quick suite."""

import re
import subprocess
import urllib.error

import numpy as np
import pytest

from tests.engine import test_mtp
from tests.engine.rehearsal.backends import uses_fused_layer
from tests.engine.rehearsal.conftest import REHEARSE, SITE
from tests.engine.rehearsal.test_planted_faults import ENV, PLANTED, UNCOMPILED
from tests.engine.rehearsal.test_served import check_in_graphs  # noqa: F401
from tests.engine.test_architectures import OPTIONS, TP2, compare, scored, scores_of
from tests.engine.test_parallel import DCP, DP, EP, MTP, PP, TP
from tests.models import EXAMPLE, FORKED, NAMES, metadata_of, path_of, values_of
from tests.recast import write_recast
from tools.check.rehearsal.kernels import SWITCH
from tools.check.server import LOOPBACK

pytestmark = pytest.mark.slow

UPLOADED = "A large batch takes its experts on the GPU"
# Graphs go up to 16 tokens, so they lie on both sides of it, and prompts beyond them.
THRESHOLD = "--cpu-moe-upload-tokens", 12


@pytest.mark.parametrize(
    "name, options",
    [
        *((name, "--cpu-moe") for name in NAMES),
        *((name, f"--n-cpu-moe 3 {TP} 2") for name in NAMES),
        ("glm5", "--cpu-moe --dtype float16 --cpu-offload-gb 0.001"),
        ("glm5", f"--cpu-moe {TP} 2 {DCP} 2 {MTP}=2 --cpu-moe-threads 8"),
        ("glm52", f"--n-cpu-moe 3 {PP} 2 {TP} 2 {EP}"),
        ("glm5", f"--cpu-moe {DP} 2 {EP}"),
    ],
)
def test_a_fixture(rehearse, check_in_graphs, name, options):  # noqa: F811
    with rehearse(path_of(name), *options.split(), *THRESHOLD) as server:
        check_in_graphs(server, name)
        assert "CUDA graphs (PIECEWISE)" in server.log() and UPLOADED in server.log()


@pytest.mark.parametrize("options", ["--cpu-moe", f"--n-cpu-moe 2 {TP} 2 {MTP}=2"])
def test_the_fused_layer(rehearse, check_in_graphs, options):  # noqa: F811
    options = *options.split(), *THRESHOLD
    with rehearse(path_of("glm5"), *options, **{SWITCH: "1"}) as server:
        check_in_graphs(server, "glm5")
        assert uses_fused_layer(server) and UPLOADED in server.log()


def test_the_host_alone_takes_any_batch(rehearse, check_in_graphs):  # noqa: F811
    options = "--cpu-moe", "--cpu-moe-upload-tokens", 10_000
    with rehearse(path_of("glm5"), *options) as server:
        check_in_graphs(server, "glm5")
        assert UPLOADED not in server.log()


def test_ranks_agree_on_a_measured_threshold(rehearse, check_parity):
    with rehearse(path_of("glm5"), "--cpu-moe", TP, 2, *UNCOMPILED) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", "--together")
        found = re.findall(r"uploaded from (\d+) tokens on, as measured", server.log())
        assert len(found) == 2 and len(set(found)) == 1


def test_the_mtp_layers_drafts_are_accepted(rehearse):
    """It shares the main model's threads, so only one line tells of them."""
    options = "--cpu-moe", *THRESHOLD, *f"{MTP}=2 --max-model-len 256".split()
    with rehearse(EXAMPLE, *options) as server:
        server.wait_until_ready()
        for question, answer in test_mtp.ANSWERS.items():
            assert test_mtp.ask(server, question, temperature=0) == answer
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert accepted > server.metric("spec_decode_num_drafts_total") / 2
        assert server.log().count("are in host memory") == 1


def test_a_dead_host_thread_ends_the_server_with_its_cause(rehearse):
    options = "--cpu-moe", *THRESHOLD, "--worker-cls", f"{PLANTED}.DyingHost"
    env = ENV | {"VLLM_SERVER_DEV_MODE": "1"}
    with rehearse(path_of("glm5"), *options, *UNCOMPILED, **env) as server:
        server.wait_until_ready()
        assert server.post("/v1/completions", prompt=[1], max_tokens=3)["choices"]
        server.open("/collective_rpc", method="end_host_threads").close()
        with pytest.raises(urllib.error.HTTPError):
            server.post("/v1/completions", prompt=[1], max_tokens=3)
        assert server.process.wait(120) != 0
        assert "failed, or did not answer" in server.log()


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ4_NL", "NVFP4", "F8_E4M3"])
def test_a_type_on_two_nodes_gives_what_it_gives_on_the_gpu(tmp_path, name):
    """Through `vllm.LLM`. All but the first have blocks for both, and factors too."""
    write_recast(
        path := tmp_path / "m.gguf", metadata_of("glm5"), values_of("glm5"), name
    )
    plain = {"model": str(path), "enforce_eager": True} | OPTIONS
    hosted = {"cpu_moe": True, "cpu_moe_upload_tokens": 12}
    hosted["worker_cls"] = f"{PLANTED}.TwoNodes"
    env = {"PYTHONPATH": f"{SITE['PYTHONPATH']}:{ENV['PYTHONPATH']}"}
    ours, theirs = (
        np.concatenate([steps[: len(ids) - 9] for ids, steps in sequences])
        for sequences in scores_of({"host": plain | hosted, "gpu": plain}, env).values()
    )
    # Only the order of float32 sums differs, but that can tip a rounding to a byte.
    assert np.median(np.abs(ours - theirs)) < 1e-3


def test_a_model_with_ordinary_attention(tmp_path):
    options = {"dtype": "float16", "cpu_moe": True, "cpu_moe_upload_tokens": 12} | TP2
    results = scored(tmp_path, {"qwen3moe": options}, env=SITE)
    compare("qwen3moe", results["qwen3moe"], 0.05)


def test_the_benchmark_takes_auto_and_dummy_weights(monkeypatch):
    for name, value in (FORKED | LOOPBACK).items():
        monkeypatch.setenv(name, value)
    command = [REHEARSE, "bench", "throughput", "--model", path_of("glm5")]
    command += ["--n-cpu-moe", "auto", "--load-format", "dummy", "--enforce-eager"]
    command += ["--input-len=8", "--output-len=2", "--num-prompts=2"]
    command += ["--max-model-len=2048", "--max-num-seqs=2"]
    # `auto` finds no room in so little of a card.
    command += ["--gpu-memory-utilization", "0.01"]
    result = subprocess.run(command, capture_output=True, text=True)
    log = result.stdout + result.stderr
    assert result.returncode == 0, log[-6000:]
    assert "of 2 layers are in host memory" in log and "Throughput: " in log
