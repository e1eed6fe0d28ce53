# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The checks on the libraries' transcribed arithmetic. Each rank is a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.collectives import arithmetic
from vllm.distributed.collectives import checks
from vllm.distributed.collectives.collective import Rank
from vllm.distributed.collectives.results import Group

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def run_checks(kernel, world_size, dtype, names, tokens=1):
    """Returns each rank's first failure, or None."""
    barrier, slots = threading.Barrier(world_size, timeout=120), [None] * world_size
    group = Group(tuple(range(world_size)), dtype=dtype)

    def all_gather_object(gathered, local, group):
        slots[group.rank()] = local
        barrier.wait()
        gathered[:] = slots
        barrier.wait()

    def run_rank(index):
        peers = SimpleNamespace(rank=lambda: index, size=lambda: world_size)

        def gather(x):
            all_gather_object(inputs := [], x, peers)
            return inputs

        def reference(x):
            return torch.stack(gather(x)).double().sum(0).to(x.dtype)

        collective = SimpleNamespace(all_reduce=lambda x: kernel(gather(x), index))
        rank = Rank(group, peers, torch.device("cpu"), None)
        checker = checks.Checker(rank, reference)
        try:
            for name in names:
                getattr(checker, name)(collective, tokens)
        except checks.WrongSums as error:
            return str(error)

    with (
        mock.patch.object(checks.dist, "all_gather_object", all_gather_object),
        ThreadPoolExecutor(world_size) as pool,
    ):
        return list(pool.map(run_rank, range(world_size)))


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize(
    "kernel, world_size",
    [
        (arithmetic.flashinfer_two_ranks, 2),
        (arithmetic.flashinfer_one_shot, 8),
        (arithmetic.flashinfer_reduce_scatter, 4),
        (arithmetic.flashinfer_reduce_scatter, 8),
        (arithmetic.flashinfer_islands, 8),
        (arithmetic.b12x_pull, 2),
        (arithmetic.b12x_owner_reduce, 8),
        (arithmetic.b12x_two_shot, 4),
    ],
)
def test_checks_with_agreeing_kernel_pass(kernel, world_size, dtype, tokens):
    names = "check_eagerly", "check_accuracy", "check_agreement"
    assert run_checks(kernel, world_size, dtype, names, tokens) == [None] * world_size


@pytest.mark.parametrize(
    "kernel", [arithmetic.flashinfer_reduce_scatter, arithmetic.flashinfer_islands]
)
def test_flashinfer_zero_sum_differs_in_sign_between_ranks(kernel, dtype):
    inputs = [
        torch.full((1, 8), (-1) ** i, dtype=getattr(torch, dtype)) for i in range(8)
    ]
    first, second = kernel(inputs, 0), kernel(inputs, 1)
    assert torch.equal(first, second)
    assert not torch.equal(first.signbit(), second.signbit())


@pytest.mark.parametrize("world_size", [4, 6, 8])
@pytest.mark.parametrize("kernel", [arithmetic.b12x_pull, arithmetic.b12x_stage_push])
def test_agreement_with_rank_dependent_order_fails(kernel, world_size, dtype):
    failures = run_checks(kernel, world_size, dtype, ["check_agreement"])
    assert failures == ["its sums of 1 tokens differ between ranks"] * world_size


@pytest.mark.parametrize("index", range(1, 7))
def test_agreement_with_two_summands_swapped_on_one_rank_fails(index, dtype):
    def kernel(inputs, rank):
        if rank == 5:
            inputs[index], inputs[index + 1] = inputs[index + 1], inputs[index]
        return arithmetic.b12x_pull(inputs, 0)

    failures = run_checks(kernel, 8, dtype, ["check_agreement"])
    assert failures == ["its sums of 1 tokens differ between ranks"] * 8


@pytest.mark.parametrize("value", [1000, float("nan")])
def test_accuracy_with_one_corrupt_rank_fails_on_all_ranks(value, dtype):
    def kernel(inputs, rank):
        total = arithmetic.b12x_two_shot(inputs, rank)
        if rank == 3:
            total[0, 0] = value
        return total

    failures = run_checks(kernel, 4, dtype, ["check_accuracy"])
    assert failures == ["its sums of 1 tokens lose accuracy"] * 4
