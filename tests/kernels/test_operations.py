# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each declared operation against its reference, at its cases, on each kernel set."""

from importlib.util import find_spec

import pytest
import torch

from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import all_cases
from vllm.kernels.common.trials import trials
from vllm.kernels.gguf.samples import Shape

# Grids come from the gguf package, which a bare checkout may lack.
needs_gguf = pytest.mark.skipif(not find_spec("gguf"), reason="gguf is not installed")


def formats_in(operation):
    """Of its packed weights."""
    fields = (f if type(f) is tuple else [f] for f in vars(operation).values())
    return [part.format for field in fields for part in field if type(part) is Shape]


def each_of(cases):
    parameters = [
        pytest.param(
            case,
            id=f"{case.operation.name}: {case.operation.label()}, {case.dtype}",
            marks=[needs_gguf] * any(f.has_grid for f in formats_in(case.operation)),
        )
        for case in cases
    ]
    return pytest.mark.parametrize("case", parameters)


def assert_rows_close(actual, expected, error):
    distance = (actual.cpu().float() - expected).norm(dim=-1)
    size = expected.norm(dim=-1)
    assert (distance <= error * size).all(), distance / size


def check_case(case, device, kernel_set):
    operation, batches, dtype = case
    tried = 0
    for trial in trials(operation, dtype, torch.device(device), batches):
        for actual, expected, kinds, chosen in trial.run():
            assert chosen is kernel_set and actual.shape == expected[kinds].shape, trial
            if expected.is_floating_point():
                error = operation.tolerance(dtype, kernel_set)
                assert_rows_close(actual, expected[kinds], error)
            else:
                assert torch.equal(actual.cpu(), expected[kinds]), trial
            tried += 1
    assert tried


@each_of(all_cases())
def test_the_kernel_gives_the_references_result(kernels, case):
    kernel_set = KernelSet.CPP if kernels.int8_inputs else KernelSet.TRITON
    if kernel_set is KernelSet.TRITON and case.operation.kernels.triton is None:
        pytest.skip("a GPU runs upstream's kernel")
    check_case(case, kernels.device, kernel_set)
