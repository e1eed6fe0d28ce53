# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The CPU's fused norm, RoPE and router against the layers that they replace."""

import pytest
import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.kernels.common import native
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker.cpu import fused_layers


@pytest.fixture(autouse=True, params=native.supported_levels())
def each_level(request, monkeypatch):
    monkeypatch.setenv(native.SETTING, request.param)
    with set_current_vllm_config(VllmConfig()):
        yield


def assert_same(layer, upstream, *inputs, dtype):
    """Upstream's rounds between its steps, so it runs in float32."""
    narrow = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    wide = [x.float() if x.is_floating_point() else x for x in narrow]
    with torch.no_grad():
        found, expected = layer(*narrow), upstream.forward_native(layer, *wide)
    error = max(torch.finfo(dtype).eps / 2, 1e-5)
    torch.testing.assert_close(
        found, expected, rtol=error, atol=1e-5, check_dtype=False
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 77), (20, 3, 128)])
def test_norm(dtype, shape):
    norm = fused_layers.FusedRMSNorm(shape[-1], eps=0.3)
    norm.weight.data.normal_()
    x, residual = torch.randn(2, *shape[:-1], 200).to(dtype)[..., : shape[-1]]
    assert_same(norm, RMSNorm, x, dtype=dtype)
    assert_same(norm, RMSNorm, x, residual, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("heads", [(3, 24), (72,)])
def test_rope(dtype, neox, heads):
    rope = fused_layers.FusedRotaryEmbedding(24, 16, 99, 1e4, neox, torch.float32)
    inputs = torch.randint(99, (20,)), torch.randn(20, *heads), torch.randn(20, 1, 24)
    assert_same(rope, RotaryEmbedding, *inputs, dtype=dtype)


@pytest.mark.parametrize(
    "experts, top_k, groups, used, scoring, biased",
    [
        (256, 8, 1, 1, "sigmoid", True),
        (256, 8, 8, 4, "sigmoid", True),
        (160, 6, 8, 3, "softmax", False),
        (7, 7, 1, 1, "softmax", False),
    ],
)
@pytest.mark.parametrize("renormalize", [True, False])
def test_router(experts, top_k, groups, used, scoring, biased, renormalize):
    layer, logits = torch.nn.Module(), torch.randn(50, experts)
    bias = torch.randn(experts) / 5 if biased else None
    how = groups, used, renormalize, scoring, 2.5, bias
    layer.router = CPURouter(top_k, experts, True, *how)

    def by_expert():
        weights, ids = layer.router._compute_routing(logits, logits, None)
        return torch.zeros_like(logits).scatter_add(1, ids.long(), weights)

    expected = by_expert()
    fused_layers.fuse_routers(layer)
    assert type(layer.router) is fused_layers.FusedRouter
    torch.testing.assert_close(by_expert(), expected)
