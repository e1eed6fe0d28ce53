# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The kernel benchmarks, the tuner and the report run. No speed is asserted."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks.kernels import report, tune
from benchmarks.kernels.cases import Case, Rank
from benchmarks.kernels.timing import Limits
from tools.check import gpu_check
from vllm.kernels.common import native, tuning
from vllm.kernels.common.dispatch import Kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = {"hidden": 256, "q_lora": 32, "heads": 1, "experts": 16, "mlp_width": 32}
needs_kernels = pytest.mark.skipif(
    DEVICE.type == "cpu" and not native.library_path("scalar").exists(),
    reason="a bare checkout has no C++ kernels",
)


@needs_kernels
@pytest.mark.parametrize("tokens, fp8", [(2, True), (257, False)])
def test_each_kernel_is_timed_beside_its_baseline(capsys, tokens, fp8):
    rank = Rank(DEVICE, 1, 64, fp8_cache=fp8, vocabulary=48, top_k=32, **SIZES)
    report.measure(rank, tokens, Limits.measure(DEVICE, 4096), report.Node())
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split(" | ")[0]: line for line in lines if "% of" in line}
    for name in ("o", "k_b", "experts", "indexer", "attention"):
        assert rows[f"| {name}"].endswith("× |")
    assert "Projection for the node" in lines[-1]


def test_a_step_of_one_token_reads_what_glm_5_holds_on_a_rank():
    cases = {case.name: case for case in Rank(torch.device("meta"), 1).cases(1)}
    assert cases["q_a, kv_a"].nbytes == (2048 + 576) * 6144 * 34 // 32
    assert cases["experts"].nbytes == 8 * 6144 * (2 * 144 + 176)
    assert cases["attention"].nbytes == 2048 * 1152
    assert cases["indexer"].nbytes == 32_768 * 256
    of_32 = {case.name: case for case in Rank(torch.device("meta"), 1).cases(32)}
    assert of_32["experts"].nbytes == cases["experts"].nbytes // 8 * 163
    assert cases["k_b"].nbytes == 8 * 512 * 192 * 34 // 32


@needs_kernels
def test_the_copies_of_a_call_read_other_weights():
    rank = Rank(DEVICE, 1 << 20, vocabulary=48, **SIZES)
    cases = (case for case in rank.cases(1) if case.name in ("o", "experts"))
    dense, experts = itertools.islice(cases, 2)
    with mock.patch.object(Kernels, "choose") as choose:
        for call in (*dense.calls, *experts.calls):
            call()
    *products, first, second = (c.args for c in choose.return_value.call_args_list)
    addresses = {weights[0].data.data_ptr() for _, weights, _ in products}
    assert len(addresses) * dense.nbytes >= rank.cold_bytes
    assert not set(first[4][0].tolist()) & set(second[4][0].tolist())


def test_the_tuner_keeps_the_fastest_setting_that_is_right(monkeypatch):
    costs = {"plain": 10, "fast": 5, "wrong": 1, "small": 0, "large": -2, "same": -2.01}
    spent = []

    def call():
        chosen = [tuning.choose(DEVICE, "a: x", ("fast", "plain", "wrong"), "plain")]
        if chosen == ["fast"]:
            chosen += [
                tuning.choose(DEVICE, "b: x", ("small", "large", "same"), "small")
            ]
        spent.append(sum(costs[option] for option in chosen))
        return torch.tensor([[2.0 if "wrong" in chosen else 1.0]])

    monkeypatch.setattr(
        tune, "seconds_each", lambda calls, _: (calls[0](), spent[-1])[1]
    )
    best = tune.tune(Case("case", 1, 1, 1, [call], []), DEVICE)
    assert best == {"a: x": "fast", "b: x": "large"}


def test_gpu_check_runs_the_offload_test():
    *_, (_, command) = gpu_check.stages(is_installed=True)
    command += ["--collect-only"]
    listed = subprocess.check_output(command, cwd=gpu_check.ROOT, text=True)
    assert "offloaded_to_the_host" in listed and "interpreter" not in listed


def test_the_report_holds_every_stage_and_its_verdict(tmp_path):
    stages = [
        ("First", [sys.executable, "-c", "exit('broken')"]),
        ("Second", ["no-such-program"]),
        ("Third", [sys.executable, "-c", "print('figures')"]),
    ]
    assert not gpu_check.run(stages, "A card", path := tmp_path / "report.md")
    for part in (
        "First: FAILED",
        "broken",
        "Second: FAILED",
        "Third: passed",
        "figures",
    ):
        assert part in path.read_text()
