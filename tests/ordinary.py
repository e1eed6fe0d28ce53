# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Small random models with ordinary attention: in transformers, and as GGUF files."""

import gguf
import numpy as np
import torch
import transformers

from tests.models import metadata_of, write

SIZES = {
    "vocab_size": 709,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LINEAR = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}
ROUTES = {"num_experts_per_tok": 2}

# By name: the file's architecture, the model type, and what differs from SIZES.
MODELS = {
    "llama3": (
        "llama",
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "head_dim": 48, "tie_word_embeddings": True},
    ),
    "llama-biased": (
        "llama",
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 1,
            "rope_parameters": LINEAR,
        },
    ),
    "mixtral": ("llama", "mixtral", ROUTES | {"num_local_experts": 4}),
    "qwen2": ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 64, "rope_parameters": YARN}),
    "qwen3moe": (
        "qwen3moe",
        "qwen3_moe",
        ROUTES
        | {"num_experts": 6, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "glm4moe": (
        "glm4moe",
        "glm4_moe",
        ROUTES
        | {
            "head_dim": 64,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 6,
            "moe_intermediate_size": 64,
            "routed_scaling_factor": 2.5,
        },
    ),
    "granitemoe": (
        "granitemoe",
        "granitemoe",
        ROUTES
        | {
            "num_local_experts": 4,
            "tie_word_embeddings": True,
            "attention_multiplier": 0.125,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
}

KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
}
# By the end of a parameter's name: transformers' own layout of experts.
EXPERT_TENSORS = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "router.weight": "ffn_gate_inp.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
}


def build(name):
    _, model_type, changes = MODELS[name]
    settings = SIZES | changes
    settings["rope_parameters"] = dict(settings["rope_parameters"])
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        spread = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3
        tensor.normal_(float("norm" in key), spread, generator=generator)
    return model.eval()


def _metadata(architecture, config):
    keys = {key: getattr(config, field, None) for key, field in KEYS.items()}
    rope = config.rope_parameters
    keys["rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
        context = rope.get("original_max_position_embeddings")
        keys["rope.scaling.original_context_length"] = context
    if part := rope.get("partial_rotary_factor"):
        keys["rope.dimension_count"] = int(part * config.head_dim)
    return (
        {"general.architecture": architecture}
        | {f"{architecture}.{key}": value for key, value in keys.items()}
        | {k: v for k, v in metadata_of("glm5").items() if k.startswith("tokenizer.")}
    )


def _interleaved(tensor, heads):
    halves = np.split(tensor.reshape(heads, -1, *tensor.shape[1:]), 2, axis=1)
    return np.stack(halves, axis=2).reshape(tensor.shape)


def contents(name, model):
    """The metadata and the float32 tensors that llama.cpp's converter would write."""
    architecture, config = MODELS[name][0], model.config
    kind = next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for key, tensor in model.state_dict().items():
        ends = [own for end, own in EXPERT_TENSORS.items() if key.endswith(end)]
        if ends:
            tensors[f"blk.{key.split('.')[2]}.{ends[0]}"] = tensor.numpy()
        elif not (key == "lm_head.weight" and config.tie_word_embeddings):
            tensors[names.get_name(key, (".weight", ".bias"))] = tensor.numpy()
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for key, tensor in tensors.items():
        count = heads.get(key.split(".")[-2])
        if count and architecture in ("llama", "granitemoe"):
            tensors[key] = _interleaved(tensor, count)
    if (rope := config.rope_parameters)["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(
            np.arange(0, config.head_dim, 2) / config.head_dim
        )
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    return _metadata(architecture, config), tensors


def quantize_experts(name, target):
    """Writes a file with Q8_0 experts. Returns it, and the model with those values."""
    model, q8 = build(name), gguf.GGMLQuantizationType.Q8_0
    for key, tensor in model.state_dict().items():
        if "experts." in key:
            tensor.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), q8), q8))
            )
    metadata, tensors = contents(name, model)
    for key, tensor in tensors.items():
        if key.endswith(("_exps.weight", "_shexp.weight")):
            tensors[key] = gguf.quantize(tensor, q8), q8
    return write(target, metadata, tensors), model


def convert(name, target, metadata=None, tensors=None):
    own_metadata, own_tensors = contents(name, build(name))
    return write(target, own_metadata | (metadata or {}), own_tensors | (tensors or {}))
