# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The autotuner's search, rank agreement and cache, on a simulated GPU and clock."""

import copy
import json
import logging
import multiprocessing
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

from vllm.kernels.common import autotune as autotune_module
from vllm.kernels.common import autotune_search, cache_file, cuda_library, tuning
from vllm.kernels.common.autotune import autotune
from vllm.kernels.common.autotune_results import Measurement
from vllm.kernels.common.autotune_search import Instruments, Runs, apply_choices
from vllm.kernels.common.timing import Timing

CPU = torch.device("cpu")
FAILS, CORRUPTS, WRITES_NOTHING = "fails", "corrupts", "writes nothing"
WARPS = {"warps": {4: 0, 8: -10, 2: 5}}


@dataclass
class SimulatedGpu:
    """Each timing advances the clock by `seconds_per_timing`."""

    seconds_per_timing: float = 0.01
    noise_us: float = 0.0
    now: float = 0.0
    last_us: float = 0.0
    timed_sizes: list[int] = field(default_factory=list)
    last_size: int = 0

    def time_runs(self, runs, device):
        self.now += self.seconds_per_timing
        timings = [(run(), Timing(self.last_us, self.noise_us))[1] for run in runs]
        self.timed_sizes.append(self.last_size)
        return timings

    def get_instruments(self):
        return Instruments(timer=self.time_runs, clock=lambda: self.now)


def choose(name, shape, num_tokens, options):
    case = f"{name}: {shape}, {num_tokens} tokens"
    return tuning.choose(CPU, case, list(options), next(iter(options)))


@dataclass
class SimulatedLayer:
    """Takes 100 µs, plus the cost of each chosen option. The first is the default."""

    gpu: SimulatedGpu = field(repr=False, compare=False)
    costs: dict = field(repr=False)
    shape: str = "64x64"
    count: int = 1
    crossover: int = field(default=128, repr=False)

    def build(self, num_tokens):
        output = torch.zeros(2, 16)  # as if the allocator returned the same memory

        def run_decode():
            costs = [
                options[choose(name, self.shape, num_tokens, options)]
                for name, options in self.costs.items()
            ]
            if FAILS in costs:
                raise cuda_library.LaunchError("gemm did not start (invalid argument)")
            if WRITES_NOTHING not in costs:
                output.fill_(1.1 if CORRUPTS in costs else 1.0)
            self.gpu.last_size = num_tokens
            self.gpu.last_us = 100 + sum(c for c in costs if not isinstance(c, str))
            return [output]

        def run_prefill():
            self.gpu.last_us = 1000 if num_tokens <= self.crossover else 10
            return [output]

        return Runs(run_decode, run_prefill, num_layers=1)


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tuning.tuned.cache_clear()
    yield tmp_path
    tuning.tuned.cache_clear()
    apply_choices([], CPU)


@pytest.fixture
def get_warnings(monkeypatch):
    logger = mock.create_autospec(logging.Logger, instance=True)
    for module in (cache_file, autotune_search):
        monkeypatch.setattr(module, "logger", logger)
    return lambda: [c.args[0] % c.args[1:] for c in logger.warning.call_args_list]


def start(costs=WARPS, gpu=None, max_tokens=512, read_cache=True, **layer):
    """Autotunes one layer as a new process would."""
    apply_choices([], CPU)
    gpu = gpu or SimulatedGpu()
    return autotune(
        [SimulatedLayer(gpu, costs, **layer)],
        CPU,
        max_tokens,
        read_cache=read_cache,
        instruments=gpu.get_instruments(),
    )


def get_warps(num_tokens=1, shape="64x64"):
    return choose("warps", shape, num_tokens, WARPS["warps"])


def test_fastest_option_serves_only_its_measured_cases():
    report = start(max_tokens=3)
    assert [get_warps(size) for size in (1, 2, 4, 8)] == [8, 8, 8, 4]
    assert get_warps(shape="other") == 4
    assert choose("warps", "64x64", 1, (4, 2)) == 4  # 8 is not an option there
    row = "| warps: 64x64 | 1 | 4: 100.0; 8: 90.0; 2: 105.0 | 8 |"
    assert row in report.format().splitlines()


@pytest.mark.parametrize(
    "gain_us, noise_us, expected", [(0.4, 0, 4), (0.6, 0, 8), (2, 3, 4), (4, 3, 8)]
)
def test_option_wins_only_by_more_than_the_noise(gain_us, noise_us, expected):
    start({"warps": {4: 0, 8: -gain_us}}, SimulatedGpu(noise_us=noise_us))
    assert get_warps() == expected


def test_noisy_option_does_not_win_by_its_median():
    timings = {"4": Timing(100, 0), "8": Timing(90, 20), "2": Timing(95, 1)}
    assert Measurement("warps: x, 1 tokens", 1, "4", timings, {}).choice == "2"


