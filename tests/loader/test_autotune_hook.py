# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a GPU worker does around the autotuner."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from vllm.config.gguf_autotune import get_autotune_mode
from vllm.kernels.common import autotune, cuda_library
from vllm.kernels.fused import autotune as fused_autotune
from vllm.model_executor.model_loader import gguf_kernel_check
from vllm.transformers_utils.gguf import GGUFError
from vllm.v1.worker import gguf_autotune

CPU = torch.device("cpu")


@pytest.fixture
def worker(monkeypatch):
    """The first rank of a GGUF model. The autotuner sets `worker.crossover`."""
    worker = SimpleNamespace(crossover=128, other_modes=[], is_gguf=True)
    worker.block, worker.recheck = mock.Mock(), mock.Mock()

    def set_crossover(*_, **__):
        cuda_library.set_max_decode_tokens(CPU, worker.crossover)
        return mock.Mock()

    def load():
        config = mock.Mock()
        config.model_config.max_model_len = 1024
        gguf_autotune.autotune_gguf_kernels(nn.Module, config)

    worker.autotune, worker.load = mock.Mock(side_effect=set_crossover), load
    blocks = fused_autotune.FusedBlocks(Counter([worker.block]), Counter())
    stubs = {
        "is_gguf_model": lambda config: worker.is_gguf,
        "current_platform": mock.Mock(device_type="cpu"),
        "get_tp_group": lambda: mock.Mock(world_size=1),
        "get_world_group": lambda: mock.Mock(world_size=1),
        "all_gather_object": lambda mode, group: [mode, *worker.other_modes],
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(gguf_autotune, name, stub)
    monkeypatch.delenv("VLLM_GGUF_AUTOTUNE", raising=False)
    monkeypatch.setattr(torch.accelerator, "empty_cache", mock.Mock())
    monkeypatch.setattr(autotune, "autotune", worker.autotune)
    monkeypatch.setattr(cuda_library, "_max_decode_tokens", {})
    monkeypatch.setattr(fused_autotune, "make_workloads", mock.Mock())
    monkeypatch.setattr(fused_autotune, "pop_registered_blocks", lambda: blocks)
    monkeypatch.setattr(gguf_kernel_check, "recheck_kernels", worker.recheck)
    return worker


@pytest.mark.parametrize(
    "mode, other_mode, cache_reads",
    [
        ("", "auto", [True]),
        ("measure", "auto", [False]),
        ("auto", "measure", [False]),
        ("off", "measure", []),
        ("auto", "off", []),
    ],
)
def test_any_ranks_mode_applies_to_all(
    worker, monkeypatch, mode, other_mode, cache_reads
):
    monkeypatch.setenv("VLLM_GGUF_AUTOTUNE", mode)
    worker.other_modes = [other_mode]
    worker.load()
    assert [c.kwargs["read_cache"] for c in worker.autotune.mock_calls] == cache_reads


def test_other_formats_are_not_autotuned(worker):
    worker.is_gguf = False
    worker.load()
    worker.autotune.assert_not_called()


def test_invalid_mode_is_rejected(monkeypatch):
    monkeypatch.setenv("VLLM_GGUF_AUTOTUNE", "0")
    with pytest.raises(
        GGUFError, match="VLLM_GGUF_AUTOTUNE: '0' .* auto, measure, off"
    ):
        get_autotune_mode()


@pytest.mark.parametrize(
    "crossover, rechecked, fused_sizes",
    [(128, [], []), (32, [range(33, 129)], []), (512, [range(129, 513)], [257])],
)
def test_self_test_covers_the_sizes_that_changed_kernels(
    worker, crossover, rechecked, fused_sizes
):
    worker.crossover = crossover
    worker.load()
    assert [call.args[0] for call in worker.recheck.mock_calls] == rechecked
    calls = worker.block.run_self_test.mock_calls
    assert [call.args[0].tokens for call in calls] == fused_sizes
