# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adds an MoE block's launches to a plan. csrc/cuda/moe_gemm.h describes the design.

1. `gemm`: the router's logits, and the shared expert's gate and up
2. `moe_route`: top-k and grouping, beside the shared expert's activation
3. `moe_gemm`: the routed experts' gate and up
4. `gemm`: the shared expert's down, beside the routed experts' activation
5. `moe_gemm`: the routed experts' down, and the sum
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_gemm import GemmPart, add_gemm, size_activation_job
from vllm.kernels.gguf.cuda_partition import WeightShape, count_splits, size_ring
from vllm.kernels.gguf.cuda_plan import Plan, Weight, address, array, divide_up, packed
from vllm.kernels.gguf.panels import PackedWeight
from vllm.utils.gguf_formats import PANEL_ROWS

MAX_ROUTES = 16384
"""Of a batch. The grouping keeps four bytes of shared memory for each."""

_ROUTE_WARPS = 8
_MAX_SHARED_PARTIALS_BYTES = 12 << 10
_SLICE_COUNTS = (1, 2, 4, 8)


class Mlp(NamedTuple):
    """Matrices, or stacks of them with one for each expert."""

    gate: PackedWeight
    up: PackedWeight
    down: PackedWeight


class Routes(NamedTuple):
    ids: torch.Tensor
    """int32 [num_tokens, top_k], contiguous: local experts, or -1 for none."""
    weights: torch.Tensor
    """float32 [num_tokens, top_k], contiguous."""


class Activation(NamedTuple):
    """activation(min(gate, limit)) * clamp(up, -limit, limit)"""

    name: str = "silu"
    """One of ACTIVATION_TYPES."""
    limit: float = math.inf


class RoutingConfig(NamedTuple):
    top_k: int
    num_groups: int = 1
    topk_groups: int = 1
    scoring_func: str = "softmax"
    """One of SCORING_FUNCTIONS."""
    renormalize: bool = False
    scale: float = 1.0


class Router(NamedTuple):
    weight: torch.Tensor | None
    """[num_experts, hidden_size], in the model's dtype. None if logits are given."""
    bias: torch.Tensor | None
    """float32 [num_experts]."""
    config: RoutingConfig
    expert_map: torch.Tensor | None = None
    """int32 [num_experts]: each one's index on this rank, or -1."""


def _describe_activation(
    plan: Plan, partials: torch.Tensor, down: PackedWeight, activation: Activation
) -> Any:
    """`partials` is float32 [gate and up, num_rows, num_splits * width]."""
    _, num_rows, row_size = partials.shape
    return c.GatedActivation(
        gate=partials[0].data_ptr(),
        up=partials[1].data_ptr(),
        output=plan.activations(down.columns, [down], num_rows),
        num_rows=num_rows,
        num_splits=row_size // down.columns,
        type=c.ACTIVATION_TYPES.index(activation.name),
        limit=activation.limit,
    )


def add_router_and_shared_gate_up(
    plan: Plan,
    x: Any,
    router_weight: torch.Tensor | None,
    shared: Mlp | None,
    activation: Activation,
) -> tuple[torch.Tensor | None, Any]:
    """Launch 1. Returns the logits' splits, and the shared expert's GatedActivation."""
    weights: list[Weight] = [*shared[:2]] if shared else []
    weights += [] if router_weight is None else [router_weight]
    if not weights:
        return None, None
    shapes = [WeightShape.from_weight(weight) for weight in weights]
    num_batches = divide_up(plan.tokens, plan.batch)
    splits = count_splits(shapes, num_batches, plan.multiprocessors)
    parts, logits, gated = [], None, None
    if shared:
        num_splits = min(splits[:2])
        size = 2, plan.tokens, num_splits * shared.gate.rows
        partials = plan.empty(*size, dtype=torch.float32)
        parts += [
            GemmPart(weight, output, num_splits=num_splits)
            for weight, output in zip(shared[:2], partials, strict=True)
        ]
        gated = _describe_activation(plan, partials, shared.down, activation)
    if router_weight is not None:
        size = plan.tokens, splits[-1], len(router_weight)
        logits = plan.empty(*size, dtype=torch.float32)
        parts.append(GemmPart(router_weight, logits.flatten(1), num_splits=splits[-1]))
    add_gemm(plan, x, parts)
    return logits, gated


