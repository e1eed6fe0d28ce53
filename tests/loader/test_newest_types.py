# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whole models in llama.cpp's newest types, value by value, and their companions."""

import numpy as np
import pytest
import torch

from tests import ordinary
from tests.loader.packed import unpacked
from tests.loader.ranks import rank_model
from tests.models import import_model_classes, metadata_of, rewrite, values_of, write
from tests.recast import NEWEST, write_recast
from vllm.model_executor.model_loader import get_model_loader
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.plan import MTP_LAYER, PLAN_FILE, LoadPlan
from vllm.transformers_utils.gguf.resolve import resolve


def check_packed(model, values):
    """Each layer holds its parts of the true values. Returns the types that it has."""
    types = set()
    for layer in model.modules():
        parts = getattr(getattr(layer, "quant_method", None), "parts", [])
        for index, part in enumerate(parts):
            types.add(part.tensor.type_name)
            if not part.values:
                continue
            true = values[part.tensor.name]
            true = true.reshape(-1, *true.shape[-2:])[list(part.matrices)]
            true = true[:, part.rows][:, :, part.columns]
            loaded = unpacked(layer)[index].reshape(true.shape)
            if layer.weight_factors is not None:
                loaded *= layer.weight_factors[index].numpy()[:, None, None]
            assert np.array_equal(loaded, true), part.tensor.name
    return types


@pytest.mark.parametrize(
    "name, by_expert", [*((name, False) for name in NEWEST), ("NVFP4", True)]
)
def test_each_rank_holds_its_part_exactly(configure, tmp_path, name, by_expert):
    path = tmp_path / "m.gguf"
    values = write_recast(path, metadata_of("glm52"), values_of("glm52"), name)
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    config = configure(path, dtype="float32", skip_tokenizer_init=True, **layout)
    for rank in range(2):
        with rank_model(config, rank, "cpu") as model:
            loader = get_model_loader(config.load_config)
            loader.load_weights(model, config.model_config)
        assert name in check_packed(model, values)
        dequantized = model.model.layers[0].self_attn.indexer.wk.weight
        assert np.array_equal(dequantized.data, values["blk.0.indexer.attn_k.weight"])


def test_every_companion_is_accounted_for(tmp_path):
    tensors = values_of("glm5") | {"blk.0.attn_q_a.k_scale": np.ones(1)}
    write_recast(path := tmp_path / "m.gguf", metadata_of("glm5"), tensors, "NVFP4")
    plan = (resolved := resolve(str(path))).plan
    used = [tensor for a in plan.assignments.values() for tensor in a.tensors]
    names = [t.name for tensor in used for t in (tensor, tensor.factors) if t]
    names += [name for skipped in plan.skipped.values() for name in skipped]
    assert sorted(names) == sorted(resolved.model.tensors)
    reasons = {n: reason for reason, skipped in plan.skipped.items() for n in skipped}
    assert "activations" in reasons["blk.1.ffn_up_exps.input_scale"]
    assert "fp8 cache" in reasons["blk.0.attn_q_a.k_scale"]
    assert reasons["blk.3.nextn.eh_proj.scale"] == MTP_LAYER
    (eh_proj,) = plan.draft["model.layers.3.eh_proj.weight"].tensors
    assert eh_proj.factors.name == "blk.3.nextn.eh_proj.scale"
    (tmp_path / PLAN_FILE).write_text(plan.to_json())
    assert LoadPlan.read(tmp_path) == plan


def test_the_factor_of_a_fused_tensor_applies_to_each_part(load, tmp_path):
    import_model_classes()
    metadata, tensors = ordinary.contents("qwen3moe", ordinary.build("qwen3moe"))
    qkv = np.concatenate([tensors.pop(f"blk.1.attn_{x}.weight") for x in "qkv"])
    tensors |= {"blk.1.attn_qkv.weight": qkv, "blk.1.attn_qkv.scale": np.array([3.0])}
    tensors["blk.1.ffn_gate_up_exps.scale"] = np.arange(6.0)
    layer = load(write(tmp_path / "m.gguf", metadata, tensors)).model.layers[1]
    assert layer.self_attn.qkv_proj.weight_factors.tolist() == [[3], [3], [3]]
    experts = torch.stack([torch.arange(6.0), torch.arange(6.0), torch.ones(6)])
    assert torch.equal(layer.mlp.experts.routed_experts.weight_factors, experts)


@pytest.mark.parametrize(
    "tensors, cause",
    [
        ({"blk.1.ffn_up_exps.scale": np.ones(1)}, "not a float for each matrix of"),
        ({"blk.0.attn_output.scale": np.ones(256)}, "not a float for each matrix of"),
        ({"token_embd.scale": np.ones(1)}, "no parameter takes .* token_embd.scale"),
        ({"blk.0.attn_k_b.scale": np.ones(4)}, "no parameter takes .*attn_k_b.scale"),
        ({"blk.0.attn_norm.scale": np.ones(1)}, "no parameter takes .*attn_norm.scale"),
        ({"blk.0.gone.input_scale": np.ones(1)}, "no parameter takes .*gone.input_"),
        ({"output.weight": None, "output.scale": np.ones(1)}, "takes .* output.scale"),
    ],
)
def test_a_companion_that_llama_cpp_refuses_is_refused(tmp_path, tensors, cause):
    with pytest.raises(GGUFError, match=cause):
        resolve(str(rewrite("glm52", tmp_path / "m.gguf", tensors=tensors)))


@pytest.mark.parametrize(
    "number, nbytes, cause",
    [
        (139, 144, "the type IQ4_K, of the fork ik_llama.cpp"),
        (152, 168, "the type IQ5_KS, of the fork ik_llama.cpp"),
        (158, 56, "the type IQ1_KT, of"),
        (212, 144, "the type Q4_K_R4, of"),
        (222, 82, "the type IQ2_S_R4, of"),
        (399, 258, "the type Q8_K_R8, of"),
        (46, 160, "the type TQ4_1S, of the TurboQuant fork"),
        (143, 56, "the type PTQ1_0, of PrismML's fork"),
        (31, 144, "the type Q4_0_4_4, which llama.cpp has removed"),
        (
            36,
            64,
            "IQ4_NL_4_4, which llama.cpp has removed, or I2_S, of the fork bitnet",
        ),
        (
            42,
            68,
            "takes 8,704 bytes, and as Q2_0 it would take 9,216.* PQ2_0, of Prism",
        ),
        (42, 80, "takes 10,240 bytes, and as Q2_0"),
        (43, 100, "as F8_E4M3 .* TURBO3_0, of the TurboQuant fork"),
    ],
)
def test_a_type_from_elsewhere_is_refused_by_its_name(tmp_path, number, nbytes, cause):
    tensor = np.zeros((128, nbytes), np.uint8), number, (128, 256)
    path = rewrite(
        "glm5", tmp_path / "m.gguf", tensors={"blk.0.attn_q_a.weight": tensor}
    )
    message = f"m.gguf: tensor blk.0.attn_q_a.weight .*{cause}.*another quantization"
    with pytest.raises(GGUFError, match=message):
        resolve(str(path))
