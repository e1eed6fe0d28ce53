# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a start measures, keeps and tells its workers, on made-up GPUs and times."""

import dataclasses
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.collectives.made_up import ALL, P2P, TUNED
from vllm.config import ParallelConfig
from vllm.distributed.collectives import (
    b12x_pcie,
    cache,
    candidates,
    choice,
    measuring,
    prefill_all_reduce_us,
)
from vllm.distributed.collectives.choice import SETTING
from vllm.distributed.collectives.results import (
    RANK_DEPENDENT_ORDER,
    Measurements,
    Trial,
)
from vllm.kernels.common import cache_file
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.transformers_utils.gguf import GGUFError

NCCL = ["nccl", "nccl-p2p", "nccl-p2p-8", "nccl-p2p-16", "nccl-no-p2p"]
B12X = ["b12x-oneshot", "b12x-oneshot-norm", "b12x-ring"]
SWITCH = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"


class Node:
    """Starts engines as far as the choice. `runs` has each measurement's candidates."""

    def __init__(self):
        self.trials, self.runs, self.logger = {t.name: t for t in ALL}, [], mock.Mock()

        class Cards(Platform):
            _enum, device_control_env_var = PlatformEnum.CUDA, "CUDA_VISIBLE_DEVICES"
            is_fully_connected = mock.Mock(return_value=False)
            get_device_capability = mock.Mock(return_value=DeviceCapability(12, 0))
            device_count = mock.Mock(return_value=8)

        self.cards = Cards

    def measure(self, group, candidates):
        self.runs.append((group.devices, [each.name for each in candidates]))
        fallback = self.trials["nccl"]
        return Measurements(
            tuple(
                self.trials.get(c.name) or dataclasses.replace(fallback, name=c.name)
                for c in candidates
            )
        )

    def start(self, tp=8, hidden=6144, dtype=torch.bfloat16, **options):
        parallel = ParallelConfig()
        options = {"distributed_executor_backend": "mp"} | options
        options["disable_custom_all_reduce"] = options.pop("only_nccl", False)
        options["world_size"] = tp * options.get("pipeline_parallel_size", 1)
        for name, value in (options | {"tensor_parallel_size": tp}).items():
            assert hasattr(parallel, name)
            setattr(parallel, name, value)
        model = SimpleNamespace(get_hidden_size=lambda: hidden, dtype=dtype)
        self.config = SimpleNamespace(model_config=model, parallel_config=parallel)
        choice.choose_all_reduce(self.config)
        return choice.choice_of(self.config)

    def log(self, level):
        calls = getattr(self.logger, level).call_args_list
        return "\n".join(call.args[0] % call.args[1:] for call in calls)


@pytest.fixture
def node(monkeypatch, tmp_path):
    node = Node()
    for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(candidates, "_NCCL_FILES", [tmp_path / "nccl.conf"])
    monkeypatch.setattr(cache, "_MACHINE", [tmp_path / "boot", tmp_path / "driver"])
    monkeypatch.setattr(cache.importlib.metadata, "distributions", lambda: [])
    monkeypatch.setattr(choice.dist, "is_initialized", lambda: False)
    monkeypatch.setattr(measuring, "measure", node.measure)
    for module in (choice, cache, b12x_pcie):
        monkeypatch.setattr(module, "current_platform", node.cards())
    for module in (choice, cache_file):
        monkeypatch.setattr(module, "logger", node.logger)
    return node


def test_a_start_measures_logs_and_hands_the_choice_on(node):
    chosen = node.start()
    assert node.runs == [(tuple(range(8)), [*NCCL, "flashinfer", *B12X])]
    assert pickle.loads(pickle.dumps(chosen)) == chosen
    assert chosen.environment == P2P and "NCCL_P2P_LEVEL" not in os.environ
    assert "The workers get NCCL_P2P_LEVEL=SYS." in node.log("info")
    assert "\nb12x-oneshot           11*" in node.log("info")
    assert not node.log("warning")
    assert prefill_all_reduce_us(node.config, 8192) == TUNED.microseconds[8192]