@pytest.mark.parametrize(
    "error, reason",
    [
        (FAILS, "gemm did not start (invalid argument)"),
        (CORRUPTS, "the output differs from its reference by 10%"),
        (WRITES_NOTHING, "the output differs from its reference by nan%"),
    ],
)
def test_invalid_option_is_dropped(error, reason):
    report = start({"warps": {4: 0, 8: error, 2: -1}}, max_tokens=1)
    assert get_warps() == 2
    assert f"8: dropped ({reason})" in report.format()


def test_choice_that_is_invalid_in_another_layer_is_revoked():
    gpu, stages = SimulatedGpu(), {"stages": {2: 0, 3: -5}}
    layers = [
        SimulatedLayer(gpu, {"warps": {4: 0, 8: -10, 2: -5}} | stages, count=2),
        SimulatedLayer(gpu, {"warps": {4: 0, 8: CORRUPTS, 2: -5}} | stages),
    ]
    report = autotune(layers, CPU, 1, instruments=gpu.get_instruments())
    assert list(get_choices(report).values()) == ["2", "3"]
    assert get_warps() == 2


def test_later_case_is_measured_with_earlier_choices_in_force():
    report = start(WARPS | {"stages": {2: 0, 3: -5}}, max_tokens=1)
    assert "| stages: 64x64 | 1 | 2: 90.0; 3: 85.0 | 3 |" in report.format()


def test_stored_setting_takes_precedence_and_obsolete_ones_are_kept():
    stored = {"warps: 64x64, 1 tokens": "2", "cuda_moe: Q4_K 256x6144, 1 tokens": "8"}
    tuning.save(CPU, stored)
    start()
    assert [get_warps(1), get_warps(2)] == [2, 8]
    assert tuning.tuned(CPU) == stored


def test_triton_is_not_tried():
    report = start({cuda_library.USES_CUDA: {True: 0, False: -50}}, max_tokens=32)
    assert not report.results.measurements


@pytest.mark.parametrize(
    "crossover, max_tokens, expected",
    [
        (10, 8192, 32),
        (64, 8192, 64),
        (200, 8192, 128),
        (256, 8192, 256),
        (9999, 8192, 512),
        (9999, 200, 256),
        (9999, 128, 128),
    ],
)
def test_crossover_is_the_largest_size_where_decode_wins(
    crossover, max_tokens, expected
):
    start(crossover=crossover, max_tokens=max_tokens)
    assert cuda_library.get_max_decode_tokens(CPU) == expected
    assert get_warps(expected) == 8
    assert get_warps(2 * max(expected, 128)) == 4
    assert start(max_tokens=max_tokens).seconds is None
    assert cuda_library.get_max_decode_tokens(CPU) == expected


def test_decode_kernel_that_fails_to_launch_keeps_the_crossover_from_rising():
    report = start({"warps": {4: FAILS}}, crossover=512)
    assert cuda_library.get_max_decode_tokens(CPU) <= 128
    assert "| crossover | 256 | prefill: 1000.0; decode: dropped (" in report.format()


def test_time_limit_stops_after_the_most_valuable_cases():
    gpu = SimulatedGpu(seconds_per_timing=4)
    report = start(gpu=gpu)
    assert gpu.timed_sizes == [1, 4, 32, 128, 256, 128, 2]
    assert report.seconds == 28 and "The time limit" in report.format()
    assert [get_warps(2), get_warps(8)] == [8, 4]
    assert start(gpu=gpu).seconds is None and len(gpu.timed_sizes) == 7


def test_common_layer_is_tuned_before_a_rare_one():
    gpu = SimulatedGpu(seconds_per_timing=2.7)
    layers = [
        SimulatedLayer(gpu, WARPS, "common", 75),
        SimulatedLayer(gpu, WARPS, "rare"),
    ]
    autotune(layers, CPU, instruments=gpu.get_instruments())
    assert [get_warps(64, "common"), get_warps(1, "rare")] == [8, 8]
    assert get_warps(4, "rare") == 4


def test_out_of_memory_skips_the_layer_with_a_warning(get_warnings):
    gpu = SimulatedGpu()
    layers = [SimulatedLayer(gpu, WARPS, shape) for shape in ("large", "small")]
    layers[0].build = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    autotune(layers, CPU, 1, instruments=gpu.get_instruments())
    assert [get_warps(1, "large"), get_warps(1, "small")] == [4, 8]
    assert get_warnings() == ["Cannot autotune a layer at 1 tokens: out of memory"]


def test_second_start_reads_the_cache_and_builds_nothing(monkeypatch):
    first = start()
    monkeypatch.setattr(SimulatedLayer, "build", None)
    second = start()
    assert second.results == first.results and second.seconds is None
    assert get_warps() == 8
    assert str(second.path) in second.format() and "(default)" not in second.format()


def test_measure_mode_replaces_the_cache():
    start()
    start({"warps": {4: 0, 8: 5, 2: -5}}, read_cache=False)
    assert start().seconds is None and get_warps() == 2


