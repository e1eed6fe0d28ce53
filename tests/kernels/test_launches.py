# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the Triton launchers ask of a GPU at GLM-5's TP=8 shapes. Nothing runs."""

import os
import subprocess
import sys
from math import prod
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.kernels.launches import recorded
from tools.check.compile_kernels import empty, weight
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.gguf import ops, triton_launch
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.moe import Moe

MULTIPROCESSORS = 188
LINEAR_SHAPES = sorted(
    {
        (w.rows, w.columns)
        for use in Matmul.uses(GLM_5_RANK)
        for w in use.operation.weights
    }
)


@pytest.mark.parametrize("rows, columns", LINEAR_SHAPES)
def test_a_dense_matmul_fills_the_gpu(rows, columns):
    for tokens in range(ops.CUDA_TOKENS + 1, 2050):
        with recorded() as launches:
            ops.matmul(empty(tokens, columns), [weight("Q8_0", rows, columns)])
        of_the_smallest_tile = -(-tokens // 16) * -(-rows // 16)
        (launch,) = launches
        assert prod(launch.grid) >= min(MULTIPROCESSORS, of_the_smallest_tile), tokens


@pytest.mark.parametrize("tokens", [8192, 8 * 16_384, 8 * 16_384 - 1])
def test_the_scratch_of_experts_is_bounded(tokens):
    """With DP=8, a batch has the tokens of all ranks."""
    (experts,) = (use.operation for use in Moe.uses(GLM_5_RANK))
    given = experts.operands(Batch(tokens, torch.bfloat16, torch.device("meta")))
    with recorded(), mock.patch.object(triton_launch, "_project") as project:
        experts.run(given)
    outputs = [call.args[2] for call in project.call_args_list]
    for hidden, results in zip(outputs[::2], outputs[1::2], strict=True):
        assert hidden.nbytes + results.nbytes <= 1 << 30
    assert sum(map(len, outputs[1::2])) == 8 * tokens


def test_serving_takes_no_variant_that_the_start_has_not_compiled():
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.late_variants"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "VLLM_GGUF_KERNELS": "triton"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
