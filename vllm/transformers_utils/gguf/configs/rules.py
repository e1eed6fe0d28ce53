# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which tensor gives which parameter, for each kind of layer.

A rule names its target and its tensors in full, but for the layer's prefix, such as
`model.layers.3.` and `blk.3.`. No name is derived by replacing a part of another. `c`
is the model's config.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from types import SimpleNamespace
from typing import Any


class Storage(StrEnum):
    PACKED = "packed"  # the target is a layer, and keeps the blocks of each tensor
    DENSE = "dense"  # the target is a parameter, dequantized
    # `attn_k_b` and `attn_v_b`: packed for our backends, and for upstream's joined into
    # one dequantized matrix
    JOINED_KV_B = "joined_kv_b"


class Split(StrEnum):
    """How tensor-parallel ranks divide a target."""

    NONE = "none"
    ROWS = "rows"
    HEADS = "heads"  # rows, by whole heads. Ranks share a head if there are too few
    COLUMNS = "columns"
    VOCABULARY = "vocabulary"
    EXPERTS = "experts"


@dataclass(frozen=True)
class Rule:
    target: str
    tensors: dict[str, tuple[int, ...]]
    """The tensors that fill it, in order, with their shapes."""
    storage: Storage = Storage.DENSE
    split: Split = Split.NONE
    fallback: "Rule | None" = None
    """Another layout, for files with none of these tensors."""
    head_size: int = 0
    """A head's rows, or its columns, if ranks divide the target by whole heads."""
    interleaved: bool = False
    """In Q and K, the converter has interleaved the two halves of each head's rows."""
    blocks_of: str = ""
    """In an MLP, the down projection, by whose blocks ranks divide the width."""


def is_latent(config: Mapping[str, Any]) -> bool:
    return "kv_lora_rank" in config


def expert_count(config: Mapping[str, Any]) -> int:
    """Each family has its own name for this. A dense model has none."""
    names = ("n_routed_experts", "num_experts", "num_local_experts")
    return next((config[name] for name in names if name in config), 0)


def expert_width(config: Mapping[str, Any]) -> int:
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    return width if expert_count(config) else 0


def _packed(target: str, split: Split, **shapes: tuple[int, ...]) -> Rule:
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    return Rule(target, tensors, Storage.PACKED, split)


def _by_heads(rule: Rule, head_size: int) -> Rule:
    return replace(rule, head_size=head_size)


def _norm(module: str, tensor: str, size: int) -> Rule:
    return Rule(f"{module}.weight", {f"{tensor}.weight": (size,)})


def outer_rules(c: SimpleNamespace) -> Iterator[Rule]:
    table = (c.vocab_size, c.hidden_size)
    head = "token_embd" if c.tie_word_embeddings else "output"
    yield _packed("model.embed_tokens", Split.VOCABULARY, token_embd=table)
    yield _norm("model.norm", "output_norm", c.hidden_size)
    yield _packed("lm_head", Split.VOCABULARY, **{head: table})


def draft_rules(c: SimpleNamespace) -> Iterator[Rule]:
    """What an MTP layer has besides an ordinary layer's tensors."""
    hidden = c.hidden_size
    yield _norm("enorm", "nextn.enorm", hidden)
    yield _norm("hnorm", "nextn.hnorm", hidden)
    yield Rule("eh_proj.weight", {"nextn.eh_proj.weight": (hidden, 2 * hidden)})
    yield _norm("shared_head.norm", "nextn.shared_head_norm", hidden)


