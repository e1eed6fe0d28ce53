# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One token's top-k in Triton, from a row of scores of any length.

A long row does not fit in a program's registers. But cut it into groups of four, and
its best k scores lie within the k groups that have the highest maxima. The same holds
for the row of those maxima, so they form a pyramid:

    level 2   m               m                  at most 4k numbers
    level 1   m   m   m   m   m   m   m   m      the maximum of each four below
    level 0   ssssssssssssssssssssssssssssssss   the scores

The pyramid is built upward. Then each step down picks the best k of 4k candidates, in
registers: the members of the k groups that the step before it picked. With k = 2,048,
a context of 32k takes two steps, and one of 202k four.
"""

import triton
import triton.language as tl

# Other threads and programs have just written what is loaded here, and this
# multiprocessor's L1 cache may hold an older copy. So loads bypass it.
_FROM_L2 = tl.constexpr(".cg")


@triton.jit
def sorting_bits(scores: tl.tensor) -> tl.tensor:
    """int32 that, once they are taken as unsigned, sort as the scores do."""
    bits = tl.where(scores == 0.0, 0.0, scores).to(tl.int32, bitcast=True)  # no -0
    # Flip a negative number's bits, and a positive one's sign.
    return bits ^ ((bits >> 31) | -0x80000000)


@triton.jit
def threshold_of(ranks: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A binary search among uint32 for the `wanted`-th highest, from the top bit down.

    It stops early if exactly so many reach the threshold.
    """
    threshold, bit = tl.zeros((), tl.uint32), tl.full((), 1 << 31, tl.uint32)
    while bit != 0:
        count = tl.sum((ranks >= (threshold | bit)).to(tl.int32))
        threshold = tl.where(count >= wanted, threshold | bit, threshold)
        bit = tl.where(count == wanted, 0, bit >> 1)
    return threshold


@triton.jit
def _ranks(
    row_ptr: tl.tensor,  # a level: float32 scores, or int32 maxima of ranks
    groups: tl.tensor,  # [BLOCK]: the groups' numbers
    listed: tl.tensor,  # bool [BLOCK]
    length: tl.tensor,  # of the row
) -> tl.tensor:
    """The members of some groups, as uint32 [BLOCK, 4] that sort as the scores do.

    A member past the row's end, or of a group that is not listed, gets the lowest rank.
    Rows are padded to whole groups, so that each group is one load.
    """
    places = 4 * groups[:, None] + tl.arange(0, 4)[None, :]
    listed = (listed & (4 * groups < length))[:, None]
    ranks = tl.load(row_ptr + places, listed, 0, cache_modifier=_FROM_L2)
    if row_ptr.dtype.element_ty == tl.float32:
        ranks = sorting_bits(ranks)
    return tl.where(listed & (places < length), ranks, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _write_maxima(
    row_ptr: tl.tensor, length: tl.tensor, maxima_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Writes the level above a row of `length`: the highest rank of each four."""
    for first in range(0, tl.cdiv(length, 4), BLOCK):
        groups = first + tl.arange(0, BLOCK)
        listed = 4 * groups < length
        best = tl.max(_ranks(row_ptr, groups, listed, length), 1)
        tl.store(maxima_ptr + groups, best.to(tl.int32, bitcast=True), listed)
    tl.debug_barrier()


@triton.jit
def _running_count(marks: tl.tensor) -> tl.tensor:
    """For bool [groups, 4]: how many are set up to each place, itself included."""
    marks = marks.to(tl.int32)
    in_group = tl.sum(marks, 1)
    return (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(marks, 1)


@triton.jit
def _pick(
    row_ptr: tl.tensor,  # a level, as for `_ranks`
    length: tl.tensor,
    selected_ptr: tl.tensor,  # int32 [TOP_K], ascending
    is_top: tl.tensor,  # at the top level, all groups are candidates
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One step down: replaces the selected groups with the best of their members.

    The members of one level are the groups of the level below it.
    """
    index = tl.arange(0, BLOCK)
    listed = index < TOP_K
    groups = tl.load(selected_ptr + index, listed & ~is_top, 0, cache_modifier=_FROM_L2)
    groups = tl.where(is_top, index, groups)
    ranks = _ranks(row_ptr, groups, listed, length)
    threshold = threshold_of(ranks, TOP_K)

    # Take all that are above it, and fill up with the earliest that equal it.
    above, tied = ranks > threshold, ranks == threshold
    room = TOP_K - tl.sum(above.to(tl.int32))
    taken = above | (tied & (_running_count(tied) <= room))
    slots = _running_count(taken) - 1
    tl.debug_barrier()
    tl.store(
        selected_ptr + slots, 4 * groups[:, None] + tl.arange(0, 4)[None, :], taken
    )
    tl.debug_barrier()


@triton.jit
def select_row(
    scores_ptr: tl.tensor,  # float32 [length, rounded up to a multiple of 4]
    length: tl.tensor,
    maxima_ptr: tl.tensor,  # int32: scratch memory for all levels above the scores
    selected_ptr: tl.tensor,  # int32 [TOP_K]
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,  # a power of two, at least TOP_K
) -> None:
    """Lists the ascending positions of the best TOP_K scores, padded with -1."""
    if length <= TOP_K:
        places = tl.arange(0, BLOCK)
        everything = tl.where(places < length, places, -1)
        tl.store(selected_ptr + places, everything, places < TOP_K)
    else:
        # Level n has `size` maxima, one for each 4^n scores. The levels lie one after
        # another in the scratch memory, and this one begins at `start`.
        level, start, size = tl.zeros((), tl.int32), tl.zeros((), tl.int32), length
        if size > 4 * TOP_K:
            _write_maxima(scores_ptr, size, maxima_ptr, BLOCK)
            level, size = level + 1, tl.cdiv(size, 4)
        while size > 4 * TOP_K:
            after = start + 4 * tl.cdiv(size, 4)
            _write_maxima(maxima_ptr + start, size, maxima_ptr + after, BLOCK)
            level, start, size = level + 1, after, tl.cdiv(size, 4)
        top = level
        while level > 0:
            _pick(maxima_ptr + start, size, selected_ptr, level == top, TOP_K, BLOCK)
            level -= 1
            size = ((length - 1) >> (2 * level)) + 1
            start -= 4 * tl.cdiv(size, 4)
        _pick(scores_ptr, length, selected_ptr, top == 0, TOP_K, BLOCK)
