# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The start-up check of attention and the indexer. cuda_cases.py has the weights'."""

import pytest
import torch

from vllm.kernels.common import kernel_set
from vllm.kernels.common.self_check import KernelMismatch
from vllm.kernels.sparse_mla import self_check, triton_launch
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.operations import attend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    monkeypatch.setenv(kernel_set.SETTING, "triton")
    monkeypatch.setattr(attend, "_DENSE_KEYS", 80)
    monkeypatch.setattr(self_check, "check", self_check.check.__wrapped__)


def attention(row_bytes=None, top_k=20):
    shapes = 4, 32, 16, top_k, 16, torch.bfloat16, row_bytes
    self_check.check_attention(*shapes, DEVICE, batches=(1, 3))


def fp8_attention():
    attention(Fp8Row(32, 16).nbytes)


def dense_attention():
    attention(top_k=0)


def indexer():
    self_check.check_indexer(4, 32, 8, True, 8, 16, torch.bfloat16, DEVICE)


@pytest.mark.parametrize(
    "check, kernel",
    [
        (attention, "attend"),
        (attention, "store"),
        (fp8_attention, "store_fp8"),
        (dense_attention, "attend"),
        (indexer, "store_keys"),
        (indexer, "score"),
    ],
)
def test_only_a_broken_kernel_ends_the_start(monkeypatch, check, kernel):
    check()
    right = getattr(triton_launch, kernel)

    def broken(*arguments):
        right(*arguments)
        given = [argument for argument in arguments if argument is not None]
        written = given[0 if kernel.startswith("store") else -1]
        written.copy_(written.roll(1, -1))

    monkeypatch.setattr(triton_launch, kernel, broken)
    with pytest.raises(KernelMismatch, match="differs .* would give wrong tokens"):
        check()


def of_the_first_token(value):
    if torch.is_tensor(value):
        return value[:1].expand_as(value).contiguous()
    return value._replace(requests=of_the_first_token(value.requests))


@pytest.mark.parametrize(
    "check, kernel, argument",
    [
        pytest.param(attention, "attend", 0, id="query"),
        pytest.param(attention, "attend", 1, id="RoPE query"),
        pytest.param(attention, "attend", 3, id="request"),
        pytest.param(attention, "attend", 4, id="top-k"),
        pytest.param(indexer, "store_keys", 3, id="indexer's key"),
        pytest.param(indexer, "score", 0, id="indexer's query"),
        pytest.param(indexer, "score", 1, id="indexer's weights"),
        pytest.param(indexer, "score", 3, id="indexer's request"),
    ],
)
def test_tokens_that_are_mixed_up_end_the_start(monkeypatch, check, kernel, argument):
    right = getattr(triton_launch, kernel)

    def mixing(*arguments):
        arguments = list(arguments)
        arguments[argument] = of_the_first_token(arguments[argument])
        right(*arguments)

    monkeypatch.setattr(triton_launch, kernel, mixing)
    with pytest.raises(KernelMismatch, match="would give wrong tokens"):
        check()
