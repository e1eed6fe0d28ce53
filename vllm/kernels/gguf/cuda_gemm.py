# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adds the input norm and the dense decode GEMMs to a plan."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.common.cuda_library import struct
from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_partition import (
    Partition,
    PartShape,
    WeightShape,
    partition_parts,
    size_ring,
)
from vllm.kernels.gguf.cuda_plan import (
    Plan,
    Weight,
    address,
    array,
    divide_up,
    packed,
)
from vllm.kernels.gguf.panels import PackedWeight

NORM_THREADS = 256
_LANES_PER_CHUNK = 8  # when activations are stored
_WARP_COUNTS = {8: (8, 16), 32: (12, 8)}
"""By the tokens of a batch: the limits that the autotuner tries, the default first."""
_MIN_SIDE_JOB_WARPS = {8: 4, 32: 8}
_SUMS_BYTES_PER_TOKEN = 80  # a warp's results replace its ring
# The autotuner may prefetch weights up to this size into L2 before the PDL wait.
_MAX_PREFETCHED_BYTES = 24 << 20


class GemmPart(NamedTuple):
    """One weight of a GEMM, and the destinations of its results."""

    weight: Weight
    """A stack is batched by head: matrix h multiplies head h of the input."""
    output: torch.Tensor | None = None
    """[num_tokens, num_splits * rows], with the rows of all heads."""
    next_input: Any = None
    """From `Plan.activations`: the same results as a later GEMM's input."""
    norm_weight: torch.Tensor | None = None
    """[rows]: of an RMSNorm between this GEMM and that one, which takes its `eps`."""
    scale: float = 1.0
    num_splits: int = 1
    min_seq_len: int = -1
    """If not negative, the part is skipped while no sequence is longer."""

    def get_shape(self) -> PartShape:
        num_matrices = len(self.weight.data) if self.weight.data.ndim == 3 else 1
        weight = WeightShape.from_weight(self.weight, num_matrices)
        return PartShape(weight, 1 if self.next_input is None else 2, self.num_splits)


class _GemmLaunch(NamedTuple):
    input: Any
    parts: tuple[Any, ...]
    num_warps: int
    shared_bytes: int


