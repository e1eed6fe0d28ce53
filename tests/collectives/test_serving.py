# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A worker's side, with made-up times. Ranks are forked, and talk over gloo."""

import multiprocessing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.collectives.made_up import FLASHINFER, ONE_SHOT, RING, TUNED, trial
from vllm.distributed.collectives import candidates, serving
from vllm.distributed.collectives.choice import Choice, Unmeasured
from vllm.distributed.collectives.collective import Collective, Rank
from vllm.distributed.collectives.results import (
    NO_TIME,
    RANK_DEPENDENT_ORDER,
    Group,
    Measurements,
    Trial,
)
from vllm.kernels.common.backend_status import BackendRecord, BackendStatus
from vllm.v1.worker import ubatching

GROUP = Group((0, 1), hidden_size=32)
RANK = Rank(GROUP, None, torch.device("cpu"), None)


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    cuda = mock.Mock(**{"is_current_stream_capturing.return_value": False})
    for name in ("current_stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.accelerator, "synchronize", cuda.synchronize)
    return cuda


@pytest.fixture(autouse=True)
def status(monkeypatch):
    monkeypatch.setattr(serving, "STATUS", BackendStatus())
    return serving.STATUS


class Gloo(Collective):
    sizes = range(1, 257)

    def __init__(self, rank=None, tuning=None):
        self.tuning = tuning

    def all_reduce(self, x):
        dist.all_reduce(total := x.clone())
        return total


class WrongOnRankOne(Gloo):
    def all_reduce(self, x):
        return super().all_reduce(x) + dist.get_rank()


def serve(index, folder, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", world_size=2, rank=index)
    stock = trial(candidates.STOCK, 20, 0.5, (64, 128))
    measured = Measurements((TUNED, stock, ONE_SHOT, FLASHINFER))
    rank, nccl = RANK._replace(peers=dist.group.WORLD), Gloo(tuning="nccl")
    by_tokens = serving.open_winners(measured, rank, nccl)._by_tokens
    tunings = {n: by_tokens[n] and by_tokens[n].tuning for n in (1, 30, 31, 100, 8192)}
    results.put((tunings, serving.STATUS.get_records()))


def test_what_fails_on_one_rank_is_left_out_on_all(tmp_path, monkeypatch):
    kinds = {"b12x-oneshot": WrongOnRankOne, "flashinfer": Gloo}
    known = [candidates.Candidate(*each) for each in kinds.items()]
    monkeypatch.setattr(candidates, "CANDIDATES", known)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for index in range(2):
        arguments = index, tmp_path, results
        context.Process(target=serve, args=arguments, daemon=True).start()
    tuned = FLASHINFER.tuning
    expected = {1: tuned, 30: tuned, 31: "nccl", 100: None, 8192: "nccl"}
    reason = "b12x-oneshot: its sums of 1 tokens are wrong eagerly"
    records = [
        BackendRecord("all_reduce", "flashinfer", reason, True, "decode"),
        BackendRecord("all_reduce", "nccl-p2p", reason, True, "decode"),
        BackendRecord("all_reduce", "nccl-p2p", reason, True, "prefill"),
        BackendRecord("all_reduce", "vllm-custom", reason, True, "decode"),
    ]
    assert [results.get(timeout=120) for _ in range(2)] == 2 * [(expected, records)]


def test_it_declines_what_was_not_checked():
    chosen = serving.MeasuredAllReduce(RANK, {1: Gloo(), 2: Gloo(), 3: None})
    assert chosen.should_use(RANK.zeros(2))
    wide = torch.zeros(2, 64, dtype=torch.bfloat16)
    others = [wide, wide[:, :32], wide[:1, :32], RANK.zeros(2).float(), RANK.zeros()]
    others += [RANK.zeros(0), RANK.zeros(3), RANK.zeros(4), RANK.zeros(1, 2)]
    assert not any(map(chosen.should_use, others))


def test_a_split_step_goes_to_upstream():
    chosen = serving.MeasuredAllReduce(RANK, {2: Gloo()})
    with mock.patch.dict(ubatching._THREAD_ID_TO_CONTEXT, {1: 0}):
        assert not chosen.should_use(RANK.zeros(2))
    assert chosen.should_use(RANK.zeros(2))


def test_calls_on_different_streams_are_ordered(cuda):
    first, second = cuda.current_stream(), mock.Mock()
    chosen = serving.MeasuredAllReduce(RANK, {1: mock.Mock()})
    for stream, is_capturing in [(first, 0), (second, 1), (second, 0), (first, 0)]:
        cuda.current_stream.return_value = stream
        cuda.is_current_stream_capturing.return_value = is_capturing
        chosen.all_reduce(RANK.zeros(1))
    second.wait_stream.assert_called_once_with(first)
    first.wait_stream.assert_called_once_with(second)


@pytest.mark.parametrize(
    "ranks, replica, expected",
    [([0, 1], 0, 0), ([2, 3], 0, 1), ([6, 7], 1, 3), ([0, 1], 1, 2)],
)
def test_a_group_finds_its_own_measurements(monkeypatch, ranks, replica, expected):
    """Two replicas of two stages. Those of a dense model each count their own ranks."""
    monkeypatch.setattr(serving, "open_winners", lambda measured, *_: measured)
    chosen = Choice({}, [(GROUP, index) for index in range(4)])
    config = SimpleNamespace(
        model_config=SimpleNamespace(gguf_all_reduce=chosen),
        parallel_config=SimpleNamespace(
            world_size=4, tensor_parallel_size=2, data_parallel_index=replica
        ),
    )
    group = mock.Mock(unique_name="tp:0", ranks=ranks, fi_pcie_ipc_ar_comm=None)
    group.ca_comm = None
    assert serving.measured_all_reduce(group, config) == expected
    assert serving.measured_all_reduce(group, None) is None
    group.unique_name = "dp:0"
    assert serving.measured_all_reduce(group, config) is None
    group.unique_name, group.fi_pcie_ipc_ar_comm = "tp:0", "upstream's"
    assert serving.measured_all_reduce(group, config) == "upstream's"


def open_group(trials=(), excluded=(), world_size=8, **model):
    """Runs the communicator's hook, with mock collectives. Returns the communicator."""
    if trials:
        group = Group(tuple(range(world_size))), Measurements(trials)
        model["gguf_all_reduce"] = Choice({}, [group], excluded)
    parallel = SimpleNamespace(
        world_size=world_size, tensor_parallel_size=world_size, data_parallel_index=0
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(**model), parallel_config=parallel
    )
    communicator = mock.Mock(unique_name="tp:0", ranks=[0], fi_pcie_ipc_ar_comm=None)
    communicator.ca_comm.disabled = False
    with mock.patch.object(serving, "_open"):
        serving.measured_all_reduce(communicator, config)
    return communicator


def test_status_without_failures_lists_winners_by_phase(status):
    open_group((TUNED, FLASHINFER, RING))
    assert status.get_records() == [
        BackendRecord("all_reduce", "b12x-ring", phase="prefill"),
        BackendRecord("all_reduce", "flashinfer", phase="decode"),
        BackendRecord("all_reduce", "nccl-p2p", phase="decode"),
        BackendRecord("all_reduce", "nccl-p2p", phase="prefill"),
    ]


@pytest.mark.parametrize(
    "name, failure, is_fallback",
    [
        ("flashinfer", "RuntimeError: no nvcc", True),
        ("flashinfer", NO_TIME, False),
        ("b12x-oneshot", RANK_DEPENDENT_ORDER, False),
    ],
)
def test_status_with_rejected_kernel_gives_reason(status, name, failure, is_fallback):
    open_group((TUNED, Trial(name, failure=failure)))
    assert set(status.get_records()) == {
        ("all_reduce", "nccl-p2p", f"{name}: {failure}", is_fallback, "decode"),
        ("all_reduce", "nccl-p2p", "", False, "prefill"),
    }


def test_status_with_excluded_kernel_gives_reason(status):
    open_group((TUNED,), excluded=("b12x-ring",))
    assert {r.phase: (r.reason, r.is_fallback) for r in status.get_records()} == {
        "decode": ("", False),
        "prefill": ("b12x-ring: excluded by the user's settings", False),
    }


def test_status_without_measurement_gives_reason_only_for_gguf(status):
    open_group()
    assert status.get_records() == []
    open_group(gguf_all_reduce_unmeasured=Unmeasured("NCCL failed its check", True))
    assert status.get_records() == [
        BackendRecord("all_reduce", "vllm-default", "NCCL failed its check", True)
    ]


@pytest.mark.parametrize(
    "failure, is_disabled",
    [(None, False), (NO_TIME, False), ("its sums of 1 tokens are wrong eagerly", True)],
)
def test_upstream_custom_all_reduce_after_failed_check_is_disabled(
    failure, is_disabled
):
    trials = TUNED, Trial(candidates.STOCK, failure=failure)
    assert open_group(trials, world_size=2).ca_comm.disabled is is_disabled
