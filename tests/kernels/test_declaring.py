# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A made-up operation is declared, and each reader picks it up with no other edit."""

import re
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.kernels import report
from benchmarks.kernels.cases import Rank
from benchmarks.kernels.timing import Limits
from tests.kernels.launches import recorded
from tests.kernels.test_operations import check_case
from tools.check import compile_kernels
from vllm.kernels.common import kernel_set, self_check
from vllm.kernels.common import operation as declarations
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.batch import Operands
from vllm.kernels.common.dispatch import FastPath, Kernels, KernelSet
from vllm.kernels.common.operation import Case, Cost, Operation, Use, declare

CPU, META = torch.device("cpu"), torch.device("meta")
GPU = torch.device("cuda") if torch.cuda.is_available() else CPU


@triton.jit
def negate_rows(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * WIDTH + columns
    tl.store(out + places, -tl.load(x + places, columns < WIDTH), columns < WIDTH)


def in_triton(x, out):
    negate_rows[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))


def in_torch(x, out):
    torch.neg(x, out=out)


def wrong_in_one_value(x, out):
    in_torch(x, out)
    out[-1, 3] += 1


@dataclass(frozen=True)
class Negate(Operation):
    width: int

    name = "negate"
    kernels = Kernels(cpp=in_torch, triton=in_triton)

    @classmethod
    def cases(cls):
        yield Case(cls(37))

    @classmethod
    def uses(cls, model):
        yield Use("negation", model.layers, cls(model.hidden))

    def operands(self, batch):
        return Operands(x=batch.random(batch.tokens, self.width))

    def run(self, given):
        out = torch.empty_like(given.x)
        self.kernels.choose(out.device, given.x)(given.x, out)
        return out

    def reference(self, given, kernel_set):
        return -given.x.float()

    def cost(self, batch):
        return Cost(nbytes=10**9)


@pytest.fixture(autouse=True)
def declared_alone(monkeypatch):
    declarations.declared()
    monkeypatch.setattr(declarations, "_declared", [])
    monkeypatch.delenv(kernel_set.SETTING, raising=False)
    declare(Negate)


def start(device):
    self_check.check.__wrapped__(Negate(40), torch.float32, device, (1, 3, 20))


@pytest.mark.parametrize(
    "chosen, setting, device",
    [(KernelSet.CPP, "auto", CPU), (KernelSet.TRITON, "triton", GPU)],
)
def test_it_is_dispatched_tested_and_checked(monkeypatch, chosen, setting, device):
    monkeypatch.setenv(kernel_set.SETTING, setting)
    (case,) = declarations.all_cases()
    check_case(case, device, chosen)
    start(device)

    monkeypatch.setattr(Negate.kernels, chosen.name.lower(), wrong_in_one_value)
    with pytest.raises(AssertionError):
        check_case(case, device, chosen)
    message = r"negate \(width 40, 1 tokens .* would give wrong tokens"
    with pytest.raises(self_check.KernelMismatch, match=message):
        start(device)


@pytest.mark.parametrize("kernel", [in_torch, wrong_in_one_value])
def test_its_cuda_kernel_serves_only_if_it_passes(monkeypatch, kernel):
    monkeypatch.setattr(STATUS, "disabled", {})
    monkeypatch.setattr(self_check, "_served_by", defaultdict(set))
    fast = FastPath(kernel, lambda x: len(x) <= 8, KernelGroup.DECODE_GEMM)
    monkeypatch.setattr(Negate.kernels, "cuda", fast)
    monkeypatch.setenv(kernel_set.SETTING, "triton")
    start(GPU)
    assert Negate.kernels.choose(GPU, range(9)) is in_triton
    serving = in_torch if kernel is in_torch else in_triton
    assert Negate.kernels.choose(GPU, range(8)) is serving


def test_it_is_compiled_at_the_shapes_of_glm_5():
    with recorded() as launches:
        compile_kernels.launch_all()
    assert set(launches) == {("negate_rows", (n,)) for n in Negate.compiled_batches}


def test_it_is_timed(capsys):
    report.measure(Rank(GPU, 1, hidden=64), 2, Limits(1e9, 1e9), report.Node())
    assert "| negation | " in capsys.readouterr().out


def gigabytes_and_launches(capsys):
    """By the estimate, for a step."""
    node = report.Node(all_reduce_us=0, launch_us=1e6)
    report.bound(Rank(META, 1), 1, Limits(1e9, 1e9), node)
    gigabytes = float(re.search(r"(\S+) GB a step", capsys.readouterr().out)[1])
    return torch.tensor([gigabytes, node.seconds(tokens=0, hidden=0)])


def test_the_estimate_counts_its_bytes_or_upstreams_launches(monkeypatch, capsys):
    ours = gigabytes_and_launches(capsys)
    monkeypatch.setattr(Negate.kernels, "triton", None)
    upstreams = gigabytes_and_launches(capsys)
    assert (ours - upstreams).tolist() == pytest.approx([78, -78])
    with pytest.raises(ValueError, match="no kernel for meta"):
        Negate.kernels.choose(META)
