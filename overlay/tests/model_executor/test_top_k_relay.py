# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A pipeline stage that starts on a layer which reuses the last top-k."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import nn

from vllm import distributed
from vllm.config import CompilationConfig, ParallelConfig, SchedulerConfig
from vllm.model_executor.models import deepseek_v2
from vllm.platforms import current_platform

pytestmark = pytest.mark.skip_global_cleanup
TOKENS, TOP_K, WIDTH = 5, 4, 8
CHOSEN = torch.arange(TOKENS * TOP_K, dtype=torch.int32).view(TOKENS, TOP_K)


class Layer(nn.Module):
    """The first one selects. Each notes the top-k that its attention would read."""

    use_sequence_parallel_moe = False

    def __init__(self, *, prefix, topk_indices_buffer, **unused):
        super().__init__()
        self.selects, self.buffer = prefix.endswith(".0"), topk_indices_buffer.fill_(-1)
        self.mlp = None

    def forward(self, positions, hidden_states, residual, *unused):
        if self.selects:
            self.buffer[:TOKENS] = CHOSEN
        self.read = self.buffer[:TOKENS].clone()
        return hidden_states, hidden_states


def stage(monkeypatch, rank, pattern):
    group = SimpleNamespace(
        rank_in_group=rank, world_size=2, is_first_rank=not rank, is_last_rank=rank
    )
    monkeypatch.setattr(distributed.parallel_state, "_PP", group)
    model = SimpleNamespace(
        model_type="deepseek_v32",
        hidden_size=WIDTH,
        vocab_size=16,
        rms_norm_eps=1e-6,
        num_hidden_layers=2,
        index_topk=TOP_K,
        index_topk_pattern=pattern,
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=model),
        quant_config=None,
        compilation_config=CompilationConfig(mode=0),
        parallel_config=ParallelConfig(),
        scheduler_config=SchedulerConfig.default_factory(),
    )
    whole: Any = object.__new__(deepseek_v2.DeepseekV2ForCausalLM)
    nn.Module.__init__(whole)
    whole.model = deepseek_v2.DeepseekV2Model(vllm_config=config, prefix="model")
    return whole


@pytest.fixture(autouse=True)
def only_the_layers(monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", "cpu")
    stand_ins: dict[str, Any] = {
        "DeepseekV2DecoderLayer": Layer,
        "VocabParallelEmbedding": lambda *a, **k: nn.Embedding(16, WIDTH),
        "RMSNorm": lambda *a, **k: lambda x, residual: (x, residual),
        "SparseMLAIndexGroupBuilder": lambda *a: None,
        "get_sparse_mla_index_group_max_rows": lambda config: 0,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(deepseek_v2, name, stand_in)


def test_the_next_stage_reads_the_same_top_k(monkeypatch):
    ids = positions = torch.arange(TOKENS)
    first = stage(monkeypatch, 0, "FS")
    sent = first(ids, positions)
    first.model.layers[0].buffer.zero_()  # as its next batch may
    second = stage(monkeypatch, 1, "FS")
    expected = second.model.make_empty_intermediate_tensors(TOKENS, torch.float, "cpu")
    assert expected.tensors.keys() == sent.tensors.keys()
    second(None, positions, sent)
    assert torch.equal(second.model.layers[1].read, CHOSEN)


def test_nothing_more_is_sent_if_the_next_stage_selects(monkeypatch):
    sent = stage(monkeypatch, 0, "FF")(torch.arange(TOKENS), torch.arange(TOKENS))
    assert sent.tensors.keys() == {"hidden_states", "residual"}