def _latent_attention(c: SimpleNamespace) -> Iterator[Rule]:
    hidden, heads, latent = c.hidden_size, c.num_attention_heads, c.kv_lora_rank
    nope, rope, value = c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim
    queries, kv_a = heads * (nope + rope), (latent + rope, hidden)
    if rank := c.q_lora_rank:
        fused = {"attn_q_a": (rank, hidden), "attn_kv_a_mqa": kv_a}
        yield _packed("self_attn.fused_qkv_a_proj", Split.NONE, **fused)
        yield _norm("self_attn.q_a_layernorm", "attn_q_a_norm", rank)
        q_b = _packed("self_attn.q_b_proj", Split.ROWS, attn_q_b=(queries, rank))
        yield _by_heads(q_b, nope + rope)
    else:
        q = _packed("self_attn.q_proj", Split.ROWS, attn_q=(queries, hidden))
        yield _by_heads(q, nope + rope)
        yield _packed("self_attn.kv_a_proj_with_mqa", Split.NONE, attn_kv_a_mqa=kv_a)
    yield _norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", latent)
    kv_b = "self_attn.kv_b_proj.weight"
    halves: dict[str, tuple[int, ...]] = {
        "attn_k_b.weight": (heads, latent, nope),
        "attn_v_b.weight": (heads, value, latent),
    }
    shape = (heads * (nope + value), latent)
    whole = Rule(kv_b, {"attn_kv_b.weight": shape}, split=Split.ROWS)
    whole = _by_heads(whole, nope + value)
    yield Rule(kv_b, halves, Storage.JOINED_KV_B, Split.ROWS, fallback=whole)
    o = _packed("self_attn.o_proj", Split.COLUMNS, attn_output=(hidden, heads * value))
    yield _by_heads(o, value)


def indexer_rules(c: SimpleNamespace) -> Iterator[Rule]:
    heads, width = c.index_n_heads, c.index_head_dim
    queries = {"indexer.attn_q_b": (heads * width, c.q_lora_rank)}
    yield _packed("self_attn.indexer.wq_b", Split.NONE, **queries)
    for parameter, tensor, shape in (
        ("wk.weight", "attn_k.weight", (width, c.hidden_size)),
        ("weights_proj.weight", "proj.weight", (heads, c.hidden_size)),
        ("k_norm.weight", "k_norm.weight", (width,)),
        ("k_norm.bias", "k_norm.bias", (width,)),
    ):
        yield Rule(f"self_attn.indexer.{parameter}", {f"indexer.{tensor}": shape})


def _feed_forward(module: str, suffix: str, hidden: int, width: int) -> Iterator[Rule]:
    fused = {f"ffn_{name}{suffix}": (width, hidden) for name in ("gate", "up")}
    down = {f"ffn_down{suffix}": (hidden, width)}
    for rule in (
        _packed(f"{module}.gate_up_proj", Split.ROWS, **fused),
        _packed(f"{module}.down_proj", Split.COLUMNS, **down),
    ):
        yield replace(rule, blocks_of=f"ffn_down{suffix}.weight")


def _routed_experts(c: SimpleNamespace, module: str) -> Iterator[Rule]:
    count, hidden, width = expert_count(vars(c)), c.hidden_size, expert_width(vars(c))
    yield Rule(f"{module}.gate.weight", {"ffn_gate_inp.weight": (count, hidden)})
    yield _packed(
        f"{module}.experts",
        Split.EXPERTS,
        ffn_gate_exps=(count, width, hidden),
        ffn_up_exps=(count, width, hidden),
        ffn_down_exps=(count, hidden, width),
    )