@pytest.mark.parametrize(
    "options, environment, expected",
    [
        ({"tp": 2}, {}, [*NCCL, "vllm-custom", "flashinfer", *B12X]),
        ({"tp": 4}, {}, [*NCCL, "flashinfer", *B12X[:2], "b12x-twoshot", B12X[2]]),
        ({"tp": 4, "dtype": torch.float32}, {}, NCCL + B12X),
        ({"tp": 6}, {}, NCCL + B12X),
        ({"tp": 3}, {}, NCCL),
        ({"hidden": 96}, {}, NCCL),
        ({"only_nccl": True}, {}, NCCL),
        ({}, {SWITCH: "1"}, NCCL),
        ({}, {SWITCH: "0"}, NCCL + B12X),
        ({}, {"NCCL_DEBUG": "INFO"}, [*NCCL, "flashinfer", *B12X]),
        ({}, {"NCCL_MIN_NCHANNELS": "4"}, ["nccl", "flashinfer", *B12X]),
        ({}, {"NCCL_P2P_DISABLE": "1"}, ["nccl"]),
        ({}, {SETTING: "nccl-p2p-8"}, ["nccl-p2p-8"]),
        ({}, {SETTING: "flashinfer"}, [*NCCL, "flashinfer"]),
    ],
)
def test_what_is_tried(node, options, environment, expected):
    with mock.patch.dict(os.environ, environment):
        node.start(**options)
    assert [names for _, names in node.runs] == [expected]


def test_other_gpus_and_a_file_of_nccls_settings(node, tmp_path):
    node.cards.get_device_capability.return_value = DeviceCapability(8, 9)
    (tmp_path / "nccl.conf").write_text("NCCL_P2P_LEVEL=PXB")
    node.start()
    assert node.runs[0][1] == ["nccl", "flashinfer"]


@pytest.mark.parametrize(
    "options, environment, reason",
    [
        ({"tp": 1}, {}, ""),
        ({"tp": 16}, {}, ""),
        ({}, {SETTING: "off"}, f"{SETTING}=off"),
        ({"_api_process_count": 2, "_api_process_rank": 1}, {}, ""),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "batch invariance"),
        ({"distributed_executor_backend": "ray"}, {}, "Ray"),
        ({"distributed_executor_backend": "external_launcher"}, {}, "other processes"),
        ({"nnodes": 2}, {}, "other processes"),
        ({"tp": 4, "data_parallel_size": 2}, {}, "other processes"),
    ],
)
def test_what_is_left_to_upstream(node, options, environment, reason):
    with mock.patch.dict(os.environ, environment):
        assert node.start(**options) is None and not node.runs
    unmeasured = choice.get_unmeasured(node.config)
    if reason:
        assert reason in unmeasured.reason and not unmeasured.is_fallback
    else:
        assert unmeasured is None
    assert prefill_all_reduce_us(node.config, 2048) is None


def test_nvlink_a_cpu_and_a_worker_measure_nothing(node, monkeypatch):
    with mock.patch.object(node.cards, "is_fully_connected", lambda _, gpus: True):
        assert node.start() is None
        assert "NVLink" in choice.get_unmeasured(node.config).reason
    with mock.patch.object(node.cards, "_enum", PlatformEnum.CPU):
        assert node.start() is None
    monkeypatch.setattr(choice.dist, "is_initialized", lambda: True)
    assert node.start() is None and not node.runs


def test_only_the_workers_gpus_are_measured(node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    node.cards.device_count.return_value = 4
    node.start(tp=2, assigned_physical_gpu_ids=[1, 5])
    assert node.runs[0][0] == (3, 1)
    node.cards.is_fully_connected.assert_called_once_with([1, 5])


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2, "data_parallel_size_local": 2},
    ],
)
def test_groups_share_the_settings_that_all_gpus_passed(node, options):
    chosen = node.start(tp=4, **options)
    first, *groups = node.runs
    assert first == (tuple(range(8)), NCCL)
    assert [names[:2] for _, names in groups] == 2 * [["nccl-p2p", "flashinfer"]]
    assert [group.devices for group, _ in chosen.groups] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert chosen.environment == P2P


def test_a_failure_is_a_warning_at_each_start(node):
    node.trials["nccl-p2p"] = Trial("nccl-p2p", failure="it hung", environment=P2P)
    assert node.start().environment == node.start().environment == {}
    assert node.log("warning").count("nccl-p2p is left out: it hung.") == 2
    assert len(node.runs) == 1


