# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adapter joins ``attn_k_b`` and ``attn_v_b`` into ``kv_b_proj``."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from transformers import DeepseekV3Config

from vllm_gguf_plugin.weights_adapter import get_weights_adapter

Type = gguf.GGMLQuantizationType
HEADS, LATENT, KEY, VALUE = 3, 96, 32, 64
MODULE = "model.layers.0.self_attn.kv_b_proj"


@pytest.fixture
def kv_b():
    """Small integers, which Q8_0 keeps exactly when each block also holds a 127."""
    heads = np.random.default_rng(0).integers(-99, 99, (HEADS, KEY + VALUE, LATENT))
    heads[:, 0, :] = heads[:, :, ::32] = 127
    return heads.astype(np.float32)


def write(path, tensors):
    writer = gguf.GGUFWriter(path, "deepseek2")
    for name, (values, kind) in tensors.items():
        blocks = gguf.quantize(np.ascontiguousarray(values), kind)
        writer.add_tensor(f"blk.0.{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load(path):
    config = DeepseekV3Config(num_hidden_layers=1, first_k_dense_replace=1)
    model_config = SimpleNamespace(hf_config=config, trust_remote_code=False)
    adapter = get_weights_adapter(config)
    spec = adapter.prepare_loading(str(path), model_config)
    return spec.unquantized_modules, dict(adapter.prepare_weights(model_config))


@pytest.mark.parametrize(
    "k_type, v_type", [(Type.Q8_0, Type.Q8_0), (Type.BF16, Type.F16)]
)
def test_halves_in_two_shards_are_joined(tmp_path, kv_b, k_type, v_type):
    k, v = kv_b[:, :KEY].transpose(0, 2, 1), kv_b[:, KEY:]
    first = write(tmp_path / "m-00001-of-00002.gguf", {"attn_k_b": (k, k_type)})
    write(tmp_path / "m-00002-of-00002.gguf", {"attn_v_b": (v, v_type)})
    unquantized, weights = load(first)
    assert unquantized == [MODULE] and list(weights) == [f"{MODULE}.weight"]
    np.testing.assert_array_equal(weights[f"{MODULE}.weight"], kv_b.reshape(-1, LATENT))


def test_a_whole_tensor_stays_packed(tmp_path, kv_b):
    tensors = {
        "attn_kv_b": (kv_b.reshape(-1, LATENT), Type.Q8_0),
        "attn_k_b": (kv_b[:, :KEY].transpose(0, 2, 1), Type.Q8_0),
        "attn_v_b": (kv_b[:, KEY:], Type.Q8_0),
    }
    unquantized, weights = load(write(tmp_path / "m.gguf", tensors))
    assert not unquantized
    assert set(weights) == {f"{MODULE}.qweight", f"{MODULE}.qweight_type"}


def test_a_lone_half_is_an_error(tmp_path, kv_b):
    path = write(tmp_path / "m.gguf", {"attn_v_b": (kv_b[:, KEY:], Type.Q8_0)})
    with pytest.raises(ValueError, match="only one of blk.0.attn_k_b.weight"):
        load(path)
