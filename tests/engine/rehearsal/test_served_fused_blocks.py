# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused blocks in the engine, on the GPU simulator's emulated CUDA kernels."""

import pytest
import torch

from tests import ordinary
from tests.engine.rehearsal.backends import get_operator_records
from tests.engine.rehearsal.test_ordinary_attention import TOLERANCE
from tests.engine.rehearsal.test_served import with_published_heads
from tests.engine.test_architectures import get_logprob_errors, score_with_server
from tests.engine.test_parallel import DP, EP, MTP, TP
from tests.models import path_of, rewrite, values_of
from tools.check.rehearsal.kernels import SWITCH

pytestmark = pytest.mark.slow

FUSED = {("cuda_fused", "")}
GPU_KERNELS = {SWITCH: "1"}
PARITY_OPTIONS = "--together", "--tokens", "8"
# The last size is beyond the crossover, and so is captured in piecewise graphs.
CAPTURE_SIZES = "-cc.cudagraph_capture_sizes=[1,2,4,8,32,128,192]"


def add_rounding_noise(module, inputs, output):
    return output * (1 + 2e-3 * torch.randn_like(output))


@pytest.mark.parametrize(
    "name, options",
    [
        ("mixtral", ""),
        ("granitemoe", "--enforce-eager"),
        ("qwen3moe", f"{TP} 2 {EP}"),
        ("glm4moe", f"{TP} 2"),
    ],
)
def test_gqa_model_fused_moe_matches_transformers(rehearse, tmp_path, name, options):
    path, model = ordinary.quantize_experts(name, tmp_path / "model.gguf")
    options = f"--dtype float16 --max-model-len 256 {options}".split()
    with rehearse(path, *options, **GPU_KERNELS) as server:
        server.wait_until_ready()
        assert get_operator_records(server, "moe") == FUSED
        sequences = score_with_server(server)
    # Rounding can flip a near tie in a router. So each token must match the reference
    # in one of several runs, whose inputs differ by about the rounding error of fp16.
    errors = get_logprob_errors(model, sequences)
    for layer in model.model.layers:
        layer.post_attention_layernorm.register_forward_hook(add_rounding_noise)
    torch.manual_seed(0)
    for _ in range(32):
        errors = errors.minimum(get_logprob_errors(model, sequences))
    assert errors.max() <= TOLERANCE


def test_mixed_batches_in_full_graphs_match_reference(rehearse, check_parity):
    with rehearse(path_of("glm5"), CAPTURE_SIZES, **GPU_KERNELS) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", *PARITY_OPTIONS)
        assert get_operator_records(server, "attention") == FUSED
        assert "CUDA graphs (PIECEWISE)" in server.log()


def test_unsupported_blocks_other_layers_stay_fused(rehearse, check_parity, tmp_path):
    values = values_of("glm5")
    names = "blk.0.attn_output", "blk.1.ffn_down_exps", "blk.2.ffn_down_shexp"
    floats = {f"{name}.weight": values[f"{name}.weight"] for name in names}
    path = rewrite("glm5", tmp_path / "model.gguf", tensors=floats)
    with rehearse(path, **GPU_KERNELS) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", *PARITY_OPTIONS)
        attention, moe = (
            get_operator_records(server, op) for op in ("attention", "moe")
        )
    assert attention > FUSED
    layers = {(name, reason.rpartition(", in ")[2]) for name, reason in attention | moe}
    expected = {
        ("unfused", "layer 0"),
        ("unfused", "layer 1"),
        ("cuda_fused", "layer 2"),
    }
    assert layers == FUSED | expected


@pytest.mark.parametrize(
    "options", ["", f"{TP} 2 {MTP}=2", "-cc.cudagraph_mode=PIECEWISE"]
)
def test_dense_mla_on_upstream_backend_matches_reference(
    rehearse, check_parity, tmp_path, options
):
    path = with_published_heads(tmp_path / "model.gguf", has_mtp_layer=MTP in options)
    with rehearse(path, *options.split(), **GPU_KERNELS) as server:
        server.wait_until_ready()
        check_parity(server, "deepseek_v3", *PARITY_OPTIONS)
        assert "TRITON_MLA" in server.log() and "GENERIC_MLA" not in server.log()
        records = get_operator_records(server, "attention")
        assert records > FUSED if "PIECEWISE" in options else records == FUSED


def test_mla_disabled_fused_moe_matches_reference(rehearse, check_parity):
    env = GPU_KERNELS | {"VLLM_MLA_DISABLE": "1"}
    with rehearse(path_of("deepseek_v2_lite"), "--enforce-eager", **env) as server:
        server.wait_until_ready()
        check_parity(server, "deepseek_v2_lite", "--prompts", "medium", "--tokens", "8")
        assert get_operator_records(server, "moe") == FUSED


def test_data_parallel_decode_takes_fused_attention(rehearse, check_parity):
    with rehearse(path_of("glm5"), DP, 2, **GPU_KERNELS) as server:
        server.wait_until_ready()
        check_parity(server, "glm5", *PARITY_OPTIONS)
        assert get_operator_records(server, "attention") > FUSED
        ((backend, reason),) = get_operator_records(server, "moe")
        assert backend == "cuda_fused" and "ranks exchange tokens" in reason
