# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Divides a decode GEMM among thread blocks and warps. Only shapes enter here."""

import functools
from typing import NamedTuple

from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.cuda_plan import Weight, divide_up
from vllm.kernels.gguf.panels import PackedWeight
from vllm.utils.gguf_formats import PANEL_ROWS

MAX_SHARED_BYTES = 97 * 1024
"""The dynamic shared memory of a GEMM: sm_120's 99 KB, less the static part."""

_UNPACKED_CHUNKS, _UNPACKED_STAGE_BYTES = 4, 4608
_MAX_SPLITS = 4
# The partition's cost is counted in the time that a busy SM takes for one step.
_STEP_LATENCY = 8  # of a warp that has nothing to overlap with
_BLOCK_LATENCY = 24  # of a thread block's start and end


class WeightShape(NamedTuple):
    """A weight in the units of csrc/cuda/gemm_step.h."""

    num_panels: int
    num_steps: int
    stage_bytes: int

    @classmethod
    def from_weight(cls, weight: Weight, num_matrices: int = 1) -> "WeightShape":
        if isinstance(weight, PackedWeight):
            rows, columns = weight.rows, weight.columns
            step_columns = c.CHUNK * c.STEP_CHUNKS
            if weight.format.is_float:
                step_columns //= weight.format.block_bytes
            stage_bytes = PANEL_ROWS * weight.format.row_bytes(step_columns)
        else:
            rows, columns = weight.shape
            step_columns = c.CHUNK * _UNPACKED_CHUNKS
            stage_bytes = _UNPACKED_STAGE_BYTES
        num_panels = num_matrices * divide_up(rows, PANEL_ROWS)
        return cls(num_panels, divide_up(columns, step_columns), stage_bytes)


class PartShape(NamedTuple):
    weight: WeightShape
    min_panels: int
    """A thread block's panels are a multiple of this."""
    num_splits: int


class Partition(NamedTuple):
    num_blocks: int
    panels_per_block: int
    warps_per_panel: int
    steps_per_warp: int

    @property
    def num_warps(self) -> int:
        return self.panels_per_block * self.warps_per_panel


def _partition_part(
    part: PartShape, steps_per_block: int, num_batches: int, max_warps: int
) -> Partition:
    num_steps = divide_up(part.weight.num_steps, part.num_splits)
    num_panels = min(steps_per_block // num_steps, max_warps, part.weight.num_panels)
    num_panels = max(1, num_panels // part.min_panels) * part.min_panels
    steps_per_warp = divide_up(num_steps, max_warps // num_panels)
    num_tiles = divide_up(part.weight.num_panels, num_panels)
    return Partition(
        num_blocks=num_tiles * part.num_splits * num_batches,
        panels_per_block=num_panels,
        warps_per_panel=divide_up(num_steps, steps_per_warp),
        steps_per_warp=steps_per_warp,
    )


@functools.cache
def partition_parts(
    parts: tuple[PartShape, ...], num_batches: int, max_warps: int, num_sms: int
) -> tuple[Partition, ...]:
    """Gives thread blocks equal ranges of steps, in full waves where possible."""

    def estimate_cost(partitions: tuple[Partition, ...]) -> tuple[int, int]:
        num_blocks = sum(each.num_blocks for each in partitions)
        block_cost = max(
            each.steps_per_warp * max(each.num_warps, _STEP_LATENCY)
            for each in partitions
        )
        num_waves = divide_up(num_blocks, num_sms)
        return num_waves * (block_cost + _BLOCK_LATENCY), -num_blocks

    sizes = {
        num_panels * divide_up(part.weight.num_steps, part.num_splits)
        for part in parts
        for num_panels in range(1, max_warps + 1)
    }
    candidates = (
        tuple(_partition_part(part, size, num_batches, max_warps) for part in parts)
        for size in sorted(sizes)
    )
    return min(candidates, key=estimate_cost)


def count_splits(
    weights: list[WeightShape], num_batches: int, num_sms: int
) -> list[int]:
    """For each weight, the thread blocks that share a panel, so that all SMs work."""
    total_steps = num_batches * sum(w.num_panels * w.num_steps for w in weights)
    steps_per_sm = max(divide_up(total_steps, num_sms), _STEP_LATENCY)
    return [max(1, min(w.num_steps // steps_per_sm, _MAX_SPLITS)) for w in weights]


def size_ring(stage_bytes: int, num_steps: int, num_warps: int, reserved: int) -> int:
    """The bytes of a warp's ring: for `num_steps`, or as many as fit."""
    available = (MAX_SHARED_BYTES - c.STREAM_BARRIER_BYTES - reserved) // num_warps
    return stage_bytes * min(num_steps, c.MAX_STAGES, available // stage_bytes)
