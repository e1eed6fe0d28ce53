# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Numbers of ranks that divide neither heads, widths nor the vocabulary."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from tests.loader.packed import kv_b_halves, unpacked
from tests.loader.ranks import rank_model
from tests.models import path_of, values_of
from tools.check import make_glm5
from vllm.kernels.gguf import reference
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.gguf_deepseek import attention
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import Layout, footprints
from vllm.transformers_utils.gguf.resolve import resolve
from vllm.utils.gguf_formats import BY_NAME

padded = partial(unpacked, with_spare=True)


def loaded_ranks(config):
    """Each rank's model. Its memory held NaNs, as it may after a deep sleep."""
    for rank in range(config.parallel_config.tensor_parallel_size):
        with rank_model(config, rank, "cpu") as model:
            for parameter in model.parameters():
                parameter.data.view(torch.uint8).fill_(255)
            loader = get_model_loader(config.load_config)
            loader.load_weights(model, config.model_config)
            yield model


def assert_joined(pieces, expected):
    """The pieces are equal in size, and join to what is expected, followed by zeros."""
    assert len({piece.shape for piece in pieces}) == 1
    real, spare = np.split(np.concatenate(pieces), [len(expected)])
    assert np.array_equal(real, expected) and not spare.any()


@pytest.mark.parametrize(
    "name, size",
    [
        ("glm5", 3),  # a rank with real heads and a spare one
        ("glm5_topk128", 5),  # K-quants, and a rank without a row of the vocabulary
        ("deepseek_v2_lite", 6),  # a whole attn_kv_b, and two shared experts
    ],
)
def test_the_ranks_hold_the_file_and_then_zeros(configure, name, size):
    config = configure(path_of(name), tensor_parallel_size=size, dtype="float32")
    values, pieces = values_of(name), defaultdict(list)
    values["k_b"], values["v_b"] = kv_b_halves(name, 1)
    for model in loaded_ranks(config):
        dense, sparse = model.model.layers[:2]
        heads = sparse.self_attn
        assert heads.heads == config.model_config.get_num_attention_heads(
            config.parallel_config
        )
        for key, half in zip(("k_b", "v_b"), padded(heads.kv_b_proj), strict=True):
            pieces[key].append(half)
        queries = heads.q_b_proj if heads.q_rank else heads.q_proj
        mlps = dense.mlp, sparse.mlp.shared_experts
        tables = model.lm_head, model.model.embed_tokens
        for layer in (queries, *tables, *(mlp.gate_up_proj for mlp in mlps)):
            for part, rows in zip(layer.quant_method.parts, padded(layer), strict=True):
                pieces[part.tensor.name].append(rows)
        for layer in (heads.o_proj, *(mlp.down_proj for mlp in mlps)):
            method, (held,) = layer.quant_method, padded(layer)
            first, key = method.input_padding[0], method.parts[0].tensor.name
            pieces[key].append(held.T[first:][: layer.input_size_per_partition])
    for key, found in pieces.items():
        is_by_columns = "attn_output" in key or "ffn_down" in key
        assert_joined(found, values[key].T if is_by_columns else values[key])


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v2_lite"])
def test_another_backend_gets_spare_heads_too(configure, monkeypatch, name):
    monkeypatch.setattr(attention, "has_absorbed_core", lambda *_: False)
    config = configure(path_of(name), tensor_parallel_size=3, dtype="float32")
    layers = [model.model.layers[1] for model in loaded_ranks(config)]
    keys, results = kv_b_halves(name, 1)
    whole = np.concatenate([keys.transpose(0, 2, 1), results], axis=1)
    pieces = [layer.self_attn.kv_b_proj.weight.data.numpy() for layer in layers]
    assert_joined(pieces, whole.reshape(-1, whole.shape[2]))


@pytest.mark.parametrize("format", BY_NAME.values(), ids=BY_NAME)
def test_zero_bytes_are_zero_weights(format):
    block = torch.zeros(1, format.block_bytes, dtype=torch.uint8)
    assert not reference.dequantize(block, format).any()


@pytest.mark.parametrize("preset", ["full", "full-5.1"])
def test_ranks_take_turns_at_the_larger_shares_of_experts(tmp_path, preset):
    """In GLM-5.1's file, every third layer has more bits."""
    make_glm5.write(path := tmp_path / "m.gguf", make_glm5.PRESETS[preset])
    resolved = resolve(str(path))
    for size in (3, 6):
        ranks = footprints(resolved.plan, resolved.config.values, Layout(size))
        held = [rank.weight_bytes for rank in ranks]
        assert max(held) < 1.015 * np.mean(held)
    path.unlink()


def test_upstreams_layers_do_not_pad(configure, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with pytest.raises(GGUFError, match="its 4 attention heads.*1, 2, 4"):
        configure(path_of("deepseek_v3"), tensor_parallel_size=3)


def test_padding_hides_no_override_of_a_width(configure):
    options = {"hf_overrides": {"moe_intermediate_size": 512}}
    config = configure(path_of("glm5"), tensor_parallel_size=3, **options)
    with pytest.raises(GGUFError, match="Drop the overrides"):
        next(loaded_ranks(config))
