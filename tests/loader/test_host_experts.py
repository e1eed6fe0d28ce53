# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Experts in host memory: their cores, their memory, their uploads and their flags."""

import contextlib
import dataclasses
import mmap
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.test_cpu_decode import advised_bytes
from tests.kernels.test_hand_over import batch, directly, share
from tests.models import config_folder, path_of
from tests.planning import plan, plan_of_command, printed
from vllm.config import CompilationConfig, gguf_host
from vllm.engine import gguf_arguments
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.gguf.plan import KNOWN_GPUS, automatic
from vllm.kernels.common.self_check import KernelMismatch
from vllm.kernels.gguf.hand_over import Team
from vllm.model_executor.layers.quantization.gguf.host import (
    cores,
    memory,
    runtime,
    trials,
    uploads,
)
from vllm.platforms import host_memory
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import host_layers_of
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.transformers_utils.gguf.planning.sharding import narrower_experts, parts_of
from vllm.utils.cpu_resource_utils import LogicalCPUInfo

GIB, GLM5, CPU = 1 << 30, path_of("glm5"), torch.device("cpu")
ONE_CARD = "--gpus 1 --max-model-len 32768"


def machine(nodes, cores_each, siblings=2):
    """Numbered as Linux does: all cores, and then their siblings."""
    count = nodes * cores_each
    return [
        LogicalCPUInfo(n, n % count, n % count // cores_each)
        for n in range(count * siblings)
    ]


@pytest.mark.parametrize("nodes", [1, 2, 3, 8])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_each_core_has_one_thread_of_one_rank_on_its_own_node(nodes, ranks):
    cpus = machine(nodes, 24)
    threads = cores.default_threads(cpus, len(cpus), ranks)
    teams = [
        t for rank in range(ranks) for t in cores.teams_of(cpus, threads, rank, ranks)
    ]
    assert sorted(cpu for team in teams for cpu in team.cpus) == list(range(nodes * 24))
    for team in teams:
        assert team.threads == len(team.cpus)
        assert {cpus[n].numa_node for n in team.cpus} == {team.node}


def test_the_server_keeps_cpus_and_a_quota_counts():
    assert cores.default_threads(machine(1, 16, siblings=1), 16, workers=2) == 12
    assert cores.default_threads(machine(2, 64), 10, workers=1) == 7
    assert cores.default_threads(machine(1, 2, siblings=1), 2, workers=2) == 1


def test_more_threads_than_cores_take_the_siblings():
    assert cores.teams_of(machine(1, 2), 4, 0, 1) == [Team(0, (0, 2, 1, 3), 4)]
    assert cores.teams_of(machine(1, 1, 1), 1, 1, 3) == [Team(0, (0,), 1)]


@pytest.mark.parametrize(
    "layers, rank, replica, expected",
    [(2, 1, 0, (1, 4)), (2, 0, 1, (2, 4)), (3, 3, 0, (3, 8)), (3, 2, 1, (6, 8))],
)
def test_only_stages_with_such_layers_take_cores(layers, rank, replica, expected):
    parallel = SimpleNamespace(
        tensor_parallel_size=2,
        pipeline_parallel_size=2,
        local_world_size=4,
        data_parallel_size_local=2,
        data_parallel_rank_local=replica,
        rank=rank,
    )
    config = SimpleNamespace(
        parallel_config=parallel,
        model_config=SimpleNamespace(hf_config=SimpleNamespace(num_hidden_layers=4)),
        offload_config=SimpleNamespace(n_cpu_moe=layers),
    )
    found = SimpleNamespace(expert_layers=[1, 2, 3])
    assert runtime._place_on_this_machine(config, found) == expected


@pytest.mark.parametrize("ranks, teams", [(1, 1), (1, 6), (2, 2), (3, 4)])
def test_the_host_holds_each_block_once(configure, full_glm5, ranks, teams):
    found = LoadPlan.read(configure(full_glm5).model_config.model)
    experts, columns = found.require("model.layers.5.mlp.experts"), []
    for rank in range(ranks):
        for team in range(teams):
            if parts := narrower_experts(parts_of(experts, rank, ranks), team, teams):
                gate, up, down = parts
                assert gate.rows == up.rows == down.columns and not len(gate.rows) % 256
                columns += down.columns
    assert sorted(columns) == list(range(2048))


def test_memory_is_exact_touched_on_its_cpus_and_pinned_while_it_lives(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", pinning := mock.Mock())
    pinning.register_host_range.return_value = 0
    touch, places, last = memory._touch, set(), max(os.sched_getaffinity(0))

    def watched(pages):
        places.update(os.sched_getaffinity(0))
        touch(pages)

    monkeypatch.setattr(memory, "_touch", watched)
    whole = memory.zeros((3, 1 << 20), torch.float32, Team(0, (last,), 2))
    address, row = whole.data_ptr(), whole[1]
    assert places == {last} and not whole.any() and address % mmap.PAGESIZE == 0
    pinning.register_host_range.assert_called_once_with(address, 12 << 20)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        assert advised_bytes(whole) == 12 << 20
    del whole
    pinning.unregister_host_range.assert_not_called()
    del row
    pinning.unregister_host_range.assert_called_once_with(address)


def test_pages_on_another_node_are_told(monkeypatch, tmp_path, log):
    (maps := tmp_path / "numa_maps").write_text(
        "7f00 default anon=300 dirty=300 N0=250 N1=50 kernelpagesize_kB=4\n"
        "7f80 default file=/a.gguf mapped=900 N1=900 kernelpagesize_kB=4\n"
    )
    monkeypatch.setattr(memory, "_NUMA_MAPS", maps)
    memory.warn_if_misplaced({0: 200 << 12, 1: 100 << 12})
    assert [m[:28] for m in log.messages] == ["Only 50% of NUMA node 1's ex"]


class Queue:
    """A stream that runs nothing until it is waited for, or else as soon as it can."""

    def __init__(self):
        self.work, self.done = [], 0

    def run_to(self, count):
        while self.done < count:
            self.done += 1
            self.work[self.done - 1]()

    def wait_stream(self, other):
        self.wait_event(SimpleNamespace(stream=other, count=len(other.work)))

    def wait_event(self, event):
        stream, count = event.stream, event.count
        self.work.append(lambda: stream.run_to(count))


class Event:
    def record(self, stream):
        self.stream, self.count = stream, len(stream.work)


@pytest.mark.parametrize("first", ["uploads", "kernels"])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_uploads_hold_however_far_one_stream_runs_ahead(monkeypatch, first, in_a_graph):
    main, side, order = Queue(), Queue(), []
    current, fill, moe = [main], uploads._Place.fill, uploads._Place.moe

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def queued_fill(place, piece):
        order.append(("fill", piece, current[-1]))
        current[-1].work.append(lambda: fill(place, piece))

    def queued_moe(place, piece, *given):
        order.append(("moe", piece, current[-1]))
        current[-1].work.append(lambda: results.append(moe(place, piece, *given)))
        return torch.zeros(1)

    monkeypatch.setattr(uploads._Place, "fill", queued_fill)
    monkeypatch.setattr(uploads._Place, "moe", queued_moe)
    fakes = {"Stream": lambda: side, "Event": Event, "stream": on}
    fakes["current_stream"] = lambda: current[-1]
    fakes["is_current_stream_capturing"] = lambda: in_a_graph
    layers = [share()], [share("Q8_0", 32) for _ in range(3)], [share("Q6_K")]
    pieces = [*map(uploads.pieces_of, layers), ()]
    given, results = batch(9), []
    with mock.patch.multiple(torch.cuda, **fakes):
        room = uploads.Uploads(CPU)
        for each in pieces:
            room.make_room(each)
        for n in (0, 1, 2) * 2:
            room.moe(pieces[n], pieces[n + 1], *given)
    for stream in (side, main) if first == "uploads" else (main, side):
        stream.run_to(len(stream.work))

    for n in (0, 1, 2) * 2:
        out = sum(results.pop(0) for _ in pieces[n])
        torch.testing.assert_close(out, directly(layers[n], *given))
    assert sum(kind == "fill" for kind, *_ in order) == len(order) / 2  # each once
    assert bool(side.work) != in_a_graph
    if not in_a_graph:  # the next layer starts before this one has ended
        assert order[3][1] is pieces[1][0] and order[4][1] is pieces[0][1]


@pytest.mark.parametrize("upload, expected", [(0.5, 1), (100, 100), (5000, 1025)])
def test_the_threshold_is_where_the_host_gets_slower(upload, expected):
    assert trials.break_even(lambda tokens: 1.005 * tokens, upload, 1024) == expected


@pytest.mark.parametrize("fault", [None, "hand-over", "upload"])
def test_the_start_finds_a_stale_result(fault):
    shares, first = [share()], {}

    def way(name):
        def compute(*given):
            out = directly(shares, *given)
            return first.setdefault(name, out) if name == fault else out

        return compute

    box = SimpleNamespace(most_tokens=4)
    hosted = SimpleNamespace(shares=shares, mailbox=box, moe=way("hand-over"))
    batches = trials.Batches(256, 5, 3, torch.float32, CPU)
    with pytest.raises(KernelMismatch) if fault else contextlib.nullcontext():
        trials.check(hosted, way("upload"), batches)


@pytest.fixture
def on_a_gpu(monkeypatch, configure):
    """As far as these flags go. The rest of the config stays a CPU's."""
    card = KNOWN_GPUS["rtx-pro-6000"]
    monkeypatch.setattr(gguf_arguments, "current_platform", mock.Mock())
    monkeypatch.setattr(automatic, "find_gpus", lambda: [card] * 2)
    monkeypatch.setattr(host_memory, "total_and_available", lambda: (512 * GIB,) * 2)
    return configure


def test_the_arguments_come_last_and_only_by_name():
    ours = {
        f.name: f.kw_only for f in dataclasses.fields(EngineArgs) if "cpu_moe" in f.name
    }
    assert len(ours) == 4 and all(ours.values())
    assert EngineArgs(str(GLM5)).model == str(GLM5)


def test_on_a_cpu_the_flag_changes_nothing(configure):
    assert not host_layers_of(configure(GLM5, cpu_moe=True))


def test_another_format_is_refused(configure, tmp_path):
    with pytest.raises(GGUFError, match="Use --cpu-offload-gb"):
        configure(config_folder(tmp_path, "glm5"), cpu_moe=True)


def test_dense_layers_count_as_in_llama_cpp(on_a_gpu, log):
    assert host_layers_of(on_a_gpu(GLM5, n_cpu_moe=2)) == 2
    assert not host_layers_of(on_a_gpu(GLM5, n_cpu_moe=1))
    assert "first 1 layers have no routed experts" in log.text


def test_workers_are_not_bound_to_their_gpus_nodes(on_a_gpu):
    assert on_a_gpu(GLM5, cpu_moe=True).parallel_config.numa_bind is False
    assert on_a_gpu(GLM5).parallel_config.numa_bind is None


@pytest.mark.parametrize(
    "streams, given, expected", [(256, None, 128), (8, None, None), (256, 512, 512)]
)
def test_large_graphs_are_left_out_unless_asked_for(streams, given, expected):
    graphs = CompilationConfig(max_cudagraph_capture_size=given)
    config = mock.Mock(compilation_config=graphs, uniform_decode_query_len=1)
    config.scheduler_config.max_num_seqs = streams
    gguf_host.choose_defaults(config)
    assert graphs.max_cudagraph_capture_size == expected


def test_too_little_memory_is_refused_once(on_a_gpu, full_glm5, monkeypatch):
    config = on_a_gpu(full_glm5, cpu_moe=True, tensor_parallel_size=2)
    limits = 400 * GIB, 390 * GIB
    monkeypatch.setattr(host_memory, "total_and_available", lambda: limits)
    gguf_host.check_memory("", config, None)  # as for a draft, after the load
    with pytest.raises(GGUFError, match="needs 413.4 GiB .* 390.0 of the 400.0 GiB"):
        on_a_gpu(full_glm5, cpu_moe=True, tensor_parallel_size=2)
    assert host_layers_of(on_a_gpu(full_glm5, n_cpu_moe=70)) == 70


@pytest.mark.parametrize("ranks, context", [(1, 32768), (1, 200_000), (2, 32768)])
def test_auto_takes_the_fewest_layers_in_the_engine_as_in_plan(
    on_a_gpu, full_glm5, ranks, context
):
    sizes = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024}
    sizes |= {"tensor_parallel_size": ranks, "max_model_len": context}
    layers = host_layers_of(on_a_gpu(full_glm5, n_cpu_moe="auto", **sizes))
    flags = f"-tp {ranks} --max-model-len {context} --n-cpu-moe"
    assert plan(full_glm5, f"{flags} auto")["command"].endswith(f"moe {layers}")
    assert not plan(full_glm5, f"{flags} {layers - 1}")["fits"]


def test_auto_takes_none_if_all_fits(on_a_gpu):
    assert not host_layers_of(on_a_gpu(GLM5, n_cpu_moe="auto"))


def test_glm_5_fits_one_card_and_512_gib(full_glm5):
    report = plan(full_glm5, "--cpu-moe --host-memory 512 --max-model-len 32768")
    assert report["fits"] and report["gpu_count"] == 1
    whole = plan(full_glm5, "-tp 1")["weight_bytes_per_gpu"]
    assert report["weight_bytes_per_gpu"] + report["host_expert_bytes"] == whole
    uploaded = report["working_bytes_by_part"]["uploaded experts"]
    assert uploaded * report["cpu_moe_layers"] == report["host_expert_bytes"]
    assert report["estimated_decode_tokens_per_second"] is None
    two = plan(full_glm5, "--cpu-moe -tp 2")
    assert two["host_expert_bytes"] == report["host_expert_bytes"]


@pytest.mark.parametrize("flags", ["--cpu-moe", "--cpu-offload-gb 64"])
def test_plan_host_bytes_with_pinned_weights_include_driver_memory(full_glm5, flags):
    report = plan(full_glm5, f"-tp 2 {flags}")
    pinned = report["host_expert_bytes"] + 2 * report["offloaded_bytes_per_gpu"]
    assert pinned >= 128 * GIB
    assert report["host_bytes"] == pinned + pinned // 256 + 2 * 2 * GIB


def test_plan_proposes_the_host_if_it_has_room(full_glm5):
    def proposed(flags):
        rows = plan(full_glm5, f"{ONE_CARD} {flags}")["remedies"]
        return [row for row in rows if "cpu-moe" in row["command"]]

    (row,) = proposed("--host-memory 512")
    assert plan_of_command(row["command"])["fits"] and not proposed("--host-memory 256")
    text = printed(full_glm5, f"--gpu 95 {ONE_CARD} --cpu-moe --host-memory 384")
    assert "The host lacks 27.41 GiB" in text and "--no-cpu-moe --n-cpu-moe 69" in text
