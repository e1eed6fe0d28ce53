# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the model of `tiny_glm_dsa` as llama.cpp would: Q8_0, with kv_b in halves."""

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from .tiny_glm_dsa import LAYERS, reference_model

Q8_0, F32 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F32
TOKENS = [*sorted(ByteLevel.alphabet())[:-2], "hi", "<|endoftext|>"]


def _add_settings(writer, config):
    writer.add_block_count(LAYERS)
    writer.add_leading_dense_block_count(LAYERS)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(config.num_attention_heads)
    writer.add_q_lora_rank(config.q_lora_rank)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_indexer_head_count(config.index_n_heads)
    writer.add_indexer_key_length(config.index_head_dim)
    writer.add_indexer_top_k(config.index_topk)
    writer.add_expert_count(8)
    writer.add_expert_used_count(2)
    writer.add_expert_shared_count(1)
    writer.add_expert_feed_forward_length(32)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list(TOKENS)
    kinds = [gguf.TokenType.NORMAL] * (len(TOKENS) - 1) + [gguf.TokenType.CONTROL]
    writer.add_token_types(kinds)
    writer.add_token_merges(["h i"])
    writer.add_eos_token_id(len(TOKENS) - 1)


def _tensors(model):
    """Each tensor's name in the file, and a view of the model's own values."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, LAYERS)
    for name, weight in model.state_dict().items():
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if "attn_kv_b" in name:
            heads = weight.unflatten(0, (config.num_attention_heads, -1))
            k, v = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
            yield name.replace("kv_b", "k_b"), k.transpose(1, 2)
            yield name.replace("kv_b", "v_b"), v
        else:
            yield name, weight


def write(path):
    """Returns the transformers model, with its weights rounded as in the file."""
    model = reference_model()
    writer = gguf.GGUFWriter(path, "glm-dsa")
    _add_settings(writer, model.config)
    for name, weight in _tensors(model):
        kind = Q8_0 if weight.ndim > 1 else F32
        blocks = gguf.quantize(weight.contiguous().numpy().copy(), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
