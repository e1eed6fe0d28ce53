# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Small random draft models for the fixtures, whose vocabulary they share."""

import json

import torch
from safetensors.torch import save_file

from tests.models import original_config


def eagle3(folder, fixture):
    """One layer in safetensors. It borrows the target's table of embeddings."""
    target = original_config(fixture)
    width, vocabulary = target["hidden_size"], target["vocab_size"]
    config = {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    }
    layer = {f"self_attn.{name}_proj": (width, 2 * width) for name in "qkv"}
    layer |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    layer["self_attn.o_proj"] = width, width
    norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
    layer |= dict.fromkeys(norms, (width,))
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (width, 3 * width), "norm": (width,)}
    shapes["lm_head"] = vocabulary, width
    weights = {
        f"{name}.weight": torch.randn(shape, dtype=torch.bfloat16) / 16
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