@pytest.mark.parametrize("stages", [1, 2])
def test_if_nccl_fails_the_start_goes_on_and_nothing_is_kept(node, stages):
    node.trials = {"nccl": Trial("nccl", failure="out of memory")}
    for _ in range(2):
        assert node.start(tp=4, pipeline_parallel_size=stages) is None
    assert len(node.runs) == 2 and "vllm gguf doctor" in node.log("warning")
    assert choice.get_unmeasured(node.config) == ("NCCL failed its check", True)


def test_choice_with_restricting_settings_lists_excluded_kernels(node, monkeypatch):
    assert node.start().excluded == ()
    assert node.start(only_nccl=True).excluded == ("flashinfer", *B12X)
    monkeypatch.setenv(SETTING, "flashinfer")
    assert node.start().excluded == tuple(B12X)


def test_unsupported_candidate_warns_only_if_named(node, monkeypatch):
    node.trials["b12x-oneshot"] = Trial("b12x-oneshot", failure=RANK_DEPENDENT_ORDER)
    assert node.start() and not node.log("warning")
    monkeypatch.setenv(SETTING, "b12x-oneshot")
    ((_, measured),) = node.start().groups
    assert measured.fastest(1).name == "nccl-p2p"
    assert f"{SETTING}=b12x-oneshot has no effect" in node.log("warning")


def test_a_named_candidate_serves_where_it_is_slower(node, monkeypatch):
    monkeypatch.setenv(SETTING, "b12x-oneshot")
    for _ in range(2):
        ((_, measured),) = node.start().groups
        assert measured.fastest(64).name == "b12x-oneshot"


@pytest.mark.parametrize(
    "value, options, complaint",
    [
        ("fast", {"tp": 1}, "'fast' is not known. Set it to one of auto, measure, off"),
        ("b12x-twoshot", {}, "does not go with these GPUs"),
        ("flashinfer", {"only_nccl": True}, "set it to one of nccl, nccl-p2p"),
    ],
)
def test_a_bad_setting_is_refused(node, monkeypatch, value, options, complaint):
    monkeypatch.setenv(SETTING, value)
    with pytest.raises(GGUFError, match=complaint):
        node.start(**options)


def test_a_second_start_reads_the_same_choice(node, monkeypatch):
    first = node.start()
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    assert node.start() == first and len(node.runs) == 1
    monkeypatch.setenv(SETTING, "measure")
    node.trials["nccl-p2p"] = Trial("nccl-p2p", failure="it hung")
    again = node.start()
    monkeypatch.delenv(SETTING)
    assert node.start() == again != first and len(node.runs) == 2


def test_each_change_of_the_node_is_measured(node, monkeypatch, tmp_path):
    newer = [SimpleNamespace(name="nvidia_nccl_cu13", version="9")]
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(cache, "CHECK_VERSION", cache.CHECK_VERSION + 1),
        lambda: (tmp_path / "boot").write_text("another"),
        lambda: (tmp_path / "driver").write_text("590"),
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1,0"),
        lambda: monkeypatch.setenv("NCCL_BUFFSIZE", "1"),
        lambda: monkeypatch.setenv("B12X_PCIE_ONESHOT_PUSH", "1"),
        lambda: monkeypatch.setattr("importlib.metadata.distributions", lambda: newer),
    ]
    for count, change in enumerate(changes, 1):
        change()
        node.start()
        assert len(node.runs) == count
    node.start(hidden=7168)
    node.start(dtype=torch.float16)
    assert len(node.runs) == len(changes) + 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:100],
        lambda data: b"[]",
        lambda data: b"\xff" + data,
        lambda data: data.replace(b"SYS", b"LOC"),
    ],
)
def test_a_corrupt_cache_is_measured_again(node, spoil):
    first = node.start()
    (path,) = cache.folder().iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert node.start() == node.start() == first and len(node.runs) == 2
    assert f"Cannot use {path}" in node.log("warning")


def test_a_cache_that_cannot_be_written_costs_a_warning(node, tmp_path):
    (tmp_path / "cache").write_text("no folder")
    assert node.start().environment == P2P and "Cannot write" in node.log("warning")
