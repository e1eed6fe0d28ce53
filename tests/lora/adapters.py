# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Strong random adapters: in PEFT, and as llama.cpp's converter would write them."""

import copy

import gguf
import numpy as np
import peft
import torch
from peft.tuners.lora import LoraLayer

from tests.lora import bases
from tests.models import write
from tests.ordinary import _interleaved

TABLES = ["embed_tokens", "lm_head"]


def linear_modules(model):
    """Attention, the indexer, dense MLPs and shared experts."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and ".layers." in name
        and not {"gate", "router"} & set(name.split("."))
    ]


def attach(model, r=4, lora_alpha=6, **options):
    """A PEFT model around a copy of `model`. The options are those of LoraConfig."""
    options.setdefault("target_modules", linear_modules(model))
    config = peft.LoraConfig(r=r, lora_alpha=lora_alpha, **options)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    generator = torch.Generator().manual_seed(r)
    for key, tensor in wrapped.state_dict().items():
        if "lora_embedding_A" in key:
            tensor.normal_(0, 0.1, generator=generator)
        elif "lora_" in key:
            tensor.normal_(0, 0.5 * tensor.shape[1] ** -0.5, generator=generator)
    return wrapped.eval()


def save(wrapped, folder, **options):
    wrapped.save_pretrained(folder, **options)
    return folder


def contents(name, wrapped, halves=False):
    """With `halves`, kv_b is split as the model's own file has it."""
    architecture, config = bases.MODELS[name][0], wrapped.config
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    tensors, adapter = {}, wrapped.active_adapter
    for module, layer in wrapped.base_model.model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        a, b = a.detach().numpy(), b.detach().numpy()
        count = heads.get(module.split(".")[-1])
        if count and architecture in ("llama", "granitemoe"):
            b = _interleaved(b, count)
        pairs = {(key := bases.tensor_name(name, f"{module}.weight")): (a, b)}
        if halves and "kv_b" in key:
            by_head = b.reshape(config.num_attention_heads, -1, len(a))
            k, v = np.split(by_head, [config.qk_nope_head_dim], axis=1)
            pairs = {
                key.replace("kv_b", "k_b"): (k.transpose(0, 2, 1), a.T[None]),
                key.replace("kv_b", "v_b"): (a[None], v),
            }
        for key, (a, b) in pairs.items():
            tensors |= {f"{key}.lora_a": a.copy(), f"{key}.lora_b": b.copy()}
    metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(wrapped.peft_config[adapter].lora_alpha),
    }
    return metadata, tensors


def convert(name, wrapped, target, **options):
    return write(target, *contents(name, wrapped, **options))


def stored_as(values, type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    return gguf.quantize(values, kind), kind
