# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Our calls against the libraries' own signatures and limits. No kernel runs."""

import contextlib
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.models import ROOT
from vllm.distributed.collectives import b12x_pcie, flashinfer_pcie, serving
from vllm.distributed.collectives.collective import Rank, VllmCustom
from vllm.distributed.collectives.results import Group

pytestmark = [
    pytest.mark.xdist_group("libraries"),
    pytest.mark.filterwarnings("ignore:cutlass:DeprecationWarning"),
]

HIDDEN = 64
RANK = Rank(Group((0, 1, 2, 3), HIDDEN), mock.Mock(), torch.device("cpu"), Path("x"))


@pytest.fixture
def strict(monkeypatch):
    """Replaces a library's name by a mock that takes only what the original takes."""

    def strict(module, name):
        module = importlib.import_module(module)
        monkeypatch.setattr(module, name, mock.create_autospec(getattr(module, name)))
        return getattr(module, name)

    return strict


@pytest.fixture
def workspace(strict, monkeypatch):
    monkeypatch.setattr(flashinfer_pcie, "build_tools", contextlib.nullcontext)
    return strict("flashinfer.comm", "PcieIpcAllReduceWorkspace")


def test_flashinfer_launches_in_a_worker_what_it_tuned(workspace, monkeypatch):
    from flashinfer.comm.pcie_ipc_policy import IpcLaunchConfig, IpcVariant

    def tune(hiddens, **_):
        batches = workspace.call_args.kwargs["tune_batches"]
        variant = IpcVariant.STAGED
        return {(hiddens[0], n): IpcLaunchConfig(n, 64, variant) for n in batches}

    monkeypatch.setattr(torch.distributed, "new_group", mock.Mock())
    workspace.return_value.tune.side_effect = tune
    tuning = flashinfer_pcie.FlashInferPcie(RANK).tuning
    served = flashinfer_pcie.FlashInferPcie(RANK, tuning)
    workspace.return_value.tune.assert_called_once()
    assert workspace.call_args.kwargs["max_numel"] == served.sizes[-1] * HIDDEN
    for tokens, bucket in [(1, 1), (3, 2), (4, 4), (127, 64), (128, 128)]:
        served.all_reduce(RANK.zeros(tokens))
        assert workspace.return_value.all_reduce.call_args.kwargs == {
            "config": IpcLaunchConfig(bucket, 64, IpcVariant.STAGED),
            "enable_pdl": False,
        }


@pytest.mark.parametrize("ranks", range(2, 10))
def test_flashinfer_admits_each_size_that_we_give_it(ranks):
    from flashinfer.comm.pcie_ipc_policy import get_pcie_ipc_launch_config as launch

    kind = flashinfer_pcie.FlashInferPcie
    for hidden in (8, 64, 6144, 7168):
        admitted = all(launch(ranks, n * hidden, 2) for n in kind.sizes)
        assert kind.fits(Group(tuple(range(ranks)), hidden)) == admitted


def test_flashinfers_early_trigger_is_compiled_only_for_dependent_launch():
    from flashinfer.jit.env import FLASHINFER_INCLUDE_DIR

    headers = (FLASHINFER_INCLUDE_DIR / "flashinfer/comm").glob("pcie_ipc*.cuh")
    source = "".join(header.read_text() for header in headers)
    before, _ = source.split("cudaTriggerProgrammaticLaunchCompletion();")
    assert "if constexpr (Enabled)" in before.rpartition("pdl_grid_release_const")[2]
    assert source.count("pdl_grid_release_const<") == source.count(
        "pdl_grid_release_const<UsePdl>"
    )


@pytest.mark.parametrize(
    "kind, runtime, factory, primer",
    [
        ("OneShot", "OneshotAllReduce", "from_process_group", "_oneshot"),
        ("OneShotNorm", "OneshotAllReduce", "from_process_group", "_oneshot"),
        ("TwoShot", "PCIeTwoShotBF16", "from_exchange_group", "_twoshot"),
        ("CopyRing", "DmaAllReduce", None, "_dma"),
    ],
)
def test_b12x_is_planned_prepared_and_called(strict, kind, runtime, factory, primer):
    from b12x.comm.pcie._tuning import SURFACES
    from b12x.preparation import Plan

    kind, runtime = getattr(b12x_pcie, kind), strict("b12x.comm.pcie", runtime)
    instance = runtime.return_value
    if factory:
        getattr(runtime, factory).return_value = instance
    query = strict("b12x.comm.pcie", "query_from_runtime")
    plan = strict("b12x.comm.pcie", "plan").return_value = mock.create_autospec(
        Plan, instance=True
    )
    session = strict("b12x.preparation", "PreparationSession").return_value
    module = importlib.import_module(f"b12x.comm.pcie.{primer}_preparation")
    (state_type,) = (v for k, v in vars(module).items() if k.endswith("ExecutionState"))
    instance.all_reduce.return_value = "sum"
    if "Norm" in kind.__name__:
        instance.all_reduce_fused_add_rms_norm.return_value = "normed", "sum"

    two_ranks = RANK._replace(group=Group((0, 1), HIDDEN))
    collective = kind(two_ranks if issubclass(kind, b12x_pcie.OneShot) else RANK)
    assert set(kind.world_sizes) <= set(SURFACES[query.call_args.kwargs["surface"]])
    assert len(session.prepare.call_args.args[0]) == plan.request.call_count
    # The library's own first call, on a state whose methods take what its real ones do.
    state = mock.create_autospec(state_type, instance=True)
    state.query = mock.MagicMock(surface=kind.surface)
    plan.request.call_args.kwargs["prepare_call"](state).invoke()
    assert state.method_calls
    for tokens in (kind.sizes[0], kind.sizes[-1]):
        assert collective.all_reduce(RANK.zeros(tokens)) == "sum"
    assert instance.method_calls[-1][0] == kind.surface.partition(".")[2]


