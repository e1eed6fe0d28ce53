# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs an operation beside its reference, for the start-up check and the tests."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from vllm.kernels.common.batch import Batch, Operands
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import Operation, Results

_REQUESTS = 3


class Outcome(NamedTuple):
    """Row t of `actual` should be row kinds[t] of `expected`."""

    actual: torch.Tensor
    expected: torch.Tensor
    kinds: torch.Tensor
    kernel_set: KernelSet


def _as_tuple(results: Results) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _rows(tensor: torch.Tensor, kinds: torch.Tensor) -> torch.Tensor:
    """`tensor[kinds]` with the tensor's own strides, which a kernel has to honour."""
    rows = tensor.new_empty_strided((len(kinds), *tensor.shape[1:]), tensor.stride())
    return rows.copy_(tensor[kinds.to(tensor.device)])


class _Sample:
    """Operands for one token of each kind, and the reference's results for them."""

    def __init__(self, operation: Operation, batch: Batch) -> None:
        self.operation, self.given = operation, operation.operands(batch)
        # Copied now, since a kernel may write to its operands.
        copies = {
            name: value.to("cpu", copy=True)
            for name, value in vars(self.given).items()
            if isinstance(value, torch.Tensor)
        }
        self._on_the_host = self.given.but(**copies)
        self._expected: dict[tuple[KernelSet, Hashable], Results] = {}

    def repeated(self, kinds: torch.Tensor) -> Operands:
        rows = {
            name: _rows(tensor, kinds)
            for name in self.operation.per_token
            if (tensor := getattr(self.given, name)) is not None
        }
        return self.given.but(**rows)

    def expected(self, kernel_set: KernelSet, tokens: int) -> Results:
        regime = self.operation.regime(kernel_set, tokens)
        if (key := (kernel_set, regime)) not in self._expected:
            given = self._on_the_host.but(regime=regime)
            self._expected[key] = self.operation.reference(given, kernel_set)
        return self._expected[key]


class Trial(NamedTuple):
    operation: Operation
    batch: Batch
    shared: _Sample | None
    """Of the trials that differ only in their number of tokens."""

    def __str__(self) -> str:
        tokens = f"{self.batch.tokens} tokens of {self.batch.dtype}"
        return f"{self.operation.name} ({self.operation.label()}, {tokens})"

    def run(self, first_kind: int = 0) -> Iterator[Outcome]:
        operation, kinds = self.operation, torch.arange(self.batch.tokens)
        if sample := self.shared:
            kinds = (first_kind + kinds) % operation.kinds
        else:
            sample = _Sample(operation, self.batch)
        for given in operation.variants(sample.repeated(kinds)):
            results = _as_tuple(operation.results(given, operation.run(given)))
            kernel_set = operation.kernels.last_choice
            assert kernel_set is not None, f"{operation.name} chose no kernel"
            references = _as_tuple(sample.expected(kernel_set, len(kinds)))
            for actual, expected in zip(results, references, strict=True):
                yield Outcome(actual, expected, kinds, kernel_set)


def trials(
    operation: Operation,
    dtype: torch.dtype,
    device: torch.device,
    batches: Sequence[int],
) -> Iterator[Trial]:
    """`batches` are token counts."""
    for length, counts in operation.trial_sizes(batches).items():
        of_kinds = Batch(
            operation.kinds, dtype, device, length, _REQUESTS, is_trial=True
        )
        shared = _Sample(operation, of_kinds) if operation.per_token else None
        for tokens in counts:
            yield Trial(operation, replace(of_kinds, tokens=tokens), shared)
