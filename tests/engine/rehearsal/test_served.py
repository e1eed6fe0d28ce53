# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fixtures, through upstream's CUDA worker, compiler and graphs on faked cards."""

import re

import gguf
import numpy as np
import pytest

from benchmarks.kernels import cases
from tests.engine.rehearsal import allocations
from tests.engine.rehearsal.backends import get_backend_names, uses_fused_layer
from tests.engine.test_parallel import DP, EP, MTP, PP, TP, slow, users_command
from tests.models import NAMES, ROOT, path_of, raw_tensors, rewrite, values_of
from tools.check import compile_kernels
from tools.check.gpu_kit.jobs import late_compilations
from tools.check.rehearsal.kernels import SWITCH

F16 = gguf.GGMLQuantizationType.F16
OFFLOAD = "--cpu-offload-gb 0.003"


@pytest.fixture
def check_in_graphs(check_parity):
    def check(server, name, *options):
        server.wait_until_ready()
        check_parity(server, name, *(options or ["--together"]))
        for step in ("torch.compile took", "CUDA graphs (FULL)"):
            assert step in server.log()
        assert get_backend_names(server)

    return check


def test_the_gpus_own_kernels_and_launchers(rehearse, check_in_graphs):
    sizes = "--max-num-seqs", 1, "--max-num-batched-tokens", 64
    env = allocations.ENV | {SWITCH: "1"}
    with rehearse(path_of("glm5"), *sizes, *allocations.OPTIONS, **env) as server:
        check_in_graphs(server, "glm5", "--prompts", "medium", "--tokens", "8")
        assert get_backend_names(server) == {"cuda", "cuda_fused", "triton"}
        assert uses_fused_layer(server)
        assert "CUDA graphs (PIECEWISE)" not in server.log()  # mixed batches are fused
        assert not late_compilations(server.log())
        # The compile checks and the benchmarks must take the blocks that serve.
        block = int(re.search(r'\bblock_size="(\d+)"', server.get("/metrics"))[1])
        assert block == compile_kernels.BLOCK == cases.BLOCK
        allocations.check_against_plan(server, path_of("glm5"), *sizes)


@pytest.mark.parametrize(
    "name, options",
    [
        *(slow(name, "") for name in NAMES),
        slow("glm5", "--dtype float16 --kv-cache-dtype fp8"),
        slow("glm5", "--enforce-eager"),
        slow("deepseek_v3", "--enforce-eager"),  # YaRN's table is then float32
        slow("glm5", f"{TP} 2 {MTP}=2"),
        slow("glm5", f"{TP} 3 {MTP}=2 --kv-cache-dtype fp8"),
        slow("glm52", f"{PP} 2 {TP} 2 {EP}"),
    ],
)
def test_a_fixture_on_the_gpus_own_kernels(rehearse, check_parity, name, options):
    with rehearse(path_of(name), *options.split(), **{SWITCH: "1"}) as server:
        server.wait_until_ready()
        check_parity(server, name, "--together")
        assert uses_fused_layer(server)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_with_the_default_sizes(rehearse, check_in_graphs, name):
    with rehearse(path_of(name), "--max-model-len", 1024, small=False) as server:
        check_in_graphs(server, name)
        assert "CUDA graphs (PIECEWISE)" in server.log()


@pytest.mark.parametrize(
    "name, layout",
    [
        slow("glm52", f"{TP} 2 {EP}"),
        slow("glm5_topk128", f"{TP} 2"),
        slow("glm52", f"{PP} 2"),  # the second stage reuses a top-k
        slow("glm52", f"{PP} 2 {TP} 2 {EP}"),
        slow("glm5", "-cc.use_inductor_graph_partition=true --kv-cache-dtype fp8"),
        slow("glm5", f"{DP} 2"),
        slow("glm5", f"{DP} 2 {EP}"),
        slow("glm5", f"{DP} 2 {TP} 2 {EP}"),  # each rank routes a share of the tokens
        slow("glm5", f"{TP} 2 -sc.method=mtp -sc.num_speculative_tokens=1"),
        slow("glm5", f"{PP} 2 -sc.method=mtp -sc.num_speculative_tokens=1"),
        slow("glm5", f"{PP} 2 {MTP}=3"),
        slow("glm5", f"{TP} 6 {EP}"),
    ],
)
def test_a_layout(rehearse, check_in_graphs, name, layout):
    with rehearse(path_of(name), *layout.split()) as server:
        check_in_graphs(server, name)


