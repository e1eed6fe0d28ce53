# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How an operation is declared. Each has a file in `vllm/kernels/*/operations/`.

| Reader | Takes from the declaration |
| --- | --- |
| Dispatch | `kernels` |
| The start-up check | `operands`, `run` and `reference`, at a layer's true shape |
| The tests | The same at `cases`, within `tolerance`, on each kernel set |
| The compile checks | `operands` and `run`, at `uses` in GLM-5 |
| Benchmarks and the tuner | The same, with `cost`, `elsewhere` and `baselines` |
| `--bound` | `cost`, at `uses` in GLM-5 |
"""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import Kernels, KernelSet
from vllm.kernels.common.model_shape import ModelShape

Call = Callable[[], torch.Tensor]
Results: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...]
"""Each has a row for each token. Integers must match their reference exactly."""

# One rounding of the weights and one of the result, for 8 and 11 significant bits.
ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


class Cost(NamedTuple):
    nbytes: int
    """The weights or cache rows that a call has to read or write.

    An operation that has neither counts its activations.
    """
    flops: int = 0


class Case(NamedTuple):
    """A small shape for the tests, with sizes that no tile divides."""

    operation: "Operation"
    batches: tuple[int, ...] = (1, 9)
    dtype: torch.dtype = torch.float32


class Use(NamedTuple):
    """One place where a model calls an operation."""

    name: str
    per_step: int
    operation: "Operation"
    sampled_only: bool = False
    """Whether it gets only each request's last token."""


class Operation(ABC):
    """Each subclass is an operation: a frozen dataclass, whose fields are a shape."""

    name: ClassVar[str]
    kernels: ClassVar[Kernels]

    per_token: ClassVar[tuple[str, ...]] = ()
    """The operands with a row for each token, if no token's result depends on another.

    A trial then repeats `kinds` tokens, so a large batch's reference takes no time.
    """
    kinds: ClassVar[int] = 13
    """A prime, so that no tile's size is a multiple of it."""
    compiled_batches: ClassVar[tuple[int, ...]] = (1, 32, 128, 8192)
    """Token counts for the compile checks. Each dtype is compiled at the first."""

    @classmethod
    @abstractmethod
    def cases(cls) -> Iterator[Case]: ...

    @classmethod
    @abstractmethod
    def uses(cls, model: ModelShape) -> Iterator[Use]: ...

    @abstractmethod
    def operands(self, batch: Batch) -> Operands:
        """Random ones, on the batch's device."""

    @abstractmethod
    def run(self, given: Operands) -> Results:
        """Calls the operation as a layer does. Benchmarks time this."""

    @abstractmethod
    def reference(self, given: Operands, kernel_set: KernelSet) -> Results:
        """What that kernel set should give, in plain torch. Tensors are on the CPU."""

    @abstractmethod
    def cost(self, batch: Batch) -> Cost: ...

    def label(self) -> str:
        """The shape, for messages."""
        return ", ".join(f"{field} {size}" for field, size in vars(self).items())

    def regime(self, kernel_set: KernelSet, tokens: int) -> Hashable:
        """Tells apart the batches that a kernel set rounds differently.

        In a trial, `reference` finds it as `given.regime`.
        """
        return None

    def results(self, given: Operands, returned: Results) -> Results:
        """What to compare with the reference, where that is not what `run` returned."""
        return returned

    def tolerance(self, dtype: torch.dtype, kernel_set: KernelSet) -> float:
        """The tests' limit on a row's error, as a share of its norm."""
        return ROUNDING[dtype]

    def trial_sizes(self, batches: Sequence[int]) -> dict[int, Sequence[int]]:
        """The token counts to try, by the context's length. They take every tile."""
        return {1: batches}

    def variants(self, given: Operands) -> Iterator[Operands]:
        """Each form of the same call for which a launcher picks other tiles."""
        yield given

    def elsewhere(self, given: Operands, copy: int) -> Operands:
        """The same work on other weights or cache rows, which no cache holds yet."""
        return given

    def baselines(self, batch: Batch, copies: Sequence[Operands]) -> list[Call]:
        """How plain torch would do the work of each copy, on unpacked weights."""
        return []


_Declared = TypeVar("_Declared", bound=type[Operation])
_declared: list[type[Operation]] = []


def declare(operation: _Declared) -> _Declared:
    _declared.append(operation)
    return operation


@functools.cache
def _import_declarations() -> None:
    # Not resolved: in an editable install, this file is a link.
    for path in Path(__file__).parents[1].glob("*/operations/[!_]*.py"):
        importlib.import_module(f"vllm.kernels.{path.parts[-3]}.operations.{path.stem}")


def declared() -> list[type[Operation]]:
    _import_declarations()
    return sorted(_declared, key=lambda operation: operation.__module__)


def all_cases() -> list[Case]:
    return [case for operation in declared() for case in operation.cases()]


def all_uses(model: ModelShape) -> list[Use]:
    return [use for operation in declared() for use in operation.uses(model)]
