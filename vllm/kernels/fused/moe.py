# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused MoE block: router, routed experts and shared expert, each optional.

`vllm.kernels.gguf.cuda_moe` lists its launches. A dense MLP is a shared expert alone.
With experts on the host, two more launches enclose the shared expert's down.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.common import cuda_library
from vllm.kernels.fused.stream import RmsNorm, Stream, enter, is_readable
from vllm.kernels.gguf import cuda_moe
from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_gemm import GemmPart, add_gemm, add_norm
from vllm.kernels.gguf.cuda_moe import Activation, Mlp, Router, Routes, RoutingConfig
from vllm.kernels.gguf.cuda_plan import Plan, Weight
from vllm.kernels.gguf.hand_over import Hosted

__all__ = [
    "Activation",
    "Mlp",
    "MoeOutput",
    "MoeWeights",
    "Router",
    "Routes",
    "RoutingConfig",
    "fused_add_norm_moe",
    "fused_moe",
]

_MAX_TOP_K = cuda_moe.MAX_ROUTES // cuda_library.MAX_DECODE_TOKENS


class MoeWeights(NamedTuple):
    """One rank's weights."""

    router: Router | None = None
    routed: Mlp | None = None
    """None also on a rank that has no shard of the experts."""
    shared: Mlp | None = None
    shared_scale: float = 1.0
    activation: Activation = Activation()
    hosted: Hosted | None = None
    """Experts in host memory, instead of `routed`."""

    def get_router_weight(self) -> torch.Tensor | None:
        return self.router.weight if self.router else None

    def list_prefetch_weights(self) -> list[Weight]:
        """The weights that are known before the router has chosen."""
        small = (self.router.bias, self.router.weight) if self.router else ()
        return [*(t for t in small if t is not None), *(self.shared or ())]

    def get_unsupported_reason(self, dtype: torch.dtype) -> str | None:
        mlps = [mlp for mlp in (self.shared, self.routed) if mlp]
        if not all(is_readable(weight, dtype) for mlp in mlps for weight in mlp):
            return "an MLP weight is F32, or its rows are not whole chunks of 32"
        if any(mlp.gate.rows != mlp.down.columns for mlp in mlps):
            return "tensor parallelism cuts blocks of an MLP"
        if self.activation.name not in c.ACTIVATION_TYPES:
            return f"the activation is {self.activation.name}"
        if self.routed and len(self.routed.gate.data) > c.MAX_EXPERTS:
            return f"there are more than {c.MAX_EXPERTS} experts"
        if not self.router:
            return None
        weight, bias, config, expert_map = self.router
        if weight is not None and not is_readable(weight, dtype):
            return f"the router's weight is {weight.dtype}, not {dtype}"
        per_expert = (t for t in (weight, bias, expert_map) if t is not None)
        if max(map(len, per_expert), default=0) > c.MAX_EXPERTS:
            return f"there are more than {c.MAX_EXPERTS} experts"
        if max(config.top_k, config.num_groups) > _MAX_TOP_K:
            return f"top_k or the number of expert groups exceeds {_MAX_TOP_K}"
        if config.scoring_func not in c.SCORING_FUNCTIONS:
            return f"the scoring function is {config.scoring_func}"
        return None


class MoeOutput(NamedTuple):
    stream: Stream
    routes: Routes | None
    quantized: list[torch.Tensor]
    """For the self-test: the int8 inputs of gate and up, the shared down and the routed
    down. One is absent if its weights are absent or floats."""


def _list_input_consumers(x: torch.Tensor, weights: MoeWeights) -> list[Weight]:
    consumers: list[Weight] = [*(weights.shared or ())[:2], *(weights.routed or ())[:2]]
    if weights.get_router_weight() is not None or weights.hosted:
        consumers.append(x)  # like any unpacked weight, it asks for the 16-bit form
    return consumers


def _run_block(
    plan: Plan,
    x: Any,
    weights: MoeWeights,
    router_logits: torch.Tensor | None,
    routes: Routes | None,
    is_padding: torch.Tensor | None,
    prefetch: Sequence[Weight],
) -> tuple[torch.Tensor, Routes | None]:
    router, routed, shared, shared_scale, activation, hosted = weights
    needs_logits = routes is None and router_logits is None
    logits, gated = cuda_moe.add_router_and_shared_gate_up(
        plan,
        x,
        weights.get_router_weight() if needs_logits else None,
        shared,
        activation,
    )
    topk = None
    if router and routes is None:
        if router_logits is not None:
            logits = plan.hold(router_logits.contiguous())[:, None]
        if logits is None:
            raise ValueError("A router without a weight needs router_logits or routes.")
        if logits.shape[2] > c.MAX_EXPERTS:
            raise ValueError(f"{logits.shape[2]} experts exceed {c.MAX_EXPERTS}.")
        topk = cuda_moe.describe_topk(router, logits, is_padding)
        routes = Routes(
            plan.empty(plan.tokens, router.config.top_k, dtype=torch.int32),
            plan.empty(plan.tokens, router.config.top_k, dtype=torch.float32),
        )
    num_local_experts = len(routed.gate.data) if routed else 0
    groups = cuda_moe.add_route(plan, routes, topk, num_local_experts, gated)
    if hosted and routes:
        plan.add(*hosted.ask(x.unquantized, routes))

    output = plan.empty(plan.tokens, plan.hidden_size)
    down = GemmPart(shared.down, output, scale=shared_scale) if shared else None
    if routed:
        assert routes, "routed experts need a router or routes"
        shared_down = (gated.output, down) if down else None
        top_k = routes.ids.shape[1]
        cuda_moe.add_experts(
            plan, x, routed, groups, top_k, activation, output, shared_down, prefetch
        )
    elif down:
        add_gemm(plan, gated.output, [down], prefetch=prefetch)
    elif not hosted:
        output.zero_()
    if hosted:
        plan.add(*hosted.collect(output, adds=bool(down)))
    plan.run()
    return output, routes


def fused_moe(
    x: torch.Tensor,
    weights: MoeWeights,
    *,
    router_logits: torch.Tensor | None = None,
    routes: Routes | None = None,
    is_padding: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns this rank's part of the block's output. `x` is [num_tokens, hidden_size].

    Routing comes from `routes`, or else from `router_logits` [num_tokens, num_experts],
    or else from the router's weight.
    """
    plan = Plan(x)
    quantized = add_norm(plan, x, _list_input_consumers(x, weights))
    return _run_block(plan, quantized, weights, router_logits, routes, is_padding, ())[
        0
    ]


def fused_add_norm_moe(
    stream: Stream,
    norm: RmsNorm,
    weights: MoeWeights,
    is_padding: torch.Tensor | None = None,
    ahead: Sequence[Weight] = (),
) -> MoeOutput:
    """The residual add and RMSNorm, then `fused_moe`.

    If the autotuner has enabled L2 prefetch, it prefetches `ahead` for the next layer.
    """
    plan = Plan(stream.update)
    consumers = _list_input_consumers(stream.update, weights)
    x, residual = enter(plan, stream, norm, consumers)
    output, routes = _run_block(plan, x, weights, None, None, is_padding, ahead)
    return MoeOutput(Stream(output, residual), routes, plan.quantized)
