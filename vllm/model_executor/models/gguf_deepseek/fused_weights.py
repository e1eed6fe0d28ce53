# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A decoder layer's attention modules, in the terms of `vllm.kernels.fused`.

They are read at each call, since an offloader may have moved a parameter.
"""

from typing import Any

from vllm.kernels.fused.stream import RmsNorm
from vllm.kernels.fused.weights import Attention, Indexer
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod


def _is_packed(module: Any) -> bool:
    return isinstance(module.quant_method, PackedMethod)


def _get_weights(module: Any) -> list[Any]:
    return (
        module.quant_method.weights(module) if _is_packed(module) else [module.weight]
    )


def get_norm_weights(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)


def _get_projections(attention: Any) -> tuple[Any, Any, Any]:
    """The down projection, the query projection and the output projection."""
    if attention.q_rank:
        return attention.fused_qkv_a_proj, attention.q_b_proj, attention.o_proj
    return attention.kv_a_proj_with_mqa, attention.q_proj, attention.o_proj


def has_packed_projections(attention: Any) -> bool:
    """Whether `get_attention_weights` can describe the layer."""
    return all(map(_is_packed, _get_projections(attention)))


def _get_indexer_weights(attention: Any) -> Indexer | None:
    indexer = attention.indexer
    if indexer is None or attention.mla_attn.skip_topk:
        return None
    modules = indexer.wq_b, indexer.wk, indexer.weights_proj
    queries, key, head_weights = (_get_weights(module)[0] for module in modules)
    return Indexer(
        queries=queries,
        key=key,
        head_weights=head_weights,
        key_gain=indexer.k_norm.weight,
        key_bias=indexer.k_norm.bias,
        eps=indexer.k_norm.eps,
        cos_sin=attention.indexer_rope_emb.cos_sin_cache,
        interleaved=not attention.indexer_rope_emb.is_neox_style,
    )


def get_attention_weights(layer: Any) -> Attention:
    attention = layer.self_attn
    down, (q_b,), (o,) = map(_get_weights, _get_projections(attention))
    k_b, v_b = _get_weights(attention.mla_attn.get_packed_heads())
    has_q_lora = bool(attention.q_rank)
    return Attention(
        norm=get_norm_weights(layer.input_layernorm),
        q_a=down[0] if has_q_lora else None,
        q_norm=get_norm_weights(attention.q_a_layernorm) if has_q_lora else None,
        q_b=q_b,
        kv_a=down[-1],
        kv_norm=get_norm_weights(attention.kv_a_layernorm),
        k_b=k_b,
        v_b=v_b,
        o=o,
        cos_sin=attention.rotary_emb.cos_sin_cache,
        scale=attention.mla_attn.scale,
        stream_scale=layer.stream_scale,
        indexer=_get_indexer_weights(attention),
    )
