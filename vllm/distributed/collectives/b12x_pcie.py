# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The all-reduces of b12x, a part of FlashInfer. They compile themselves, without nvcc.

Each copies its input to a buffer of its own, so no tensor of a graph is registered.
Each call needs a plan for its shape, which a session has compiled and launched once.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from vllm.distributed.collectives.collective import Collective, Rank
from vllm.distributed.collectives.results import PREFILL_TOKENS, Group
from vllm.platforms import current_platform


class _B12x(Collective):
    surface: ClassVar[str]
    """b12x's name of the operation."""
    world_sizes: ClassVar[tuple[int, ...]] = (2, 4, 6, 8)
    _runtime: Any

    @classmethod
    def fits(cls, group: Group) -> bool:
        return (
            len(group.devices) in cls.world_sizes
            and not group.hidden_size % (8 * len(group.devices))
            and current_platform.is_device_capability_family(120, group.devices[0])
        )

    def _prepare(
        self,
        rank: Rank,
        sizes: Iterable[int],
        first_call: Callable[..., Any],
        names_input: bool = True,
    ) -> dict[int, Any]:
        """The plan of each size. `first_call` takes b12x's state and an input."""
        from b12x.comm import pcie
        from b12x.preparation import PreparationSession

        runtime, plans, requests = self._runtime, {}, []
        for tokens in sizes:
            x = rank.zeros(tokens)
            call = {"inp": x} if names_input else {}
            query = pcie.query_from_runtime(runtime, surface=self.surface, call=call)
            plans[tokens] = plan = pcie.plan(query, runtime=runtime)
            first = functools.partial(first_call, x=x)
            requests.append(plan.request(name=f"{tokens} tokens", prepare_call=first))
        # The plans live as long as their session.
        self._session = PreparationSession(
            device=rank.device, autotune=False, compile_workers=0
        )
        self._session.prepare(requests)
        return plans


class OneShot(_B12x):
    """Each rank reads the whole input of every other.

    Rank r adds the inputs in the order r, r + 1, ..., so only two ranks always agree.
    """

    sizes, surface = range(1, 65), "OneshotAllReduce.all_reduce"

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        from b12x.comm import pcie

        sizes = self.get_sizes(rank.group)
        self._runtime = pcie.OneshotAllReduce.from_process_group(
            process_group=rank.peers,
            device=rank.device,
            max_input_bytes=sizes[-1] * rank.zeros(1).nbytes,
            stream_affine=False,  # our callers order their streams
        )
        self._plans = self._prepare(rank, sizes, self._first_call)

    @classmethod
    def get_sizes(cls, group: Group) -> range:
        return cls.sizes if len(group.devices) == 2 else range(0)

    @classmethod
    def loads_from_peers(cls, group: Group) -> bool:
        return True

    def _first_call(self, state: Any, x: torch.Tensor) -> Any:
        from b12x.comm.pcie._oneshot_preparation import _prepare_plain_call

        return _prepare_plain_call(state, inp=x, out=torch.empty_like(x))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self._runtime.all_reduce(x, plan=self._plans[len(x)])


class OneShotNorm(OneShot):
    """The kernel with a fused norm. Only it has the way through two groups of four.

    Its sum is used, and not its norm. The launch that follows an all-reduce is needed
    in any case, to round to int8, and that one norms without a rounding in between.
    """

    sizes, surface = range(1, 33), "OneshotAllReduce.all_reduce_fused_add_rms_norm"

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        self._zeros, self._gain = rank.zeros(self.sizes[-1]), rank.zeros() + 1
        super().__init__(rank)

    @classmethod
    def get_sizes(cls, group: Group) -> range:
        return range(2, 9) if cls._has_owner_reduce(group) else super().get_sizes(group)

    @classmethod
    def loads_from_peers(cls, group: Group) -> bool:
        return not cls._has_owner_reduce(group)

    @staticmethod
    def _has_owner_reduce(group: Group) -> bool:
        """In b12x's `stage_tp8_owner` mode, ranks push, and sum in a fixed order."""
        return (
            len(group.devices) == 8
            and group.hidden_size in (4096, 6144)
            and group.dtype in ("bfloat16", "float16")
        )

    def _operands(self, x: torch.Tensor) -> dict[str, Any]:
        return {
            "inp": x,
            "residual": self._zeros[: len(x)],
            "weight": self._gain,
            "epsilon": 1.0,
            "out": torch.empty_like(x),
            "residual_out": torch.empty_like(x),
        }

    def _first_call(self, state: Any, x: torch.Tensor) -> Any:
        from b12x.comm.pcie._oneshot_preparation import _prepare_fused_call

        return _prepare_fused_call(state, **self._operands(x))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        _, total = self._runtime.all_reduce_fused_add_rms_norm(
            **self._operands(x), plan=self._plans[len(x)]
        )
        return total


class TwoShot(_B12x):
    """Each of four ranks sums a quarter, and the others read it."""

    sizes, surface = range(1, 129), "PCIeTwoShotBF16.all_reduce"
    world_sizes = (4,)

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        from b12x.comm import pcie
        from b12x.comm.pcie._twoshot_preparation import prepared_call

        # It divides whole rows among the ranks, so each token is four of its rows.
        self._runtime = pcie.PCIeTwoShotBF16.from_exchange_group(
            exchange_group=rank.peers,
            device=rank.device,
            max_rows=4 * self.sizes[-1],
            row_elems=rank.group.hidden_size // 4,
        )
        self._plans = self._prepare(
            rank,
            self.sizes,
            lambda state, x: prepared_call(state, payload=x, out=torch.empty_like(x)),
        )

    @classmethod
    def fits(cls, group: Group) -> bool:
        return group.dtype == "bfloat16" and super().fits(group)

    @classmethod
    def loads_from_peers(cls, group: Group) -> bool:
        return True

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        plan = self._plans[len(x)]
        with self._runtime.capture(plan=plan):  # outside a graph, this does nothing
            return self._runtime.all_reduce(x, torch.empty_like(x), plan=plan)


class CopyRing(_B12x):
    """A ring whose hops the copy engines make, for the sizes of prefill."""

    sizes = range(PREFILL_TOKENS[0], PREFILL_TOKENS[-1] + 1)
    surface = "DmaAllReduce.all_reduce"

    def __init__(self, rank: Rank, tuning: Any = None) -> None:
        from b12x.comm import pcie
        from b12x.comm.pcie._dma_preparation import prepared_call

        self._runtime = pcie.DmaAllReduce(
            exchange_group=rank.peers,
            device=rank.device,
            max_bytes=self.sizes[-1] * rank.zeros(1).nbytes,
            fp8="off",  # whatever B12X_PCIE_DMA_FP8 says
        )
        (self._plan,) = self._prepare(
            rank,
            [1],  # one plan serves all sizes
            lambda state, x: prepared_call(state, inp=x, out=torch.empty_like(x)),
            names_input=False,
        ).values()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self._runtime.all_reduce(x, plan=self._plan)
