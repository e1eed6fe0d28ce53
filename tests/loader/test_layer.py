# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Our decoder layer: who gets it, what it holds, and what it computes."""

from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.serving.load_speed import single_rank
from tests.loader.batches import prefill
from tests.loader.packed import kv_b_halves, unpacked
from tests.models import NAMES, path_of
from vllm.config import CompilationConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.gguf_deepseek import attention, decoder_layer_class
from vllm.model_executor.models.gguf_deepseek.cores import AbsorbedCore, UpstreamCore
from vllm.model_executor.models.gguf_deepseek.layer import DecoderLayer
from vllm.utils.torch_utils import _encode_layer_name

UPSTREAMS = deepseek_v2.DeepseekV2DecoderLayer


@pytest.fixture
def other_backend(monkeypatch):
    """Builds the layer as for a backend that multiplies by a whole kv_b_proj."""
    monkeypatch.setattr(attention, "has_absorbed_core", lambda *_: False)


@pytest.mark.parametrize("name", NAMES)
def test_attention_holds_only_the_packed_halves_of_kv_b(load, name):
    for index, layer in enumerate(load(path_of(name), dtype="float32").model.layers):
        assert type(layer) is DecoderLayer
        core = layer.self_attn.mla_attn
        assert type(core) is AbsorbedCore and not hasattr(core, "W_UV")
        assert [p.dtype for p in core.kv_b_proj.parameters()] == [torch.uint8] * 2
        halves = unpacked(core.kv_b_proj)
        for loaded, expected in zip(halves, kv_b_halves(name, index), strict=True):
            assert np.array_equal(loaded, expected)


@pytest.mark.parametrize("name", ["glm5", "deepseek_v3", "deepseek_v2_lite"])
def test_another_backend_gets_a_whole_kv_b(load, other_backend, name):
    for index, layer in enumerate(load(path_of(name), dtype="float32").model.layers):
        keys, results = kv_b_halves(name, index)
        rows = [row for k, v in zip(keys, results, strict=True) for row in (*k.T, *v)]
        core = layer.self_attn.mla_attn
        assert type(core) is UpstreamCore
        assert np.array_equal(core.kv_b_proj.weight.detach(), np.array(rows))
        assert np.array_equal(core.W_UK_T.detach().mT, keys)
        assert np.array_equal(core.W_UV.detach().mT, results)


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("glm52", "float32"),  # layers that reuse a top-k
        ("deepseek_v32", "float32"),  # YaRN, and groups of experts
        ("deepseek_v2_lite", "float32"),  # no query rank
        ("glm52", "float16"),  # a scaled residual stream
    ],
)
def test_it_computes_what_upstreams_layer_does(configure, other_backend, name, dtype):
    def hidden_states(layer_class):
        config = configure(path_of(name), dtype=dtype)
        choice = mock.patch.object(deepseek_v2, "decoder_layer_class")
        with single_rank(config), choice as chosen:
            chosen.return_value = layer_class
            model = get_model(vllm_config=config)
            assert type(model.model.layers[0]) is layer_class
            return prefill(config, model, 150).float()

    ours, theirs = hidden_states(DecoderLayer), hidden_states(UPSTREAMS)
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    # The kernels round their inputs to int8, which magnifies a last bit's difference.
    assert errors.median() < (1e-5 if dtype == "float32" else 0.02)


def test_other_models_keep_upstreams_layer(configure, monkeypatch):
    config = configure(path_of("deepseek_v3"))
    assert decoder_layer_class(config, UPSTREAMS) is DecoderLayer
    with mock.patch.object(config.model_config.hf_config, "quantization_config", None):
        assert decoder_layer_class(config, UPSTREAMS) is UPSTREAMS
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    assert decoder_layer_class(config, UPSTREAMS) is UPSTREAMS


@pytest.mark.parametrize("name", ["glm5", "deepseek_v32", "deepseek_v2_lite"])
def test_router_in_bfloat16_model_returns_float32(load, name):
    gate = load(path_of(name), dtype="bfloat16").model.layers[-1].mlp.gate
    logits, _ = gate(torch.randn(3, gate.input_size, dtype=torch.bfloat16))
    assert logits.dtype == torch.float32


def test_opcheck_of_the_choice_of_experts(configure):
    config = configure(path_of("glm5"), dtype="float32")
    with single_rank(config), set_forward_context(None, config):
        mlp = get_model(vllm_config=config).model.layers[1].mlp
        name = _encode_layer_name(mlp.experts.layer_name)
        arguments = torch.randn(5, mlp.gate.input_size), mlp.top_k, name
        results = torch.library.opcheck(torch.ops.vllm.gguf_choose_experts, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_graphs_that_split_at_attention_split_at_the_indexer_too(configure):
    ops = ["vllm::unified_mla_attention_with_output"]
    compilation = CompilationConfig(splitting_ops=ops)
    config = configure(path_of("glm5"), compilation_config=compilation)
    assert "vllm::generic_indexer" in config.compilation_config.splitting_ops
