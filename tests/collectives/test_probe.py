# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Candidates with faults, in real processes on the rehearsal's cards, over gloo."""

import contextlib
import os
import sys
import uuid
from unittest import mock

import psutil
import pytest

from tests.collectives import stand_ins
from tests.models import ROOT
from vllm.distributed.collectives import b12x_pcie, measuring
from vllm.distributed.collectives.candidates import Candidate
from vllm.distributed.collectives.collective import Nccl
from vllm.distributed.collectives.results import TOKENS, Group

pytestmark = pytest.mark.xdist_group("probe")

GROUP, MARK = Group((0, 1), hidden_size=32), uuid.uuid4().hex
P2P = {"NCCL_P2P_LEVEL": "SYS"}
FAULTS = {
    "WrongOnOneRank": "its sums of 1 tokens are wrong eagerly",
    "WrongBetweenSizes": "its sums of 3 tokens are wrong eagerly",
    "StaleInGraph": "its sums of 1 tokens are wrong in a graph",
    "OneBuffer": "its sums of 1 tokens are wrong eagerly",
    "InPlace": "its sums of 1 tokens are wrong eagerly",
    "Lossy": "its sums of 1 tokens lose accuracy",
    "RoundsByRank": "its sums of 1 tokens differ between ranks",
    "Missing": "ModuleNotFoundError: No module named 'an_absent_library'",
    "Crashes": "it crashed (Killed)",
    "HangsInCompiler": "it hung for 1 s",
    "Hangs": "it hung for 1 s",
}


def candidate(name, **options):
    return Candidate(name, getattr(stand_ins, name), **options)


def run_probe(group, candidates):
    path = f"{ROOT}/tools/check/rehearsal/site{os.pathsep}{ROOT}"
    with mock.patch.dict(os.environ, PYTHONPATH=path, MARK=MARK):
        return measuring.measure(group, candidates=candidates)


@pytest.fixture(scope="module")
def measured():
    candidates = [
        candidate("Slow"),
        Candidate("nccl", stand_ins.Missing),
        Candidate("nccl-p2p", Nccl, P2P),
        *map(candidate, [*FAULTS, "DoesNotCompile"]),
        Candidate("spared", stand_ins.Sound, after="Hangs"),
        Candidate("skipped", stand_ins.Sound, after="WrongOnOneRank"),
        candidate("Sound", after="Crashes"),
        Candidate("slow", stand_ins.Slow),
    ]
    return run_probe(GROUP, candidates)


@pytest.fixture
def trials(measured):
    return {trial.name: trial for trial in measured.trials}


def marked_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MARK") == MARK and process.pid != os.getpid():
                found.append(process.cmdline())
    return list(filter(None, found))  # one that is just ending has no command


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_named(trials, name):
    assert (trials[name].failure, trials[name].microseconds) == (FAULTS[name], {})
    assert trials[name].hung == name.startswith("Hangs")
    is_corrupt = FAULTS[name].startswith("its sums") and name != "RoundsByRank"
    assert trials[name].has_wrong_sums == is_corrupt


def test_a_compilers_output_is_cut_to_a_line(trials):
    failure = trials["DoesNotCompile"].failure
    assert failure.startswith("RuntimeError: Ninja build failed. flags")
    assert failure.endswith("no nvcc") and len(failure) < 400


def test_sound_ones_pass_after_all_that(measured, trials):
    assert measured.nccl is trials["nccl-p2p"]
    assert tuple(measured.nccl.microseconds) == TOKENS
    assert list(trials["Sound"].microseconds) == [1, 2, 4]


def test_others_run_under_nccls_best_settings(trials):
    assert trials["Sound"].tuning == {"p2p": "SYS"}
    assert trials["Slow"].failure == "not tried, as NCCL failed"


def test_the_slowest_rank_gives_the_time(trials):
    assert trials["slow"].microseconds[1] >= 1e6 * stand_ins.DELAY


def test_what_would_hang_the_same_way_is_spared(trials):
    assert trials["spared"].failure == "not tried, as Hangs hung"


def test_probe_after_wrong_sums_skips_dependent_candidate(trials):
    assert trials["skipped"].failure == "not tried, as WrongOnOneRank gave wrong sums"


def test_probe_with_four_ranks_accepts_only_agreeing_collectives():
    expected = {
        "NegativeZero": None,
        "RestrictedSizes": None,
        "RotatedOrderAtOneToken": "its sums of 1 tokens differ between ranks",
        "RotatedOrderInGraph": "its sums of 1 tokens differ between ranks",
        "RotatedOrderBetweenSizes": "its sums of 3 tokens differ between ranks",
    }
    candidates = [Candidate("nccl", Nccl), *map(candidate, expected)]
    candidates.append(Candidate("b12x-oneshot", b12x_pcie.OneShot))
    group = Group((0, 1, 2, 3), hidden_size=32)
    nccl, *trials, one_shot = run_probe(group, candidates).trials
    assert nccl.failure is None and one_shot.is_unsupported
    assert {trial.name: trial.failure for trial in trials} == expected
    assert list(trials[1].microseconds) == [2, 4]


def test_no_rank_or_compiler_is_left(measured):
    assert marked_processes() == []


def with_python(tmp_path, monkeypatch, script):
    program = tmp_path / "python"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setenv("MARK", MARK)


def test_a_probe_that_dies_costs_only_its_results(tmp_path, monkeypatch):
    with_python(tmp_path, monkeypatch, "echo first; echo no driver >&2; exit 3")
    (trial,) = measuring.measure(GROUP, candidates=[candidate("Sound")]).trials
    assert trial.failure == "the probe ended with status 3: no driver"


def test_a_probe_that_hangs_is_ended(tmp_path, monkeypatch):
    with_python(tmp_path, monkeypatch, "sleep 600")
    monkeypatch.setattr(measuring, "_GRACE_SECONDS", 0.3)
    (trial,) = measuring.measure(GROUP, 0, [candidate("Sound")]).trials
    assert trial.is_skipped and marked_processes() == []