def describe_topk(
    router: Router, logits: torch.Tensor, is_padding: torch.Tensor | None
) -> Any:
    """`logits` is [num_tokens, num_splits, num_experts]."""
    config = router.config
    return c.MoeTopk(
        logits=array(logits.flatten(1)),
        bias=address(router.bias, torch.float32),
        expert_map=address(router.expert_map, torch.int32),
        is_padding=address(is_padding, torch.bool),
        num_experts=logits.shape[2],
        num_splits=logits.shape[1],
        top_k=config.top_k,
        num_groups=config.num_groups,
        topk_groups=config.topk_groups,
        scoring_function=c.SCORING_FUNCTIONS.index(config.scoring_func),
        renormalize=config.renormalize,
        scale=config.scale,
    )


def add_route(
    plan: Plan,
    routes: Routes | None = None,
    topk: Any = None,
    num_local_experts: int = 0,
    activation: Any = None,
) -> Any:
    """Launch 2. With `topk` it writes `routes`, and otherwise it reads them.

    Returns their MoeGroups, if there are local experts. It may also run a
    GatedActivation, beside those jobs or alone.
    """
    params = c.MoeRouteParams(num_tokens=plan.tokens)
    num_routes = routes.ids.numel() if routes else 0
    if routes and (topk or num_local_experts):
        params.topk = topk or c.MoeTopk(top_k=routes.ids.shape[1])
        params.topk_ids = address(routes.ids, torch.int32)
        params.topk_weights = address(routes.weights, torch.float32)
        params.num_topk_blocks = divide_up(plan.tokens, _ROUTE_WARPS) if topk else 1
        params.num_arrivals = plan.counters(1)
    if num_local_experts:
        # Each expert has at most one group that is not full.
        max_groups = min(num_routes, num_local_experts + num_routes // c.TILE_TOKENS)
        params.num_local_experts = num_local_experts
        params.groups = c.MoeGroups(
            experts=plan.scratch(max_groups, torch.int32),
            entries=plan.scratch(max_groups * c.TILE_TOKENS, torch.int32),
            route_scales=plan.scratch(num_routes),
            max_groups=max_groups,
        )
    if activation:
        size_activation_job(plan, activation, _ROUTE_WARPS)
        params.activation = activation
    if num_blocks := params.num_topk_blocks + params.activation.num_blocks:
        plan.add("moe_route", params, num_blocks, 32 * _ROUTE_WARPS, 4 * num_routes)
    return params.groups


def _add_moe_gemm(
    plan: Plan,
    params: Any,
    weights: Sequence[PackedWeight],
    num_warps: int,
    partials_bytes: int = 0,
) -> None:
    shape = WeightShape.from_weight(weights[0])
    num_steps = divide_up(shape.num_steps, params.num_slices)
    num_steps *= divide_up(params.groups.max_groups, params.group_stride)
    params.num_weights, params.weights = len(weights), tuple(map(packed, weights))
    params.ring_bytes = size_ring(
        shape.stage_bytes, num_steps, num_warps, partials_bytes
    )
    groups_per_block = num_warps // params.items_per_block
    plan.add(
        f"moe_gemm_{weights[0].format.name}",
        params,
        params.blocks_per_group * params.group_stride // groups_per_block,
        32 * num_warps,
        c.STREAM_BARRIER_BYTES + num_warps * params.ring_bytes + partials_bytes,
    )


def add_routed_gate_up(
    plan: Plan, x: Any, routed: Mlp, groups: Any, top_k: int, activation: Activation
) -> Any:
    """Launch 3, or two if gate and up differ in format. Returns the GatedActivation."""
    shape, num_routes = WeightShape.from_weight(routed.gate), plan.tokens * top_k
    is_one_launch = routed.gate.format == routed.up.format
    num_panels = shape.num_panels * (2 if is_one_launch else 1)
    label = f"{routed.gate.format.name} {routed.gate.rows}"
    num_warps = plan.choose("moe_gate_up_warps", (16, 8), 16, label)

    def get_grid(num_slices: int) -> tuple[int, int]:
        blocks_per_group = divide_up(num_panels * num_slices, num_warps)
        group_stride = max(1, plan.multiprocessors // blocks_per_group)
        return blocks_per_group, min(group_stride, groups.max_groups)

    def estimate_cost(num_slices: int) -> float:
        """A warp's steps under uniform routing. A group costs a little more."""
        blocks_per_group, group_stride = get_grid(num_slices)
        num_experts = len(routed.gate.data)
        num_groups = num_experts * (1 - (1 - 1 / num_experts) ** num_routes)
        num_rounds = math.ceil(num_groups / group_stride) + (plan.tokens > 1)
        num_waves = divide_up(blocks_per_group, plan.multiprocessors)
        return num_waves * num_rounds * (divide_up(shape.num_steps, num_slices) + 0.1)

    # An empty slice would leave its partial sums unwritten.
    max_slices = min(WeightShape.from_weight(w).num_steps for w in routed[:2])
    options = [count for count in _SLICE_COUNTS if count <= max_slices]
    default = min(options, key=estimate_cost)
    num_slices = plan.choose("moe_gate_up_slices", options, default, label)
    blocks_per_group, group_stride = get_grid(num_slices)
    size = 2, num_routes, num_slices * routed.gate.rows
    partials = plan.empty(*size, dtype=torch.float32)
    for indices in [(0, 1)] if is_one_launch else [(0,), (1,)]:
        params = c.MoeGemmParams(
            x=x,
            groups=groups,
            num_slices=num_slices,
            items_per_block=num_warps,
            blocks_per_group=blocks_per_group,
            group_stride=group_stride,
            partials=tuple(partials[index].data_ptr() for index in indices),
        )
        _add_moe_gemm(plan, params, [routed[index] for index in indices], num_warps)
    return _describe_activation(plan, partials, routed.down, activation)


def add_routed_down(
    plan: Plan,
    x: Any,
    down: PackedWeight,
    groups: Any,
    top_k: int,
    output: torch.Tensor,
    addend: torch.Tensor | None = None,
    prefetch: Sequence[Weight] = (),
) -> None:
    """Launch 5. `addend` is float32 [num_tokens, whole panels of `down`'s rows]."""
    num_panels, num_routes = divide_up(down.rows, PANEL_ROWS), plan.tokens * top_k
    label = f"{down.format.name} {down.columns}"
    max_warps = plan.choose("moe_down_warps", (16, 9), 16, label)
    panels_per_block = min(divide_up(num_panels, plan.multiprocessors), max_warps)
    group_stride = min(max_warps // panels_per_block, groups.max_groups)
    params = c.MoeGemmParams(
        x=x,
        groups=groups,
        num_slices=1,
        items_per_block=panels_per_block,
        blocks_per_group=divide_up(num_panels, panels_per_block),
        group_stride=group_stride,
        output=array(output),
        addend=address(addend, torch.float32),
        top_k=top_k,
        prefetch=plan.ahead(prefetch),
    )
    partials_bytes = 4 * num_routes * (panels_per_block * PANEL_ROWS + 1)
    if partials_bytes > _MAX_SHARED_PARTIALS_BYTES:
        partials_bytes = 0
        params.partials[0] = plan.scratch(num_routes * num_panels * PANEL_ROWS)
    _add_moe_gemm(plan, params, [down], panels_per_block * group_stride, partials_bytes)


def add_experts(
    plan: Plan,
    x: Any,
    routed: Mlp,
    groups: Any,
    top_k: int,
    activation: Activation,
    output: torch.Tensor,
    shared_down: tuple[Any, GemmPart] | None = None,
    prefetch: Sequence[Weight] = (),
) -> None:
    """Launches 3 to 5. `shared_down` is the input and the part of launch 4."""
    gated = add_routed_gate_up(plan, x, routed, groups, top_k, activation)
    addend = None
    if shared_down:
        hidden, part = shared_down
        padded_rows = divide_up(routed.down.rows, PANEL_ROWS) * PANEL_ROWS
        addend = plan.empty(plan.tokens, padded_rows, dtype=torch.float32)
        parts = [part._replace(output=addend)]
        add_gemm(plan, hidden, parts, activation=gated, launches_dependents_early=True)
    else:
        add_route(plan, activation=gated)
    add_routed_down(
        plan, gated.output, routed.down, groups, top_k, output, addend, prefetch
    )