def _dense_or_experts(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    """The first layers have a dense MLP. The rest have routed and shared experts."""
    if layer < c.first_k_dense_replace:
        yield from _feed_forward("mlp", "", c.hidden_size, c.intermediate_size)
        return
    yield from _routed_experts(c, "mlp")
    if c.topk_method == "noaux_tc":
        count = c.n_routed_experts
        yield Rule("mlp.gate.e_score_correction_bias", {"exp_probs_b.bias": (count,)})
    width = c.moe_intermediate_size * c.n_shared_experts
    yield from _feed_forward("mlp.shared_experts", "_shexp", c.hidden_size, width)


def reuses_top_k(c: SimpleNamespace, layer: int) -> bool:
    return getattr(c, "index_topk_pattern", "")[layer : layer + 1] == "S"


def deepseek_layer(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    yield _norm("input_layernorm", "attn_norm", c.hidden_size)
    yield from _latent_attention(c)
    if hasattr(c, "index_topk") and not reuses_top_k(c, layer):
        yield from indexer_rules(c)
    yield _norm("post_attention_layernorm", "ffn_norm", c.hidden_size)
    yield from _dense_or_experts(c, layer)


def _qkv_rows(c: SimpleNamespace) -> dict[str, int]:
    queries = c.num_attention_heads * c.head_dim
    keys = c.num_key_value_heads * c.head_dim
    return {"attn_q": queries, "attn_k": keys, "attn_v": keys}


def fused_tensors(c: SimpleNamespace) -> dict[str, dict[str, int]]:
    """Tensors that a converter may write in place of several, with the rows of each."""
    fused = {}
    if width := expert_width(vars(c)):
        halves = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
        fused["ffn_gate_up_exps.weight"] = dict.fromkeys(halves, width)
    if not is_latent(vars(c)):
        for kind in ("weight", "bias"):
            parts = {f"{name}.{kind}": rows for name, rows in _qkv_rows(c).items()}
            fused[f"attn_qkv.{kind}"] = parts
    return fused


def _bias(linear: Rule) -> Rule:
    """The bias of a packed layer. Where ranks divide the columns, each holds it all."""
    tensors = {
        name.removesuffix(".weight") + ".bias": shape[:1]
        for name, shape in linear.tensors.items()
    }
    split = Split.NONE if linear.split == Split.COLUMNS else linear.split
    target = f"{linear.target}.bias"
    return replace(
        linear, target=target, tensors=tensors, storage=Storage.DENSE, split=split
    )


def _attention(
    c: SimpleNamespace,
    *,
    interleaved: bool = False,
    qkv_bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
) -> Iterator[Rule]:
    hidden, rows = c.hidden_size, _qkv_rows(c)
    yield _norm("input_layernorm", "attn_norm", hidden)
    shapes = {name: (count, hidden) for name, count in rows.items()}
    qkv = _packed("self_attn.qkv_proj", Split.HEADS, **shapes)
    qkv = replace(qkv, head_size=c.head_dim, interleaved=interleaved)
    output = _packed(
        "self_attn.o_proj", Split.COLUMNS, attn_output=(hidden, rows["attn_q"])
    )
    yield from (qkv, output)
    if qkv_bias:
        yield _bias(qkv)
    if output_bias:
        yield _bias(output)
    if head_norms:
        yield _norm("self_attn.q_norm", "attn_q_norm", c.head_dim)
        yield _norm("self_attn.k_norm", "attn_k_norm", c.head_dim)


def llama_layer(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    biases = {"qkv_bias": c.qkv_bias, "output_bias": c.attention_bias}
    yield from _attention(c, interleaved=True, **biases)
    yield _norm("post_attention_layernorm", "ffn_norm", c.hidden_size)
    for linear in _feed_forward("mlp", "", c.hidden_size, c.intermediate_size):
        yield linear
        if c.mlp_bias:
            yield _bias(linear)


def mixtral_layer(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    yield from _attention(c, interleaved=True)
    yield _norm("post_attention_layernorm", "ffn_norm", c.hidden_size)
    yield from _routed_experts(c, "block_sparse_moe")


def qwen_layer(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    yield from _attention(c, qkv_bias=c.attention_bias, head_norms=c.qk_norm)
    yield _norm("post_attention_layernorm", "ffn_norm", c.hidden_size)
    if expert_count(vars(c)):
        yield from _routed_experts(c, "mlp")
    else:
        yield from _feed_forward("mlp", "", c.hidden_size, c.intermediate_size)


def glm4_layer(c: SimpleNamespace, layer: int) -> Iterator[Rule]:
    yield from _attention(c, qkv_bias=c.attention_bias, head_norms=c.use_qk_norm)
    yield _norm("post_attention_layernorm", "post_attention_norm", c.hidden_size)
    yield from _dense_or_experts(c, layer)
