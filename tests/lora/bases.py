# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Small random base models, in transformers and as float32 GGUF files.

Those with ordinary attention come from `tests.ordinary`. These add latent attention.
"""

import gguf
import numpy as np
import torch
import transformers

from tests import ordinary
from tests.models import metadata_of, write

SIZES = {
    "vocab_size": 709,
    "hidden_size": 128,
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
}
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 32}
# By name: the file's architecture, the model type, and what differs from SIZES.
LATENT = {
    "glm5": ("glm-dsa", "glm_moe_dsa", INDEXER | {"indexer_rope_interleave": True}),
    "deepseek32": ("deepseek32", "deepseek_v32", INDEXER),
    "deepseek3": ("deepseek2", "deepseek_v3", {}),
    "deepseek-lite": ("deepseek2", "deepseek_v3", {"q_lora_rank": None}),
}
MODELS = ordinary.MODELS | LATENT
KEYS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "expert_count": "n_routed_experts",
}


def build(name):
    if name not in LATENT:
        return ordinary.build(name)
    _, model_type, changes = LATENT[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        spread = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3
        tensor.normal_(float("norm.weight" in key), spread, generator=generator)
    return model.eval()


def tensor_name(name, key):
    """The file's name for a parameter, by llama.cpp's own table."""
    architecture = "glm-dsa" if name in LATENT else MODELS[name][0]
    kind = next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture)
    for end, own in ordinary.EXPERT_TENSORS.items():
        if key.endswith(end):
            return f"blk.{key.split('.')[2]}.{own}"
    return gguf.get_tensor_name_map(kind, 2).get_name(key, (".weight", ".bias"))


def _latent_contents(name, model):
    architecture, config = LATENT[name][0], model.config
    keys = {k: getattr(config, f, None) for k, f in (ordinary.KEYS | KEYS).items()}
    keys |= {"rope.freq_base": config.rope_parameters["rope_theta"]}
    keys |= {"expert_gating_func": 2, "attention.key_length": None}
    metadata = {k: v for k, v in metadata_of("glm5").items() if "tokenizer." in k}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {tensor_name(name, k): t.numpy() for k, t in model.state_dict().items()}
    if name != "deepseek-lite":  # which stands for an older file
        for key in [key for key in tensors if "attn_kv_b" in key]:
            heads = tensors.pop(key).reshape(config.num_attention_heads, -1, 512)
            k, v = np.split(heads, [config.qk_nope_head_dim], axis=1)
            tensors[key.replace("kv_b", "k_b")] = k.transpose(0, 2, 1).copy()
            tensors[key.replace("kv_b", "v_b")] = v.copy()
    return {"general.architecture": architecture} | metadata, tensors


def convert(name, target, model, quantized=(), mtp=False):
    """Tensors whose names hold one of `quantized` are Q8_0, also in `model`."""
    contents = _latent_contents if name in LATENT else ordinary.contents
    metadata, tensors = contents(name, model)
    for key, values in tensors.items():
        if any(part in key for part in quantized):
            kind = gguf.GGMLQuantizationType.Q8_0
            tensors[key] = gguf.quantize(values, kind), kind
            values[:] = gguf.dequantize(*tensors[key])
    if mtp:  # a copy of the last layer
        tensors |= {"blk.2" + n[5:]: t for n, t in tensors.items() if "blk.1." in n}
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            tensors[f"blk.2.nextn.{norm}.weight"] = np.ones(128)
        tensors["blk.2.nextn.eh_proj.weight"] = np.eye(128, 256)
        prefix = MODELS[name][0]
        metadata |= {f"{prefix}.block_count": 3, f"{prefix}.nextn_predict_layers": 1}
    return write(target, metadata, tensors)
