# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The loaded values, compared exactly with what the gguf package reads."""

import gguf
import numpy as np
import pytest
import torch

from tests.loader.packed import unpacked
from tests.models import NAMES, path_of, raw_tensors, rewrite, values_of
from vllm.kernels.gguf import reference
from vllm.kernels.gguf.floats import batched_matmul
from vllm.kernels.gguf.panels import pack
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.transformers_utils.gguf import GGUFError
from vllm.utils.gguf_formats import BY_NAME


def same(parameter, values):
    return torch.equal(parameter, torch.from_numpy(values).to(parameter.dtype))


# The gguf package cannot decode the others. tests/kernels/test_definitions.py has them.
@pytest.mark.parametrize(
    "name", [name for name in BY_NAME if hasattr(gguf.quants, name)] + ["F32", "F16"]
)
def test_the_plain_reference_is_the_gguf_package(name):
    format, kind = BY_NAME[name], gguf.GGMLQuantizationType[name]
    assert (format.id, format.block_values, format.block_bytes) == (
        kind,
        *gguf.GGML_QUANT_SIZES[kind],
    )
    raw = reference.random_blocks(format, 33, 768)
    expected = gguf.dequantize(raw.numpy(), kind)
    assert np.array_equal(reference.dequantize(raw, format).numpy(), expected)


@pytest.mark.parametrize("name", BY_NAME)
def test_both_kernel_sets_pack_alike(name, monkeypatch):
    raw = reference.random_blocks(BY_NAME[name], 2, 19, 512)
    with_cpp = pack(raw, BY_NAME[name]).data
    monkeypatch.setenv("VLLM_GGUF_KERNELS", "triton")
    assert torch.equal(pack(raw, BY_NAME[name]).data, with_cpp)


def test_the_cpus_batched_matmul_is_bmm():
    x, weight = torch.randn(70, 3, 45).transpose(0, 1), torch.randn(3, 45, 19)
    out = torch.empty(70, 3, 19).transpose(0, 1)
    torch.testing.assert_close(batched_matmul(x, weight, out), x @ weight)


def test_the_quantized_indexer_projection_reaches_weights_proj(load):
    assert raw_tensors("glm5")["blk.0.indexer.proj.weight"][1].name == "Q4_K"
    model, values = load(path_of("glm5"), dtype="float32"), values_of("glm5")
    for index, layer in enumerate(model.model.layers):
        indexer, prefix = layer.self_attn.indexer, f"blk.{index}.indexer"
        assert same(indexer.weights_proj.weight, values[f"{prefix}.proj.weight"])
        assert same(indexer.wk.weight, values[f"{prefix}.attn_k.weight"])
        assert same(indexer.k_norm.bias, values[f"{prefix}.k_norm.bias"])


def test_fused_tensors_keep_their_order_and_formats(load):
    layer, values = load(path_of("glm5")).model.layers[1], values_of("glm5")
    for module, names in {
        layer.self_attn.fused_qkv_a_proj: ["attn_q_a", "attn_kv_a_mqa"],
        layer.mlp.shared_experts.gate_up_proj: ["ffn_gate_shexp", "ffn_up_shexp"],
        layer.mlp.experts.routed_experts: [
            "ffn_gate_exps",
            "ffn_up_exps",
            "ffn_down_exps",
        ],
    }.items():
        for loaded, name in zip(unpacked(module), names, strict=True):
            assert np.array_equal(loaded, values[f"blk.1.{name}.weight"]), name
    bias = layer.mlp.gate.e_score_correction_bias
    assert bias.dtype == torch.float32 and same(bias, values["blk.1.exp_probs_b.bias"])


@pytest.mark.parametrize("name", NAMES)
def test_every_large_tensor_stays_packed_and_exact(load, name):
    model, values = load(path_of(name)), values_of(name)
    packed = set()
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), PackedMethod):
            for part, loaded in zip(
                layer.quant_method.parts, unpacked(layer), strict=True
            ):
                # A whole attn_kv_b is cut in halves, which test_layer.py checks.
                assert "kv_b" in part.tensor.name or np.array_equal(
                    loaded, values[part.tensor.name]
                ), part.tensor.name
                packed.add(part.tensor.name)
    skipped = {
        name for names in model.quant_config.plan.skipped.values() for name in names
    }
    small = ("norm", "exp_probs_b", "ffn_gate_inp", "indexer.attn_k", "indexer.proj")
    assert not [
        n for n in values.keys() - packed - skipped if not any(s in n for s in small)
    ]


def test_fused_experts_and_tied_embeddings(load, tmp_path):
    raw, values = raw_tensors("glm52"), values_of("glm52")
    (gate, kind), (up, _) = (raw[f"blk.2.ffn_{x}_exps.weight"] for x in ("gate", "up"))
    changes = {
        "blk.2.ffn_gate_up_exps.weight": (np.concatenate([gate, up], axis=1), kind),
        "blk.2.ffn_gate_exps.weight": None,
        "blk.2.ffn_up_exps.weight": None,
        "output.weight": None,
    }
    model = load(rewrite("glm52", tmp_path / "fused.gguf", tensors=changes))
    gate, up, _ = unpacked(model.model.layers[2].mlp.experts.routed_experts)
    assert np.array_equal(gate, values["blk.2.ffn_gate_exps.weight"])
    assert np.array_equal(up, values["blk.2.ffn_up_exps.weight"])
    assert np.array_equal(unpacked(model.lm_head)[0], values["token_embd.weight"])
    assert (
        model.lm_head.qweight_0.data_ptr()
        == model.model.embed_tokens.qweight_0.data_ptr()
    )


def test_the_mtp_layer_is_skipped_in_one_log_line(load, log, tmp_path):
    # One tensor fewer than any other test has, since vLLM logs each line only once.
    path = rewrite("glm5", tmp_path / "m.gguf", tensors={"blk.3.attn_k_b.weight": None})
    load(path)
    (line,) = [message for message in log.messages if "blk.3." in message]
    assert "Skipping 26 tensors on purpose: the MTP layer" in line


@pytest.mark.parametrize(
    "overrides, named",
    [
        ({"first_k_dense_replace": 2}, "no tensor for model.layers.1.mlp.down_proj"),
        ({"topk_method": "greedy"}, "no parameter takes its tensors blk.1.exp_probs_b"),
        (
            {"intermediate_size": 256},
            r"blk.0.ffn_gate.weight has the shape \[512, 256\]",
        ),
    ],
)
def test_a_model_that_differs_from_its_plan_is_refused(load, overrides, named):
    with pytest.raises(GGUFError, match=named):
        load(path_of("glm5"), hf_overrides=overrides)
