# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The start-up check: an operation's kernels against its reference, at a layer's shape.

The shape is the true one, so this checks, and compiles, the very binaries that serve.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm.kernels.common.backend_report import report_choice
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.cuda_library import LaunchError
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import Operation
from vllm.kernels.common.trials import Trial, trials

# Of `error_of`. Sound kernels stay under a third of this. One misread block among the
# 192 of GLM-5's longest rows gives over three times as much, and a wrong row over 100%.
LIMIT = 0.025
_RUN = 16
_COMPARED_TOKENS = 128
# One token's values can hide a fault by chance, so a smaller batch runs several times.
_LEAST_TOKENS = 3
# Up to here a choice can change between two powers of two.
_SMALL_BATCH = 256


class KernelMismatch(RuntimeError):
    """A kernel does not give its reference's result on this machine."""


class _Check(NamedTuple):
    operation: Operation
    dtype: torch.dtype
    device: torch.device
    batches: tuple[int, ...]


_served_by: dict[KernelGroup, set[_Check]] = defaultdict(set)


@contextlib.contextmanager
def own_defaults() -> Iterator[None]:
    """A model is built on its own device and dtype, and its seed must stay as it is."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(dtype)


def batch_sizes(most: int) -> tuple[int, ...]:
    """Token counts that between them take every tile, default or tuned."""
    powers = [1 << n for n in range((most - 1).bit_length() + 1)]
    sizes = powers + [power + 1 for power in powers if power <= _SMALL_BATCH]
    return tuple(sorted({min(size, most) for size in sizes}))


def compared_tokens(tokens: int) -> torch.Tensor:
    """All of a small batch. Of a large one, the last and some at each tile place."""
    return torch.arange(tokens - 1, -1, -(tokens // _COMPARED_TOKENS | 1))


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The RMS error of the worst run of 16 values, as a share of its row's RMS.

    Rounding errors average out over a run, as they do not in the worst of a million
    single values. A fault is hardly thinned, as it would be over a whole row.
    """
    squares = (actual.cpu().float() - expected).square()
    worst = F.pad(squares, (0, -squares.shape[-1] % _RUN)).unflatten(-1, (-1, _RUN))
    size = expected.square().mean(-1).clamp_min(1e-12)
    return (worst.mean(-1).amax(-1) / size).max().sqrt().item()


def compare(
    what: str, actual: torch.Tensor, expected: torch.Tensor, limit: float = LIMIT
) -> None:
    if not (error := error_of(actual, expected)) <= limit:
        raise KernelMismatch(f"{what} differs from its reference by {error:.0%}")


def fatal(error: KernelMismatch) -> KernelMismatch:
    return KernelMismatch(
        f"{error}, so this GPU would give wrong tokens. Check the driver and the "
        "version of Triton, delete tuned tile settings, and run `make gpu-check`."
    )


def _judge(trial: Trial) -> KernelSet:
    """Returns the kernel set of the first variant, the usual form of a call."""
    firsts, kernel_sets = range(0, _LEAST_TOKENS, trial.batch.tokens), []
    outcomes = chain.from_iterable(map(trial.run, firsts))
    for actual, expected, kinds, kernel_set in outcomes:
        if actual.is_floating_point():
            some = compared_tokens(len(kinds))
            compare(str(trial), actual[some], expected[kinds[some]])
        elif not torch.equal(actual, expected.to(actual.device)[kinds]):
            raise KernelMismatch(f"{trial} differs from its reference")
        kernel_sets.append(kernel_set)
    return kernel_sets[0]


def _run(check: _Check) -> None:
    """If a CUDA kernel fails, its group is disabled, and Triton's must pass."""
    kernels = check.operation.kernels
    paths = kernels.fast_paths()
    for path in paths.values():
        _served_by[path.group].add(check)
    for trial in trials(*check):
        try:
            chosen = _judge(trial)
        except (KernelMismatch, LaunchError) as failure:
            if kernels.last_choice not in paths:
                raise
            disable_group(paths[kernels.last_choice].group, f"CUDA's {failure}")
            return
        num_tokens = trial.batch.tokens
        report_choice(check.operation, chosen, check.dtype, check.device, num_tokens)


@own_defaults()
def disable_group(group: KernelGroup, reason: str) -> None:
    """Checks Triton's kernels wherever those of `group` have served until now."""
    STATUS.disable(group, reason)
    for earlier in _served_by.pop(group, ()):
        _run(earlier)


@functools.cache
@own_defaults()
def check(
    operation: Operation,
    dtype: torch.dtype,
    device: torch.device,
    batches: tuple[int, ...],
) -> None:
    """`batches` are token counts. Layers of the same shape are checked once."""
    try:
        _run(_Check(operation, dtype, device, batches))
    except KernelMismatch as error:
        raise fatal(error) from None
