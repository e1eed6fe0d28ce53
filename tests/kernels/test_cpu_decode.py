# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the C++ kernels do to read memory faster changes no bit of a result."""

import mmap
import re
from pathlib import Path

import pytest
import torch

from tests.kernels.test_packed import every_format, weight
from vllm.kernels.gguf import cpu, ops
from vllm.kernels.gguf.samples import odd_width


@pytest.fixture
def on_threads(kernels):
    """Gives what a function returns on 1 to 64 threads, so with 3 to 1 strands."""
    if not kernels.int8_inputs:
        pytest.skip("only the C++ kernels have strands")
    before = torch.get_num_threads()

    def each(function):
        for threads in (1, 2, 5, 64):
            torch.set_num_threads(threads)
            yield function()

    yield each
    torch.set_num_threads(before)


def check_alone(on_threads, product):
    """`product` takes a slice of the tokens."""
    together = product(slice(None))
    for alone in on_threads(lambda: product(slice(1))):
        assert torch.equal(alone, together[:1])


@every_format
@pytest.mark.parametrize("panels", [4, 11])
def test_one_token_gets_what_it_gets_in_a_batch(kernels, on_threads, name, panels):
    packed, _ = weight(kernels, name, 16 * panels - 5, odd_width(name))
    x = torch.randn(2, packed.columns)
    check_alone(on_threads, lambda tokens: ops.matmul(x[tokens], [packed]))


def test_strands_cross_heads_with_their_own_factors(kernels, on_threads):
    packed, _ = weight(kernels, "Q8_0", 5, 20, 96)
    packed, x = packed.with_factors(torch.rand(5)), torch.randn(2, 5, 96)
    check_alone(on_threads, lambda tokens: ops.matmul_by_head(x[tokens], packed))


@pytest.mark.parametrize(
    "ids",
    [
        [[0, 1, 2], [0, 1, 2]],  # the batch has no bundles
        [[0, 1, 2], [2, 3, 4]],  # it has, around the expert with two tokens
    ],
)
def test_experts_of_one_token_and_of_two(kernels, on_threads, ids):
    shapes = ("Q4_K", 160, 256), ("F16", 160, 256), ("Q5_0", 170, 160)
    packed = [weight(kernels, name, 5, *shape)[0] for name, *shape in shapes]
    x, ids, scales = torch.randn(2, 256), torch.tensor(ids), torch.rand(2, 3)
    check_alone(on_threads, lambda t: ops.moe(x[t], *packed, ids[t], scales[t]))


def advised_bytes(tensor):
    """How much of it lies in mappings that ask for huge pages."""
    pattern = r"^([\da-f]+)-([\da-f]+) .*?^VmFlags:([^\n]*)"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return sum(
        max(0, min(end, int(last, 16)) - max(start, int(first, 16)))
        for first, last, flags in mappings
        if "hg" in flags.split()
    )


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
@pytest.mark.parametrize("pages, advised", [(1024, 1023), (100, 0), (0, 0)])
def test_only_a_large_weights_own_pages_are_advised(pages, advised):
    memory = mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    cpu.prefer_huge_pages(whole[64 : 64 + pages * mmap.PAGESIZE])
    assert advised_bytes(whole) == advised * mmap.PAGESIZE
