# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which part of each tensor a rank holds. Blocks are never cut or requantized.

Where the ranks do not divide a size, zeros are added after its end until they do. Only
routed experts, which are too large for that, are divided unequally instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm.transformers_utils.gguf.configs.rules import Split
from vllm.transformers_utils.gguf.format.header import Tensor
from vllm.transformers_utils.gguf.planning.plan import Assignment
from vllm.utils.gguf_formats import FLOAT_BLOCK, FORMATS, Format
from vllm.utils.math_utils import round_down, round_up


@dataclass(frozen=True)
class Part:
    tensor: Tensor
    rows: range
    columns: range
    matrices: Sequence[int] = (0,)
    """Which matrices of a 3-D tensor: the rank's experts, or its heads."""
    spare_rows: int = 0
    """Rows of zeros that follow, where a size is padded."""
    interleaved_rows: int = 0
    """In each run of this many rows, the file alternates between the two halves."""
    spare_columns: int = 0
    spare_matrices: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        """The matrices, rows and columns in memory, with the spare ones."""
        return (
            len(self.matrices) + self.spare_matrices,
            len(self.rows) + self.spare_rows,
            len(self.columns) + self.spare_columns,
        )

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        matrices, rows, columns = self.shape
        stack = (matrices,) if len(self.tensor.shape) == 3 else ()
        return *stack, *FORMATS[self.tensor.type].packed_shape(rows, columns)


def padded_vocabulary(size: int, ranks: int = 1) -> int:
    return round_up(size, math.lcm(64, ranks))  # as in VocabParallelEmbedding


def padded_heads(heads: int, ranks: int) -> int:
    """Of latent attention. The spare heads come last, and their weights are zero."""
    return round_up(heads, ranks)


def padded_size(assignment: Assignment, total: int, ranks: int) -> int:
    """What `total` rows or columns become, which the ranks then share equally."""
    if assignment.split == Split.VOCABULARY:
        return padded_vocabulary(total, ranks)
    if assignment.split not in (Split.ROWS, Split.COLUMNS):
        return total
    if assignment.head_size:
        return round_up(total, assignment.head_size * ranks)
    if assignment.block and total % ranks:
        return round_up(total, math.lcm(assignment.block, FLOAT_BLOCK) * ranks)
    return total


def share(total: int, rank: int, size: int, unit: int = 1) -> range:
    """The range of `total` that one of `size` ranks takes, in multiples of `unit`.

    The ranks' ranges differ in length by at most one unit, and some may be empty.
    """
    units = total // unit
    return range(units * rank // size * unit, units * (rank + 1) // size * unit)


def whole(tensor: Tensor) -> tuple[range, range]:
    *_, rows, columns = (1, *tensor.shape)
    return range(rows), range(columns)


def halves_of(kv_b: Part, nope: int, value: int, format: Format) -> list[Part]:
    """The shapes of `attn_k_b` and `attn_v_b`, when cut from rows of `attn_kv_b`.

    The keys' half has to be transposed, which blocks do not allow. So both become
    floats of `format`. These parts describe memory, and are not to be read from a file.
    """
    _, rows, latent = kv_b.shape
    heads = rows // (nope + value)
    halves = (
        replace(kv_b.tensor, type=format.id, shape=(heads, *shape))
        for shape in ((latent, nope), (value, latent))
    )
    return [Part(half, *whole(half), matrices=range(heads)) for half in halves]


def _expert_parts(
    assignment: Assignment, rank: int, size: int, experts: Sequence[int] | None
) -> list[Part]:
    gate, up, down = assignment.tensors
    count, hidden, width = down.shape
    experts = range(count) if experts is None else experts
    # The width is divided in the down projection's blocks, unevenly if need be. Ranks
    # then take turns at the larger shares. They skip a turn after each round, or they
    # could keep step with a file that has more bits in every third layer.
    if width // down.block_values % size:
        rank = (rank + assignment.layer + assignment.layer // size) % size
    inner, outer = share(width, rank, size, unit=down.block_values), range(hidden)
    return [
        Part(gate, rows=inner, columns=outer, matrices=experts),
        Part(up, rows=inner, columns=outer, matrices=experts),
        Part(down, rows=outer, columns=inner, matrices=experts),
    ]


def narrower_experts(parts: list[Part], index: int, count: int) -> list[Part]:
    """One of `count` shares of a rank's gate, up and down. No parts if it is empty."""
    gate, up, down = parts
    mine = share(len(gate.rows), index, count, unit=down.tensor.block_values)
    if not (mine and gate.matrices):
        return []
    inner = gate.rows[mine.start : mine.stop]
    return [
        replace(gate, rows=inner),
        replace(up, rows=inner),
        replace(down, columns=inner),
    ]


def _within(wanted: range, total: int) -> tuple[range, int]:
    """What a tensor with `total` has of a range, and how many spare ones follow."""
    real = range(total)[wanted.start : wanted.stop]
    return real, len(wanted) - len(real)


def covering_blocks(columns: range, tensor: Tensor) -> range:
    block = tensor.block_values
    return range(round_down(columns.start, block), round_up(columns.stop, block))


def _part(tensor: Tensor, assignment: Assignment, rank: int, size: int) -> Part:
    rows, columns = whole(tensor)
    if len(tensor.shape) == 3:  # a half of kv_b: a matrix for each head
        heads = tensor.shape[0]
        real, spare = _within(share(padded_heads(heads, size), rank, size), heads)
        return Part(tensor, rows, columns, matrices=real, spare_matrices=spare)
    if assignment.split in (Split.ROWS, Split.VOCABULARY):
        mine = share(padded_size(assignment, len(rows), size), rank, size)
        real, spare = _within(mine, len(rows))
        return Part(tensor, real, columns, spare_rows=spare)
    if assignment.split == Split.COLUMNS:
        # The blocks that cover the rank's columns. The layer pads its input with zeros.
        mine = share(padded_size(assignment, len(columns), size), rank, size)
        real, spare = _within(covering_blocks(mine, tensor), len(columns))
        return Part(tensor, rows, real, spare_columns=spare)
    return Part(tensor, rows, columns)


def _head_parts(
    assignment: Assignment, tensors: Sequence[Tensor], rank: int, size: int
) -> list[Part]:
    head, parts = assignment.head_size, []
    turned = head if assignment.interleaved else 0
    for tensor, interleaved in zip(tensors, (turned, turned, 0), strict=True):
        rows, columns = whole(tensor)
        mine = share(len(rows), rank, size, unit=head)
        mine = range(mine.start, max(mine.stop, mine.start + head))
        parts.append(Part(tensor, mine, columns, interleaved_rows=interleaved))
    return parts


def parts_of(
    assignment: Assignment, rank: int, size: int, experts: Sequence[int] | None = None
) -> list[Part]:
    """One part for each tensor. Expert parallelism gives the rank's own `experts`."""
    if assignment.split == Split.EXPERTS:
        return _expert_parts(assignment, rank, size, experts)
    tensors = assignment.tensors
    if assignment.split != Split.NONE and len(tensors[0].shape) == 1:
        # A bias is divided like its weight: as a column, with a value for each row.
        tensors = tuple(replace(t, shape=(*t.shape, 1)) for t in tensors)
    if assignment.split == Split.HEADS:
        return _head_parts(assignment, tensors, rank, size)
    return [_part(tensor, assignment, rank, size) for tensor in tensors]
