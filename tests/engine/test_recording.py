# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A recording gives what running the code again would."""

import pytest
import torch

from vllm.kernels.layer import ops as small_ops
from vllm.v1.worker.cpu.recording import Recording


@torch.library.custom_op("vllm::reads_its_input", mutates_args=())
def reads_its_input(x: torch.Tensor) -> torch.Tensor:
    return x * x.tolist()[0]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_kernels_copies_views_and_updates_are_repeated(mode):
    weight, calls = torch.randn(12), []

    def step(x, total):
        calls.append(1)
        copied = x.transpose(0, 1).reshape(4, 12)
        normed = small_ops.rms_norm(copied.half().float().contiguous(), weight, 0.1)
        largest, places = normed.max(dim=1)
        out = torch.zeros(4, 12)
        out[:, 3:] += normed[:, :9] * largest[:, None] + places[:, None]
        total += out
        return out * total[places % 4]

    with mode():
        x, total, expected_total = torch.randn(6, 4, 2), *torch.zeros(2, 4, 12)
        recording = Recording(lambda: step(x, total))
        assert torch.equal(recording.result, step(x, expected_total))
        for _ in range(3):
            expected = step(x.normal_(), expected_total)
            calls.clear()
            assert torch.equal(recording.replay(), expected) and not calls


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: torch.ops.vllm.reads_its_input(x),
        lambda x: x[x > 0],
        lambda x: x.clone().unsqueeze_(0),
    ],
)
def test_code_that_reads_values_is_not_repeated(mode, step):
    with mode():
        x = torch.arange(3.0)
        recording = Recording(lambda: step(x))
    with pytest.raises(RuntimeError, match="cannot repeat"):
        recording.replay()
