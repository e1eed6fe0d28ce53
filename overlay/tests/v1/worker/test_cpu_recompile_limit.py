# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The standalone CPU runner samples on when torch will compile no further variant."""

import pytest
import torch

from vllm.v1.worker.cpu.logprob import _compute_token_ranks, compute_token_logprobs
from vllm.v1.worker.cpu.sampler import _apply_min_p

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture
def logits():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=0):  # as after eight variants
        yield torch.tensor([[0.5, 0.2, 0.3]]).log()
    torch.compiler.reset()


def test_logprobs(logits):
    found = compute_token_logprobs(logits, torch.tensor([[2, 0]]))
    torch.testing.assert_close(found, logits[:, [2, 0]])


def test_ranks(logits):
    assert _compute_token_ranks(logits, torch.tensor([2])).tolist() == [2]


def test_min_p(logits):
    _apply_min_p(logits, torch.tensor([0]), torch.tensor([0.5]))
    assert logits.isfinite().tolist() == [[True, False, True]]