@pytest.mark.parametrize("change", ["shape", "gpu", "options", "library", "backend"])
def test_cache_key_changes(change, cache_root, monkeypatch):
    source, library = cache_root / "plan.py", cache_root / "_cuda.so"
    source.write_text("WARPS = (4, 8)")
    library.write_text("1")
    monkeypatch.setattr(autotune_module, "_KERNELS_DIRECTORY", cache_root)
    monkeypatch.setattr(cuda_library, "LIBRARY", library)
    hash_kernels = autotune_module._hash_kernels.__wrapped__
    monkeypatch.setattr(autotune_module, "_hash_kernels", hash_kernels)
    first = start()
    assert start().seconds is None
    if change == "gpu":
        monkeypatch.setattr(tuning, "multiprocessors", lambda device: 132)
    elif change == "backend":
        monkeypatch.setenv("VLLM_GGUF_KERNELS", "serial")
    elif change != "shape":
        (source if change == "options" else library).write_text("2")
    second = start(shape="128x64" if change == "shape" else "64x64")
    assert second.seconds is not None and second.path != first.path


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: b"",
        lambda text: b"[]",
        lambda text: b"\xff",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b"105", b"5"),
    ],
)
def test_corrupt_cache_is_reported_and_replaced(corrupt, get_warnings):
    path = start().path
    path.write_bytes(corrupt(path.read_bytes()))
    assert start().seconds is not None and get_warps() == 8
    assert start().seconds is None
    (warning,) = get_warnings()
    assert warning.startswith(f"Cannot use {path}")


def test_unwritable_cache_is_reported_and_the_choices_apply(cache_root, get_warnings):
    (cache_root / "gguf").write_text("not a directory")
    path = start().path
    assert get_warps() == 8
    (warning,) = get_warnings()
    assert warning.startswith(f"Cannot write {path}")


def test_failed_write_keeps_the_previous_file(cache_root, monkeypatch):
    cache_file.write_atomically(path := cache_root / "a.json", json.dumps("previous"))

    def write_half(self, text):
        self.write_bytes(text[:3].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_text", write_half)
    with pytest.raises(OSError, match="No space"):
        cache_file.write_atomically(path, json.dumps("new"))
    assert json.loads(path.read_text()) == "previous"
    assert list(cache_root.iterdir()) == [path]


def run_on_ranks(gpus, layers_by_rank, roots=None):
    """Returns each rank's report. Ranks are processes, as the choices are global."""
    context = multiprocessing.get_context("fork")
    ranks = range(len(gpus))
    queues = [[context.Queue() for _ in ranks] for _ in ranks]
    reports = [context.Queue() for _ in ranks]

    def run_rank(rank):
        def all_gather(local):
            for queue in queues[rank]:
                queue.put(copy.deepcopy(local))
            return [queues[sender][rank].get(timeout=120) for sender in ranks]

        with pytest.MonkeyPatch.context() as patch:
            if roots:
                patch.setenv("VLLM_CACHE_ROOT", str(roots[rank]))
            instruments = gpus[rank].get_instruments()._replace(all_gather=all_gather)
            reports[rank].put(
                autotune(layers_by_rank[rank], CPU, instruments=instruments)
            )

    processes = [
        context.Process(target=run_rank, args=(r,), daemon=True) for r in ranks
    ]
    for process in processes:
        process.start()
    results = [queue.get(timeout=120) for queue in reports]
    for process in processes:
        process.join()
    return results


def get_choices(report):
    return {each.case: each.choice for each in report.results.measurements}


def test_ranks_with_different_timings_make_the_same_choices():
    gpus = [SimulatedGpu(), SimulatedGpu()]
    costs = (
        {"warps": {4: 0, 8: -10, 2: -8, 1: -50}},
        {"warps": {4: 0, 8: 9, 2: -1, 1: CORRUPTS}},
    )
    layers = [[SimulatedLayer(*pair)] for pair in zip(gpus, costs, strict=True)]
    first, second = run_on_ranks(gpus, layers)
    assert first.results == second.results
    assert get_choices(first)["warps: 64x64, 1 tokens"] == "2"
    assert [path.name for path in first.path.parent.iterdir()] == [second.path.name]


def test_ranks_with_different_layers_and_clocks_stop_together():
    gpus = [SimulatedGpu(0.01), SimulatedGpu(4), SimulatedGpu()]
    layers = [
        [SimulatedLayer(gpus[0], WARPS | {"stages": {2: 0, 3: -5}}, "a")],
        [SimulatedLayer(gpus[1], WARPS, "b")],
        [],
    ]
    first, second, third = run_on_ranks(gpus, layers)
    assert first.results == second.results == third.results
    assert not first.results.is_complete and second.seconds <= 30
    assert {"stages: a, 1 tokens", "warps: b, 1 tokens"} <= get_choices(third).keys()


def test_rank_without_a_cache_file_takes_another_ranks(cache_root):
    gpus, roots = [SimulatedGpu(), SimulatedGpu()], [cache_root / "a", cache_root / "b"]
    layers = [[SimulatedLayer(gpu, WARPS)] for gpu in gpus]
    measured, _ = run_on_ranks(gpus, layers, roots)
    measured.path.unlink()
    for report in run_on_ranks(gpus, layers, roots):
        assert report.seconds is None and report.results == measured.results
    assert measured.path.exists()
