# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused MoE block beside plain torch, on random weights of a layer's shapes."""

import functools
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm.kernels.common.backend_status import KernelGroup
from vllm.kernels.common.self_check import KernelMismatch
from vllm.kernels.fused.moe import (
    Activation,
    Mlp,
    MoeWeights,
    Router,
    Routes,
    RoutingConfig,
    fused_add_norm_moe,
)
from vllm.kernels.fused.reference import (
    GemmInput,
    Stage,
    add_residual,
    apply_rms_norm,
    copy_to_host,
    delay_stream,
    make_int8_stage,
)
from vllm.kernels.fused.samples import Drawn, get_packed_shape
from vllm.kernels.fused.self_check import TOKENS, check_stages
from vllm.kernels.gguf.cuda_plan import is_quantized
from vllm.kernels.gguf.samples import Shape
from vllm.kernels.layer import reference as layer
from vllm.kernels.layer.cpu import Routing

_DISTINCT_EXPERTS = 3
_LOGIT_NOISE = 2e-3  # what an input's last bit can change
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class MoeShape(NamedTuple):
    shared: tuple[Shape, ...] = ()
    """Gate, up and down, as is `routed`. Or empty."""
    routed: tuple[Shape, ...] = ()
    num_experts: int = 0
    num_local_experts: int = 0
    routing: RoutingConfig | None = None
    has_bias: bool = True
    activation: Activation = Activation()
    has_factors: bool = False
    hidden_size: int = 0
    """Only needed without either MLP."""

    @classmethod
    def from_weights(cls, weights: MoeWeights) -> "MoeShape":
        shared, routed = (
            tuple(map(get_packed_shape, mlp or ()))
            for mlp in (weights.shared, weights.routed)
        )
        matrices = *(weights.shared or ()), *(weights.routed or ())
        has_factors = any(matrix.factors is not None for matrix in matrices)
        shape = cls(
            shared, routed, activation=weights.activation, has_factors=has_factors
        )
        num_local = len(weights.routed.gate.data) if weights.routed else 0
        if not weights.router:  # the caller routes, so any routing tests the experts
            routing = RoutingConfig(min(2, num_local)) if num_local else None
            return shape._replace(
                num_experts=num_local, num_local_experts=num_local, routing=routing
            )
        weight, bias, config, expert_map = weights.router
        sizes = [len(t) for t in (weight, bias, expert_map) if t is not None]
        num_experts = max([*sizes, num_local]) or config.top_k * config.num_groups
        if not (shared or routed):
            hosted = weights.hosted.mailbox.described.x.width if weights.hosted else 32
            shape = shape._replace(hidden_size=hosted)
        return shape._replace(
            num_experts=num_experts,
            num_local_experts=num_local or num_experts,
            routing=config,
            has_bias=bias is not None,
        )

    def get_hidden_size(self) -> int:
        mlp = self.shared or self.routed
        return mlp[0].columns if mlp else self.hidden_size

    def draw(self, drawn: Drawn) -> MoeWeights:
        """Random weights. Only `_DISTINCT_EXPERTS` differ, for a fast reference."""

        def draw_mlp(shapes: tuple[Shape, ...], *stack: int) -> Mlp | None:
            matrices = [
                drawn.weight(shape, *stack, has_factors=self.has_factors)
                for shape in shapes
            ]
            return Mlp(*matrices) if shapes else None

        weights = MoeWeights(
            routed=draw_mlp(self.routed, self.num_local_experts, _DISTINCT_EXPERTS),
            shared=draw_mlp(self.shared),
            shared_scale=0.4,
            activation=self.activation,
        )
        if not self.routing:
            return weights
        bias = (0.1 * torch.randn(self.num_experts)).to(drawn.device)
        expert_map = torch.randperm(self.num_experts).int()
        expert_map[expert_map >= self.num_local_experts] = -1
        is_sharded = self.num_local_experts < self.num_experts
        router = Router(
            drawn.weight((self.num_experts, self.get_hidden_size())),
            bias if self.has_bias else None,
            self.routing,
            expert_map.to(drawn.device) if is_sharded else None,
        )
        return weights._replace(router=router)


