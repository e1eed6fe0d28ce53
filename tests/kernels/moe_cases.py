# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused MoE block against its reference. test_cuda.py runs these in a process."""

import pytest
import torch

from tests.kernels.cuda_cases import as_on_a_gpu  # noqa: F401
from tests.kernels.fused_cases import (  # noqa: F401
    DEVICE,
    LIMIT,
    check,
    inject_fault,
    stale_memory,
)
from vllm.kernels.common import cuda_library, tuning
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.self_check import compare
from vllm.kernels.fused.moe import (
    Activation,
    Routes,
    RoutingConfig,
    fused_add_norm_moe,
    fused_moe,
)
from vllm.kernels.fused.moe_self_test import (
    MoeShape,
    check_routes,
    generate_stages,
    run_moe_self_test,
)
from vllm.kernels.fused.samples import Drawn
from vllm.kernels.gguf import ops
from vllm.kernels.gguf.cuda_plan import L2_PREFETCH_NEXT
from vllm.kernels.gguf.samples import Shape

BF16, F16 = torch.bfloat16, torch.float16
SIGMOID_TOP_3 = RoutingConfig(3, 1, 1, "sigmoid", True, 2.5)


def make_mlp_shape(hidden_size, width, *formats):
    sizes = (width, hidden_size), (width, hidden_size), (hidden_size, width)
    return tuple(Shape.of(f, *size) for f, size in zip(formats, sizes, strict=True))


def make_moe_shape(num_experts=20, routing=SIGMOID_TOP_3, **fields):
    shared = make_mlp_shape(256, 64, *["Q8_0"] * 3)
    routed = make_mlp_shape(256, 32, "Q4_K", "Q2_K", "Q5_1")
    shape = MoeShape(
        shared, routed, num_experts, num_experts, routing, has_factors=True
    )
    return shape._replace(**fields)


