# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a collective gives NCCL's sums, in the ways that a model calls it.

Verdicts are cached. Increment `cache.CHECK_VERSION` with any change that affects them.
"""

import hashlib
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist

from vllm.distributed.collectives.collective import Collective, Nccl, Rank
from vllm.distributed.collectives.results import INACCURATE_SUMS, WRONG_SUMS
from vllm.kernels.common.cuda_library import get_max_decode_tokens
from vllm.kernels.fused.stream import RmsNorm, Stream, enter
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.cuda_plan import Plan
from vllm.utils.math_utils import cdiv

AllReduce = Callable[[torch.Tensor], torch.Tensor]

# An odd number, so that a kernel with two buffers starts each round on the other one.
_CALLS = 3
# Of the sums' RMS. A ring of 8 in bfloat16 is 0.35% from the exact sum, and fp8 2.6%.
_TOLERANCE = 0.01
# 26 bits apart, which is more than float32's significand, and within float16's range.
_LARGE_SUMMAND, _SMALL_SUMMAND_STD = 2.0**15, 2.0**-11
_MAX_ERROR_LENGTH = 300


class WrongSums(RuntimeError):
    pass


def describe_error(error: Exception) -> str:
    """One line. Of a long message, such as compiler output, it keeps both ends."""
    text, half = " ".join(str(error).split()), _MAX_ERROR_LENGTH // 2
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[:half]} [...] {text[-half:]}"
    return text if isinstance(error, WrongSums) else f"{type(error).__name__}: {text}"


class Checker:
    """A check raises only after its last collective call, so no rank is left in one."""

    def __init__(self, rank: Rank, nccl: AllReduce) -> None:
        self._rank, self._nccl = rank, nccl
        self._random = torch.Generator(rank.device)
        self._random.manual_seed(rank.peers.rank())

    def _integers(self, tokens: int) -> torch.Tensor:
        """So small that their sums are exact in any order, and too large for fp8."""
        most = 256 // self._rank.peers.size()
        x = self._rank.zeros(tokens)
        return x.random_(-most, most + 1, generator=self._random)

    def _compare(
        self, inputs: list[torch.Tensor], sums: list[torch.Tensor], how: str
    ) -> None:
        expected = [self._nccl(x) for x in inputs]
        if not all(map(torch.equal, sums, expected)):
            raise WrongSums(f"its sums of {len(inputs[0])} {WRONG_SUMS} {how}")

    def check_nccl(self, tokens: int) -> None:
        """The reference itself is held against sums that each rank can work out."""
        ranks, x = self._rank.peers.size(), self._rank.zeros(tokens)
        pattern = torch.arange(x.numel(), device=x.device).view_as(x) % 7
        total = self._nccl(x.copy_(pattern + self._rank.peers.rank()))
        if not torch.equal(total, x.copy_(pattern * ranks + sum(range(ranks)))):
            raise WrongSums(f"NCCL's sums of {tokens} {WRONG_SUMS}")

    def check_eagerly(self, collective: Collective, tokens: int) -> None:
        """Comparing afterwards also finds a call that changes an input or a result."""
        inputs = [self._integers(tokens) for _ in range(_CALLS)]
        self._compare(inputs, [collective.all_reduce(x) for x in inputs], "eagerly")

    def check_in_graph(self, collective: Collective, tokens: int) -> None:
        inputs = [self._integers(tokens) for _ in range(_CALLS)]
        # A fault of our own kernel must not cost NCCL, nor count as a candidate's.
        copy: AllReduce = self._as_in_decode
        if type(collective) is Nccl or not torch.equal(copy(inputs[0]), inputs[0]):
            copy = torch.clone
        graph = torch.cuda.CUDAGraph()
        with collective.capture(), torch.cuda.graph(graph):
            sums = [copy(collective.all_reduce(copy(x))) for x in inputs]
        for _ in range(3):
            for x in inputs:
                x.copy_(self._integers(tokens))
            graph.replay()
            self._compare(inputs, sums, "in a graph")

    def check_agreement_in_graph(self, collective: Collective, tokens: int) -> None:
        """A library can capture another kernel than the one that it runs eagerly."""
        x, graph = self._make_order_sensitive_input(tokens), torch.cuda.CUDAGraph()
        with collective.capture(), torch.cuda.graph(graph):
            total = collective.all_reduce(x)
        graph.replay()
        self._compare_ranks(total)

    def _as_in_decode(self, x: torch.Tensor) -> torch.Tensor:
        """A copy by our own kernel, which starts before the last one has ended."""
        if len(x) > get_max_decode_tokens(x.device) or not cuda.serves(x, ()):
            return x.clone()
        plan, gain = Plan(x), x[0]
        _, copy = enter(plan, Stream(x, None), RmsNorm(gain, 1.0), [x])
        plan.run()
        return copy

    def check_accuracy(self, collective: Collective, tokens: int) -> None:
        """Raises on all ranks if the error exceeds `_TOLERANCE` on any."""
        x = self._rank.zeros(tokens).normal_(generator=self._random)
        total, expected = collective.all_reduce(x), self._nccl(x).float()
        is_accurate = (total - expected).norm() <= _TOLERANCE * expected.norm()
        if not all(self._all_gather(bool(is_accurate))):
            raise WrongSums(f"its sums of {tokens} {INACCURATE_SUMS}")
        self._compare_ranks(total)

    def check_agreement(self, collective: Collective, tokens: int) -> None:
        """Ranks whose sums differ in one bit could route to different experts."""
        x = self._make_order_sensitive_input(tokens)
        self._compare_ranks(collective.all_reduce(x))

    def _make_order_sensitive_input(self, tokens: int) -> torch.Tensor:
        """Inputs whose sum depends on the summation order, even in float32.

        In each element, two ranks hold large values that cancel. A small value that is
        added between those two is rounded away. Elements cycle through all rank pairs.
        """
        rank, world_size = self._rank.peers.rank(), self._rank.peers.size()
        x = self._rank.zeros(tokens)
        x.normal_(std=_SMALL_SUMMAND_STD, generator=self._random)
        pairs = itertools.permutations(range(world_size), 2)
        cycle = [_LARGE_SUMMAND * ((rank == a) - (rank == b)) for a, b in pairs]
        large = x.new_tensor(cycle).repeat(cdiv(x.numel(), len(cycle)))
        return x.add_(large[: x.numel()].view_as(x))

    def _compare_ranks(self, total: torch.Tensor) -> None:
        """Raises on all ranks unless `total` has the same values on all.

        The sign of zero is ignored. FlashInfer reserves +0 for "not yet written", so
        the rank that computes a sum of +0 sends -0 to the others.
        """
        values = total.masked_fill(total == 0, 0).view(torch.uint8).cpu().numpy()
        if len(set(self._all_gather(hashlib.sha256(values.data).digest()))) > 1:
            raise WrongSums(f"its sums of {len(total)} tokens differ between ranks")

    def _all_gather(self, local: object) -> list[object]:
        gathered: list[object] = [None] * self._rank.peers.size()
        dist.all_gather_object(gathered, local, group=self._rank.peers)
        return gathered