def _check_mlp(
    drawn: Drawn,
    x: GemmInput,
    mlp: Mlp,
    activation: Activation,
    quantized: Iterator[torch.Tensor],
    ids: torch.Tensor | None = None,
) -> Generator[Stage, None, torch.Tensor]:
    """Returns the expected output: a row for each token, or with `ids` each route."""
    gate, up = (drawn.times(x.get_for(weight), weight) for weight in mlp[:2])
    gate, up = (
        gate.clamp(max=activation.limit),
        up.clamp(-activation.limit, activation.limit),
    )
    hidden = _ACTIVATIONS[activation.name](gate) * up
    if ids is not None:
        experts, routes = ids.flatten() % _DISTINCT_EXPERTS, torch.arange(ids.numel())
        hidden = hidden[experts, routes // ids.shape[1]]
    down_input = hidden.to(drawn.dtype).float()
    if is_quantized(mlp.down):
        _, down_input, expected = make_int8_stage("", next(quantized).cpu(), hidden)
        if ids is not None:  # a route without an expert holds any values
            is_absent = ids.view(-1, 1) < 0
            down_input = down_input.masked_fill(is_absent, 0)
            expected = expected.masked_fill(is_absent, 0)
        yield Stage("activation", down_input, expected)
    output = drawn.times(down_input, mlp.down)
    return output if ids is None else output[experts, routes]


def check_routes(logits: torch.Tensor, router: Router, actual: Routes) -> None:
    """Each token must get the routes that slightly different logits would give it."""
    bias, expert_map = copy_to_host(router.bias), copy_to_host(router.expert_map)
    config = router.config
    routing = Routing(
        top_k=config.top_k,
        groups=config.num_groups,
        groups_used=config.topk_groups,
        renormalize=config.renormalize,
        scale=config.scale,
    )

    def scatter_weights(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        table = weights.new_zeros(len(ids), logits.shape[1] + 1)
        return table.scatter_add(1, ids.long() + 1, weights)

    actual_table = scatter_weights(*actual)
    matches = torch.zeros(len(logits), dtype=torch.bool)
    for attempt in range(32):
        noisy = logits + (_LOGIT_NOISE * torch.randn_like(logits) if attempt else 0)
        scores = layer.SCORING_FUNCTIONS[config.scoring_func](noisy)
        weights, ids = layer.select_experts(scores, bias, routing)
        ids = ids if expert_map is None else expert_map[ids]
        expected = scatter_weights(ids, weights)
        matches |= torch.isclose(actual_table, expected, rtol=0.01, atol=0).all(1)
        if matches.all():
            return
    raise KernelMismatch("router chose other experts than its reference")


def generate_stages(
    shape: MoeShape,
    dtype: torch.dtype,
    device: torch.device,
    batches: tuple[int, ...] = TOKENS,
) -> Iterator[Stage]:
    """Each stage starts from the kernels' result of the one before. Otherwise, ties in
    int8 rounding and in routing would blur any fault.
    """
    weights = shape.draw(drawn := Drawn(dtype, device))
    norm = drawn.norm(shape.get_hidden_size())
    for num_tokens in batches:
        stream = drawn.stream(num_tokens, shape.get_hidden_size())
        prefetched = weights.list_prefetch_weights()
        delay_stream(device)
        actual = copy_to_host(
            fused_add_norm_moe(stream, norm, weights, None, prefetched)
        )
        residual = add_residual(stream)
        yield Stage("residual", actual.stream.residual, residual)
        normed, quantized = apply_rms_norm(residual, norm), iter(actual.quantized)
        consumers = *(weights.shared or ())[:2], *(weights.routed or ())[:2]
        x = GemmInput(None, normed.to(dtype).float())
        if any(map(is_quantized, consumers)):
            yield (stage := make_int8_stage("norm", next(quantized), normed))
            x = x._replace(quantized=stage.actual)
        if weights.router:
            assert weights.router.weight is not None
            logits = drawn.times(x.unquantized, weights.router.weight)
            check_routes(logits, weights.router, actual.routes)
        expected, options = torch.zeros(normed.shape), (weights.activation, quantized)
        if weights.shared:
            output = yield from _check_mlp(drawn, x, weights.shared, *options)
            expected += weights.shared_scale * output
        if weights.routed:
            ids, scales = actual.routes
            output = yield from _check_mlp(drawn, x, weights.routed, *options, ids)
            output = output.unflatten(0, ids.shape) * (scales * (ids >= 0))[..., None]
            expected += output.sum(1)
        yield Stage("output", actual.stream.update, expected)


@functools.cache
def run_moe_self_test(
    shape: MoeShape,
    dtype: torch.dtype,
    device: torch.device,
    batches: tuple[int, ...] = TOKENS,
) -> bool:
    """Returns whether it passes. A failure disables the fused MoE block."""
    stages = generate_stages(shape, dtype, device, batches)
    return check_stages(stages, KernelGroup.FUSED_MOE)
