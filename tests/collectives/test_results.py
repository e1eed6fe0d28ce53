# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which candidate follows from given times."""

import pytest

from tests.collectives.made_up import ALL, NCCL, ONE_SHOT, P2P, RING, TUNED, trial
from vllm.distributed.collectives.results import Measurements, Trial


def spans(*trials, forced=None):
    found = Measurements(trials, forced).spans()
    return [(trial.name, sizes[0], sizes[-1]) for trial, sizes in found]


def test_each_size_goes_to_the_fastest():
    assert spans(*ALL) == [
        ("b12x-oneshot", 1, 3),
        ("flashinfer", 4, 30),
        ("nccl-p2p", 31, 3235),
        ("b12x-ring", 3236, 8192),
    ]


def test_a_slow_or_failed_candidate_gets_nothing():
    slow, failed = trial("slow", 500, 1.0), Trial("wrong", failure="it is wrong")
    assert spans(NCCL, slow, failed) == [("nccl", 1, 8192)]


def test_a_gain_within_the_noise_changes_nothing():
    tuned = trial("nccl-p2p", 47, 0.97, environment=P2P)
    assert spans(NCCL, tuned, trial("kernel", 47, 0.97)) == [("nccl", 1, 8192)]


def test_nccls_settings_must_win_over_decode_and_prefill_together():
    lopsided = trial("nccl-p2p", 20, 3.0, environment=P2P)
    assert Measurements((NCCL, lopsided)).nccl is NCCL
    assert Measurements((Trial("nccl", failure="hung"), lopsided)).nccl is lopsided


def test_a_named_candidate_gets_all_sizes_that_it_takes():
    expected = [("b12x-oneshot", 1, 64), ("nccl-p2p", 65, 8192)]
    assert spans(TUNED, ONE_SHOT, forced="b12x-oneshot") == expected


def test_beyond_the_measured_sizes_nccl_serves():
    measured = Measurements((TUNED, RING))
    assert measured.fastest(16384) is TUNED
    assert measured.all_reduce_us(16384) == pytest.approx(2 * (23 + 0.6 * 8192))


def test_without_nccl_nothing_is_chosen():
    assert spans(Trial("nccl", failure="hung"), ONE_SHOT) == []


def test_the_table_marks_the_winners():
    table = Measurements((TUNED, ONE_SHOT, Trial("other", failure="it hung"))).table()
    assert table[1].split()[:5] == ["nccl-p2p", "24", "24", "25", "28*"]
    assert table[2].split()[:5] == ["b12x-oneshot", "11*", "14*", "20*", "32"]
    assert table[3].split() == ["other", "it", "hung"]