SHAPES = {
    "default": make_moe_shape(),
    "expert_parallel": make_moe_shape(num_local_experts=7),
    "groups": make_moe_shape(64, RoutingConfig(6, 8, 3, "sigmoid", True)),
    "softmax_groups": make_moe_shape(
        60, RoutingConfig(4, 5, 2, scale=16.0), has_bias=False
    ),
    "512_experts": make_moe_shape(
        512, RoutingConfig(2, renormalize=True), has_bias=False
    ),
    "sqrtsoftplus_clamp": make_moe_shape(
        routing=RoutingConfig(6, 1, 1, "sqrtsoftplus", True, 1.5),
        activation=Activation("silu", 0.3),
    ),
    "gelu": make_moe_shape(activation=Activation("gelu")),
    "gelu_tanh": make_moe_shape(activation=Activation("gelu_tanh")),
    "no_shared_expert": make_moe_shape(shared=()),
    "fp8_experts": make_moe_shape(routed=make_mlp_shape(256, 64, *["F8_E4M3"] * 3)),
    "16_bit_weights": make_moe_shape(
        routed=make_mlp_shape(256, 160, "BF16", "BF16", "F16"),
        shared=make_mlp_shape(256, 96, "F16", "Q8_0", "BF16"),
    ),
    "gate_with_more_steps_than_up": make_moe_shape(
        routed=make_mlp_shape(256, 32, "BF16", "Q8_0", "Q8_0")
    ),
    "dense_mlp": MoeShape(
        make_mlp_shape(256, 256, "Q5_K", "Q4_K", "Q6_K"), has_factors=True
    ),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_fused_moe_matches_reference(shape):
    check(generate_stages(shape, BF16, DEVICE, (1, 19)))
    check(generate_stages(shape, F16, DEVICE, (3,)))


def test_fused_moe_at_glm_5_shape_matches_reference():
    shared = make_mlp_shape(6144, 256, *["Q8_0"] * 3)
    routed = make_mlp_shape(6144, 256, "Q4_K", "Q4_K", "Q5_K")
    on_gpu = DEVICE.type == "cuda"
    routing = SIGMOID_TOP_3._replace(top_k=8)
    shape = MoeShape(shared, routed, 256, 256 if on_gpu else 12, routing)
    check(generate_stages(shape, BF16, DEVICE, (1, 3, 32, 512) if on_gpu else (2,)))


def test_fused_moe_with_tp_6_widths_matches_reference():
    """The shared expert is padded to 11 chunks, and the routed ones have two blocks."""
    shared = make_mlp_shape(256, 352, *["Q8_0"] * 3)
    routed = make_mlp_shape(256, 512, "Q4_K", "Q4_K", "Q5_K")
    check(
        generate_stages(
            MoeShape(shared, routed, 8, 8, SIGMOID_TOP_3), BF16, DEVICE, (2,)
        )
    )


def test_fused_moe_at_max_batch_size_matches_reference():
    batches = (cuda_library.MAX_DECODE_TOKENS,)
    check(generate_stages(make_moe_shape(5), BF16, DEVICE, batches))


def test_fused_moe_with_l2_prefetch_matches_reference():
    with tuning.trying({L2_PREFETCH_NEXT: True}):
        check(generate_stages(make_moe_shape(), BF16, DEVICE, (1, 3)))


@pytest.mark.parametrize("logits_dtype", [torch.float32, BF16, F16])
def test_fused_moe_with_router_logits_equals_their_routes(logits_dtype):
    weights = make_moe_shape().draw(drawn := Drawn(BF16, DEVICE))
    x = drawn.stream(11, 256).update
    logits = torch.randn(11, 20).to(logits_dtype)
    scores = logits.float().sigmoid()
    ids = (scores + weights.router.bias.cpu()).topk(3).indices
    scores = scores.gather(1, ids)
    routes = Routes(ids.int(), 2.5 * scores / scores.sum(1, keepdim=True))
    check_routes(logits.float(), weights.router, routes)
    weights = weights._replace(router=weights.router._replace(weight=None))
    actual = fused_moe(x, weights, router_logits=logits.to(DEVICE))
    routes = Routes(*(tensor.to(DEVICE) for tensor in routes))
    compare("output", actual, fused_moe(x, weights, routes=routes).cpu(), LIMIT)


def test_fused_moe_with_given_routes_equals_the_moe_operation():
    weights = make_moe_shape().draw(drawn := Drawn(BF16, DEVICE))
    x = drawn.stream(11, 256).update
    routes = Routes(
        torch.stack([torch.randperm(20)[:3] for _ in x]).int().to(DEVICE),
        torch.rand(11, 3).to(DEVICE),
    )
    actual = fused_moe(x, weights._replace(shared=None), routes=routes)
    assert torch.equal(actual, ops.moe(x, *weights.routed, *routes))


def test_fused_moe_gives_padding_no_experts_and_nan_valid_ones():
    weights = make_moe_shape().draw(drawn := Drawn(BF16, DEVICE))
    stream = drawn.stream(3, 256)
    stream.update[2, 5] = torch.nan
    is_padding = torch.tensor([False, True, False], device=DEVICE)
    result = fused_add_norm_moe(stream, drawn.norm(256), weights, is_padding)
    output, ids = result.stream.update, result.routes.ids
    assert ids[1].tolist() == [-1] * 3 and output[:2].isfinite().all()
    assert len(set(ids[2].tolist()) & set(range(20))) == 3 and output[2].isnan().all()


def test_fused_moe_result_does_not_depend_on_grouping():
    """Each expert has several groups, whose members change with the tokens' order."""
    weights = make_moe_shape(4).draw(drawn := Drawn(BF16, DEVICE))
    x, order = drawn.stream(27, 256).update, torch.randperm(27).to(DEVICE)
    expected = fused_moe(x, weights)
    assert torch.equal(fused_moe(x, weights), expected)
    assert torch.equal(fused_moe(x[order], weights), expected[order])


FAULTS = {
    "add_norm": lambda params: setattr(params, "eps", 9.0),
    "gemm_8_Q8_0": lambda params: setattr(params.parts[0], "scale", 1.5),
    "gemm_32_Q8_0": lambda params: setattr(params.activation, "limit", 0.1),
    "moe_route": lambda params: setattr(params.topk, "bias", None),
    "moe_gemm_Q2_K": lambda params: setattr(params.weights[0], "factors", None),
    "moe_gemm_Q5_1": lambda params: setattr(params, "addend", None),
    None: None,
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_self_test_detects_a_fault_in_each_kernel(monkeypatch, kernel):
    inject_fault(monkeypatch, kernel, FAULTS[kernel])
    passes = run_moe_self_test.__wrapped__(make_moe_shape(), BF16, DEVICE)
    assert passes == (kernel is None)
    assert list(STATUS.disabled) == ([] if passes else [KernelGroup.FUSED_MOE])