def test_b12x_limits_and_lossless_transport(strict, monkeypatch):
    from b12x.comm.pcie import pcie_dma, pcie_oneshot, pcie_twoshot_bf16

    monkeypatch.setattr(b12x_pcie._B12x, "_prepare", lambda *_, **__: {1: None})
    assert b12x_pcie.OneShotNorm.sizes[-1] <= pcie_oneshot._MAX_BLOCKS
    ring = strict("b12x.comm.pcie", "DmaAllReduce")
    b12x_pcie.CopyRing(RANK)
    fp8 = ring.call_args.kwargs["fp8"]
    assert fp8 is not None and pcie_dma._normalize_fp8_mode(fp8) == ""
    two_shot = strict("b12x.comm.pcie", "PCIeTwoShotBF16").from_exchange_group
    b12x_pcie.TwoShot(RANK)
    room = mock.Mock(_closed=False, device=RANK.device, world_size=4)
    room.max_rows, room.row_elems = (
        two_shot.call_args.kwargs[name] for name in ("max_rows", "row_elems")
    )
    accepts = pcie_twoshot_bf16.PCIeTwoShotBF16.accepts
    assert all(accepts(room, RANK.zeros(n)) for n in b12x_pcie.TwoShot.sizes)


@pytest.mark.parametrize("world_size", [4, 6, 8])
@pytest.mark.parametrize("hidden_size", [2048, 4096, 6144, 7168])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_b12x_norm_sizes_match_owner_reduce_mode(world_size, hidden_size, dtype):
    """Above two ranks, that is the only one-shot mode with a fixed summation order."""
    from b12x.comm.pcie import pcie_oneshot

    group = Group(tuple(range(world_size)), hidden_size, dtype)
    policy = pcie_oneshot._transport_policy_contract()
    state = mock.Mock(world_size=world_size, transport_policy=policy)
    get_mode = pcie_oneshot._CuTeOneshotBackend._fused_topology_mode
    expected = [
        tokens
        for tokens in b12x_pcie.OneShotNorm.sizes
        if get_mode(state, RANK._replace(group=group).zeros(tokens))
        == "stage_tp8_owner"
    ]
    assert list(b12x_pcie.OneShotNorm.get_sizes(group)) == expected


def test_b12x_one_shot_source_still_rotates_summation_order():
    """If this fails, `OneShot.get_sizes` may be able to allow more than two ranks."""
    from b12x.comm.pcie import _oneshot_cute

    source = inspect.getsource(_oneshot_cute._OneshotLaunch)
    assert "peer_rank = (self._rank + peer_index) % self._world_size" in source


def test_b12x_lets_no_kernel_start_early():
    from b12x.comm import pcie

    for file in Path(pcie.__file__).parent.glob("*.py"):
        assert not any(word in file.read_text() for word in ("griddep", "use_pdl"))


def test_upstreams_all_reduce_for_two_gpus(strict):
    module = "vllm.distributed.device_communicators.custom_all_reduce"
    custom = strict(module, "CustomAllreduce")
    custom.return_value.disabled = False
    collective, x = VllmCustom(RANK), RANK.zeros(VllmCustom.sizes[-1])
    assert x.nbytes < custom.call_args.kwargs["max_size"]
    assert collective.all_reduce(x) is custom.return_value.custom_all_reduce(x)
    assert collective.capture() is custom.return_value.capture()


def test_upstream_asks_nothing_else_of_its_all_reduce_for_pcie():
    """Its log reads `disabled`, before ours takes the place."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import cuda_communicator

    source = inspect.getsource(parallel_state) + inspect.getsource(cuda_communicator)
    used = set(re.findall(r"fi_pcie_ipc_ar_comm\.(\w+)", source)) - {"disabled"}
    assert used == {name for name in vars(serving.MeasuredAllReduce) if name[0] != "_"}


@pytest.mark.slow
def test_b12x_compiles_for_sm_120_and_takes_our_calls(tmp_path):
    cases = ["OneShot:2", "OneShotNorm:2", "OneShotNorm:8", "TwoShot:4", "CopyRing:8"]
    settings = {"CUTE_DSL_ARCH": "sm_120a", "XDG_CACHE_HOME": tmp_path}
    command = [sys.executable, "-m", "tests.collectives.b12x_without_gpu", *cases]
    output = subprocess.check_output(command, env=os.environ | settings, cwd=ROOT)
    *single, ring = json.loads(output.splitlines()[-1])
    # The ring's 14 hops go in 2 pieces, each with 2 flags. Half of them add.
    assert single == 4 * [[1]] and ring == [14 * 2 * 2 + 14 + 2]