def add_norm(
    plan: Plan,
    x: torch.Tensor,
    consumers: Sequence[Weight],
    *,
    residual: torch.Tensor | None = None,
    **fields: Any,
) -> Any:
    """Returns the consumers' input. With no `fields` of NormParams, that is `x`."""
    output = plan.activations(x.shape[1], consumers)
    max_blocks = divide_up(output.num_chunks, NORM_THREADS // _LANES_PER_CHUNK)
    blocks_per_token = max(1, min(2 * plan.multiprocessors // plan.tokens, max_blocks))
    params = c.NormParams(
        x=array(plan.aligned(x)),
        residual=array(None if residual is None else plan.aligned(residual)),
        output=output,
        blocks_per_token=blocks_per_token,
        **fields,
    )
    plan.add("add_norm", params, plan.tokens * blocks_per_token, NORM_THREADS)
    return output


def _describe_part(plan: Plan, part: GemmPart, partition: Partition) -> Any:
    return c.GemmPart(
        weight=packed(part.weight),
        output=array(part.output),
        next_input=part.next_input or c.Activations(),
        norm_weight=address(part.norm_weight, plan.dtype),
        scale=part.scale,
        num_blocks=partition.num_blocks,
        panels_per_block=partition.panels_per_block,
        warps_per_panel=partition.warps_per_panel,
        num_splits=part.num_splits,
        min_seq_len=part.min_seq_len,
    )


def _plan_launch(
    plan: Plan,
    x: Any,
    parts: Sequence[GemmPart],
    max_warps: int,
    num_sms: int,
    eps: float = -1.0,
) -> _GemmLaunch:
    """Parts that may be skipped come last. The others fill the GPU without them."""
    batch, has_norm = plan.batch, eps >= 0
    max_warps = min(max_warps, max(_WARP_COUNTS[batch]) - has_norm)
    shapes = tuple(part.get_shape() for part in parts)
    num_required = sum(part.min_seq_len < 0 for part in parts)
    num_batches = divide_up(plan.tokens, batch)
    partitions = [
        partition
        for subset in (shapes[:num_required], shapes[num_required:])
        if subset
        for partition in partition_parts(subset, num_batches, max_warps, num_sms)
    ]
    num_warps = max(partition.num_warps for partition in partitions)
    ring_bytes = max(
        batch * _SUMS_BYTES_PER_TOKEN,
        *(
            size_ring(shape.weight.stage_bytes, partition.steps_per_warp, num_warps, 0)
            for shape, partition in zip(shapes, partitions, strict=True)
        ),
    )
    is_small = sum(part.weight.data.nbytes for part in parts) <= _MAX_PREFETCHED_BYTES
    prefetches = is_small and plan.choose("gemm_prefetch", (False, True), False)
    max_steps = max(partition.steps_per_warp for partition in partitions)
    gemm_input = c.GemmInput(
        x=x,
        num_tokens=plan.tokens,
        ring_bytes=ring_bytes,
        num_prefetch_steps=max_steps if prefetches else 0,
        eps=eps,
        is_float16=plan.dtype == torch.float16,
    )
    described = (
        _describe_part(plan, *pair) for pair in zip(parts, partitions, strict=True)
    )
    shared_bytes = c.STREAM_BARRIER_BYTES + num_warps * ring_bytes
    return _GemmLaunch(gemm_input, tuple(described), num_warps + has_norm, shared_bytes)


def _group_by_kernel(parts: Sequence[GemmPart]) -> list[tuple[str, list[GemmPart]]]:
    """A kernel takes one packed format, and unpacked weights."""
    names = [
        part.weight.format.name if isinstance(part.weight, PackedWeight) else None
        for part in parts
    ]
    first_name = next(filter(None, names), "Q8_0")
    by_name: dict[str, list[GemmPart]] = {}
    for name, part in zip(names, parts, strict=True):
        by_name.setdefault(name or first_name, []).append(part)
    return [
        (name, same[first : first + c.MAX_GEMM_PARTS])
        for name, same in by_name.items()
        for first in range(0, len(same), c.MAX_GEMM_PARTS)
    ]


def size_activation_job(plan: Plan, activation: Any, num_warps: int) -> None:
    """Sets the thread blocks of a GatedActivation."""
    num_lanes = _LANES_PER_CHUNK * activation.num_rows * activation.output.num_chunks
    num_blocks = divide_up(num_lanes, 32 * num_warps)
    activation.num_blocks = min(num_blocks, plan.multiprocessors)


def add_gemm(
    plan: Plan,
    x: Any,
    parts: Sequence[GemmPart],
    *,
    eps: float = -1.0,
    seq_lens: torch.Tensor | None = None,
    latent_store: Any = None,
    key_store: Any = None,
    activation: Any = None,
    prefetch: Sequence[Weight] = (),
    launches_dependents_early: bool = False,
) -> None:
    """Multiplies `x`, from `Plan.activations`, by each part, in one launch per format.

    csrc/cuda/gemm.h explains the options. The first launch runs the side jobs.
    """
    parts = sorted(parts, key=lambda part: part.min_seq_len >= 0)
    kernels = _group_by_kernel(parts)
    for index, (name, same) in enumerate(kernels):
        shape = " ".join(_format_shape(part.weight) for part in same)
        options = _WARP_COUNTS[plan.batch]
        max_warps = plan.choose("gemm_warps", options, options[0], shape)
        launch = _plan_launch(plan, x, same, max_warps, plan.multiprocessors, eps)
        params = c.GemmParams(input=launch.input, parts=launch.parts)
        # In the epilogue, 8 lanes finish 32 rows of one token at a time.
        num_jobs = min(plan.tokens, plan.batch) * max(
            divide_up(part.panels_per_block, 2) for part in launch.parts
        )
        num_warps = max(
            launch.num_warps,
            min(divide_up(_LANES_PER_CHUNK * num_jobs, 32), options[0]),
        )
        if seq_lens is not None:
            params.seq_lens = address(seq_lens, torch.int32)
            params.num_seq_lens = len(seq_lens)
        if index == 0 and (latent_store or activation):
            num_warps = max(num_warps, _MIN_SIDE_JOB_WARPS[plan.batch])
            if latent_store:
                params.num_store_blocks = divide_up(2 * plan.tokens, num_warps)
                params.latent_store = latent_store
                params.key_store = key_store or c.KeyStore()
            if activation:
                size_activation_job(plan, activation, num_warps)
                params.activation = activation
        if index == len(kernels) - 1:
            params.prefetch = plan.ahead(prefetch)
            if launches_dependents_early:
                params.launches_dependents_early = plan.choose(
                    "early_launch", (True, False), True, shape
                )
        num_blocks = params.num_store_blocks + params.activation.num_blocks
        num_blocks += sum(part.num_blocks for part in launch.parts)
        kernel = f"gemm_{plan.batch}_{name}"
        plan.add(kernel, params, num_blocks, 32 * num_warps, launch.shared_bytes)


def _format_shape(weight: Weight) -> str:
    if isinstance(weight, PackedWeight):
        return f"{weight.format.name} {weight.rows}x{weight.columns}"
    return "x".join(map(str, weight.shape))


@functools.cache
def _declare_select_absorb_params(topk_type: type) -> Any:
    return struct(
        "SelectAbsorbParams", input=c.GemmInput, part=c.GemmPart, topk=topk_type
    )


def add_select_absorb(
    plan: Plan,
    topk: Any,
    num_topk_blocks: int,
    x: Any,
    part: GemmPart | None,
) -> None:
    """Adds the top-k with these TopkParams. The GEMM `part` runs beside it."""
    if part and plan.batch > c.TILE_TOKENS:  # a launch of its own is then faster
        add_gemm(plan, x, [part])
        part = None
    topk_type: type = type(topk)
    params, shared_bytes = _declare_select_absorb_params(topk_type)(topk=topk), 0
    if part:
        num_sms = max(
            plan.multiprocessors - num_topk_blocks, divide_up(plan.multiprocessors, 4)
        )
        launch = _plan_launch(plan, x, [part], c.MAX_GEMM_WARPS, num_sms)
        params.input, (params.part,) = launch.input, launch.parts
        shared_bytes = launch.shared_bytes
    num_blocks = num_topk_blocks + params.part.num_blocks
    plan.add("select_absorb", params, num_blocks, 32 * c.MAX_GEMM_WARPS, shared_bytes)
