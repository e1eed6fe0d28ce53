# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Several workers, on vLLM's own executors."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from tests.models import FORKED, FP8, config_folder, path_of, rewrite
from vllm.transformers_utils.gguf.resolve import resolve_tokenizer

USERS_COMMAND = """
    --model GLM-5-UD-Q4_K_XL.gguf --hf-config-path zai-org/GLM-5
    --tokenizer zai-org/GLM-5 --tensor-parallel-size 8 --trust-remote-code
    --max-model-len 4096 --gpu-memory-utilization 0.90
"""


def users_command(folder):
    """Its arguments. What they name is written into the folder."""
    hub = config_folder(folder / "zai-org/GLM-5", "glm5", quantization_config=FP8)
    shutil.copytree(resolve_tokenizer(path_of("glm5")), hub, dirs_exist_ok=True)
    rewrite("glm5", folder / "GLM-5-UD-Q4_K_XL.gguf")
    return USERS_COMMAND.split()


def test_the_users_command_line_as_typed(serve, check_parity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve(*users_command(tmp_path), **FORKED) as server:
        check_parity(server, "glm5", "--prompts", "medium", "--tokens", "4")


TP, PP, EP = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--enable-expert-parallel",
)
DP, DCP = "--data-parallel-size", "--decode-context-parallel-size"
MTP = "-sc.method=mtp -sc.num_speculative_tokens"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name, layout",
    [
        ("glm5_topk128", f"{TP} 3"),  # this pads all sizes, and cuts K-quant blocks
        ("glm52", f"{PP} 2 {TP} 2 {EP} {DCP} 2"),  # the second stage reuses a top-k
        slow("glm52", f"{PP} 2 {TP} 2 {EP}"),
        slow("glm5_topk128", f"{TP} 2"),
        slow("glm5", f"{TP} 2"),
        slow("glm5", f"{TP} 3"),
        slow("glm5", f"{TP} 4"),
        slow("glm5", f"{TP} 8"),
        slow("glm5", f"{TP} 2 {EP}"),
        slow("glm5", f"{PP} 2"),
        slow("glm52", f"{PP} 2"),
        slow("glm52", f"{PP} 4"),
        slow("deepseek_v2_lite", f"{TP} 4"),
        slow("deepseek_v3", f"{TP} 2 {EP}"),
        slow("glm5", f"{TP} 6"),  # two ranks have only spare heads
        slow("deepseek_v2_lite", f"{TP} 3"),
        slow("deepseek_v32", f"{TP} 3 {EP}"),
        slow("glm5", f"{DP} 2 {EP}"),
        slow("deepseek_v3", f"{DP} 2"),
        slow("glm5", f"{DP} 2 {TP} 2 {EP}"),
        slow("glm52", f"{DP} 2 {PP} 2 {EP}"),
        # Here upstream's own layers would exchange sequence-parallel rows.
        slow("glm52", f"{DP} 2 {PP} 2 {TP} 2 {EP}"),
        slow("glm5", f"{DP} 2 {EP} {MTP}=1"),
    ],
)
def test_parity(serve, check_parity, name, layout):
    with serve(
        path_of(name), "--max-model-len", 1024, *layout.split(), **FORKED
    ) as server:
        check_parity(server, name, "--together", "--tokens", "12")
        assert torch.cuda.is_available() or "must use the `spawn`" not in server.log()


@pytest.fixture
def two_ray_nodes(monkeypatch):
    with (
        tempfile.TemporaryDirectory(prefix="ray") as home,
        monkeypatch.context() as patch,
    ):
        # Without this file, Ray asks cloud metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on loopback
        patch.setenv("OMP_NUM_THREADS", "1")
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(
                    num_gpus=1, node_ip_address="127.0.0.1", include_dashboard=False
                )
            yield cluster.address
        finally:
            cluster.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, PP])
def test_ray_with_two_nodes(serve, check_parity, two_ray_nodes, layout):
    options = (
        "--max-model-len",
        1024,
        layout,
        2,
        "--distributed-executor-backend",
        "ray",
    )
    with serve(path_of("glm52"), *options, RAY_ADDRESS=two_ray_nodes) as server:
        check_parity(server, "glm52", "--together", "--tokens", "12")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="offloading needs a GPU")
def test_packed_weights_offloaded_to_the_host(serve, check_parity):
    with serve(
        path_of("glm5"), "--max-model-len", 1024, "--cpu-offload-gb", 0.003
    ) as server:
        check_parity(server, "glm5")
