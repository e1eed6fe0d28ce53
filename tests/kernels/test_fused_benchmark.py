# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""L2 prefetch settings, and the fused layer's benchmark. No kernel runs."""

import argparse
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.kernels import __main__ as kernel_benchmarks
from benchmarks.kernels import fused_layer
from benchmarks.kernels.cases import Rank
from benchmarks.kernels.floor import Floor
from benchmarks.kernels.layer_stack import (
    LayerStack,
    get_attention_shape,
    get_moe_shape,
    list_layer_kernels,
)
from benchmarks.profiling import KernelEvent, attribute_time, format_step_profile
from vllm.kernels.common import autotune_search, cuda_library, native, tuning
from vllm.kernels.common.autotune import autotune
from vllm.kernels.common.autotune_search import Instruments, apply_choices
from vllm.kernels.common.autotune_workload import Deployment, LayerWorkload
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.timing import Timing
from vllm.kernels.fused.autotune_blocks import AttentionBlock, MoeBlock
from vllm.kernels.fused.samples import CacheShape

CPU = torch.device("cpu")
RANK = Rank(CPU, 1, 64, hidden=256, q_lora=256, heads=1, experts=8, top_k=32)
PREFETCHERS = {"add_norm", "gemm_8_Q8_0", "moe_gemm_Q5_K"}
needs_cpu_kernels = pytest.mark.skipif(
    not native.library_path("scalar").exists(),
    reason="packing weights on the CPU needs the C++ kernels",
)


@pytest.fixture(autouse=True)
def empty_tile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tuning.tuned.cache_clear()
    yield
    tuning.tuned.cache_clear()
    apply_choices([], CPU)


def record_launches(run):
    with mock.patch.object(cuda_library, "launch") as launch:
        run()
    return [call.args[:2] for call in launch.call_args_list]


def find_prefetching_kernels(run):
    return {
        name
        for name, params in record_launches(run)
        if hasattr(params, "prefetch") and any(params.prefetch.bytes)
    }


@needs_cpu_kernels
@pytest.mark.parametrize("microseconds, expected", [(-1, PREFETCHERS), (1, set())])
def test_autotuner_enables_prefetch_only_after_a_gain(
    monkeypatch, microseconds, expected
):
    def time_runs(runs, device):
        counts = (len(find_prefetching_kernels(run)) for run in runs)
        return [Timing(100 + microseconds * count, 0) for count in counts]

    monkeypatch.setattr(autotune_search, "compare", mock.Mock())
    monkeypatch.setattr(cuda_library, "launch", mock.Mock())
    model = RANK.model
    cache = CacheShape(model.top_k, model.block_size, is_fp8=False)
    blocks = (
        AttentionBlock(get_attention_shape(model), cache),
        MoeBlock(get_moe_shape(model)),
    )
    workload = LayerWorkload(blocks, 1, Deployment(torch.bfloat16, CPU, 64, True))
    assert not find_prefetching_kernels(LayerStack(RANK, 1).run)
    autotune([workload], CPU, 1, instruments=Instruments(timer=time_runs, clock=float))
    assert find_prefetching_kernels(LayerStack(RANK, 1).run) == expected
    assert not find_prefetching_kernels(LayerStack(RANK, 2).run)
    assert not find_prefetching_kernels(LayerStack(replace(RANK, hidden=512), 1).run)


def test_tune_command_keeps_earlier_settings(monkeypatch):
    monkeypatch.setattr(Rank, "cases", lambda rank, tokens: [tokens])
    monkeypatch.setattr(kernel_benchmarks, "tune", lambda case, _: {f"a: {case}": 2})
    tuning.save(CPU, {"cuda_moe: an earlier case": 8})
    kernel_benchmarks._tune(RANK, [4], seconds=float("inf"))
    assert tuning.tuned(CPU) == {"a: 4": "2", "cuda_moe: an earlier case": "8"}


@needs_cpu_kernels
@pytest.mark.parametrize("num_tokens, num_top_k_launches", [(1, 1), (128, 2)])
def test_kernel_medians_of_overlapping_launches_sum_to_the_layer(
    num_tokens, num_top_k_launches
):
    stack = LayerStack(RANK, num_tokens)
    names = [name for name, _ in record_launches(stack.run)]
    # Each kernel lasts 9 µs, and ends 5 µs after its predecessor.
    events = [KernelEvent(name, 5 * n, 5 * n + 9) for n, name in enumerate(names)]
    times = attribute_time(events)
    medians = fused_layer.compute_kernel_medians(stack.kernels, times, 2)
    assert medians == [5] * 4 + [5 * num_top_k_launches] + [5] * 10
    table = fused_layer.format_kernel_table(stack.kernels, medians, Floor(1, 1e30))
    assert table.endswith(f"| 15.0 | {5 * len(names) / 2:.1f} |")
    for incomplete in ([], times[1:], times[:-1], times[:7] + times[8:]):
        assert fused_layer.compute_kernel_medians(stack.kernels, incomplete, 2) is None


def test_floor_at_glm_5_shapes_counts_weights_and_cache_rows():
    kernels = list_layer_kernels(GLM_5_RANK, 1, 2048)
    megabytes = [round(kernel.num_bytes / 1e6, 1) for kernel in kernels]
    assert megabytes[:9] == [0, 19.1, 4.5, 0, 0.8, 2.4, 0, 1.1, 13.4]
    assert megabytes[9:] == [0, 6.5, 0, 14.2, 1.7, 8.7]
    assert list_layer_kernels(GLM_5_RANK, 1, 32_768)[3].num_bytes == 32_768 * 256
    assert Floor(1.3, 3.2e12).compute_us(19.2e6) == pytest.approx(7.3)


@pytest.mark.parametrize("text", ["1", "0:64", "513:64", "1:0", "1:300000", "a:b"])
def test_invalid_case_is_rejected(text):
    with pytest.raises(argparse.ArgumentTypeError, match="TOKENS:CONTEXT"):
        fused_layer.parse_case(text)


@pytest.mark.parametrize(
    "intervals, exclusive, idle",
    [
        ([(0, 4), (1, 7), (5, 9)], [4, 3, 2], [0, 0, 0]),  # PDL
        ([(0, 4), (6, 7)], [4, 1], [0, 2]),  # a gap
        ([(1, 2), (4, 5), (0, 9)], [2, 3, 4], [0, 0, 0]),  # a second stream
        ([], [], []),
    ],
)
def test_attributed_time_counts_each_instant_once(intervals, exclusive, idle):
    times = attribute_time(KernelEvent("k", *pair) for pair in reversed(intervals))
    assert [time.exclusive_us for time in times] == exclusive
    assert [time.idle_us for time in times] == idle


def test_step_profile_of_overlapping_kernels_totals_the_elapsed_time():
    step = [("gemm", 0, 5000), ("norm", 1000, 6000), ("gemm", 5000, 8700)]
    events = [
        KernelEvent(name, offset + start, offset + end)
        for offset in (0, 9700)
        for name, start, end in step
    ]
    assert format_step_profile(attribute_time(events), 2).splitlines()[2:] == [
        "| gemm | 2 | 7.70 |",
        "| norm | 1 | 1.00 |",
        "| Other kernels | 0 | 0.00 |",
        "| All kernels | 3 | 8.70 |",
        "| GPU idle, while profiled | | 0.50 |",
    ]