@pytest.mark.slow
def test_the_users_command_line(rehearse, check_in_graphs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rehearse(*users_command(tmp_path), small=False) as server:
        check_in_graphs(server, "glm5")


@pytest.mark.slow
def test_offloaded_weights_and_dense_heads_of_any_size(rehearse, check_in_graphs):
    with rehearse(path_of("deepseek_v2_lite"), *OFFLOAD.split()) as server:
        check_in_graphs(server, "deepseek_v2_lite")
        assert "CUDA graphs (PIECEWISE)" in server.log()
        assert "CPU offloaded" in server.log()
        assert "GENERIC_MLA serves it, with a slower prefill" in server.log()


def with_published_heads(target, has_mtp_layer=False):
    """deepseek_v3 with zeros that widen its heads to 128, which changes no logprob."""

    def padded(tensor, axis, before, more):
        parts = np.split(tensor, [before], axis)
        zeros = np.zeros_like(np.take(tensor, range(more), axis))
        return np.concatenate([parts[0], zeros, parts[1]], axis)

    tensors = {}
    for name, tensor in values_of("deepseek_v3").items():
        if "attn_q_b" in name:  # a wider head has a smaller scale
            heads = padded(tensor.reshape(4, 160, -1), 1, 96, 32) * (192 / 160) ** 0.5
            tensors[name] = heads.reshape(4 * 192, -1)
        elif "attn_k_b" in name:
            tensors[name] = padded(tensor, 2, 96, 32)
        elif "attn_v_b" in name:
            tensors[name] = padded(tensor, 1, 64, 64)
        elif "attn_output" in name:
            tensors[name] = padded(tensor.reshape(-1, 4, 64), 2, 64, 64).reshape(
                -1, 512
            )
    sizes = {"key_length_mla": 192, "value_length_mla": 128}
    keys = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    halves = {name: (t.astype(np.float16), F16) for name, t in tensors.items()}
    tensors = raw_tensors("deepseek_v3") | halves
    if has_mtp_layer:  # a copy of the last layer
        keys |= {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
        last = {name: t for name, t in tensors.items() if name.startswith("blk.2.")}
        tensors |= {name.replace("blk.2", "blk.3"): t for name, t in last.items()}
        for name in ("enorm", "hnorm", "shared_head_norm"):
            tensors[f"blk.3.nextn.{name}.weight"] = np.ones(256)
        tensors["blk.3.nextn.eh_proj.weight"] = np.eye(256, 512)
    return rewrite("deepseek_v3", target, keys, tensors)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_dense_mla_on_upstreams_backend(rehearse, check_in_graphs, tmp_path, ranks):
    with rehearse(with_published_heads(tmp_path / "wide.gguf"), TP, ranks) as server:
        check_in_graphs(server, "deepseek_v3")
        assert "TRITON_MLA" in server.log() and "GENERIC_MLA" not in server.log()


@pytest.mark.slow
def test_a_load_may_outlast_the_api_servers_timeout(rehearse):
    worker = "--worker-cls", "tests.engine.rehearsal.planted.SlowDisk"  # takes 100 s
    env = {"PYTHONPATH": str(ROOT), "VLLM_ENGINE_READY_TIMEOUT_S": "90"}
    with rehearse(path_of("glm5"), DP, 2, "--enforce-eager", *worker, **env) as server:
        server.wait_until_ready()
        assert server.post("/v1/completions", prompt=[1], max_tokens=1)["choices"]
