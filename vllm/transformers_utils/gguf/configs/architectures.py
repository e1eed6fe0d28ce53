# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The architectures, as tables: which key gives which config field, and which rules
give its layers' parameters.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from vllm.transformers_utils.gguf.configs import rules
from vllm.transformers_utils.gguf.configs.rules import Rule
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.sources import side_files

REQUIRED: Any = object()


@dataclass(frozen=True)
class Field:
    key: str
    """The metadata key, without its prefix: `block_count` for `llama.block_count`."""
    kind: type = int
    default: Any = REQUIRED

    def read(self, model: GGUFModel) -> Any:
        key = "{arch}." + self.key
        if self.default is REQUIRED:
            value: Any = model.require(key, self.kind)
        elif not (value := model.find(key, self.kind)):
            return self.default  # writers state an absent value as zero, too
        if not 0 < value < math.inf:
            raise model.error(f"its {self.key} is {value}, which is not positive")
        return value


_FIELDS = {
    "hidden_size": Field("embedding_length"),
    "intermediate_size": Field("feed_forward_length"),
    "max_position_embeddings": Field("context_length"),
    "rms_norm_eps": Field("attention.layer_norm_rms_epsilon", float),
    "num_attention_heads": Field("attention.head_count"),
}
_MIXTRAL_FIELDS = _FIELDS | {
    "num_local_experts": Field("expert_count"),
    "num_experts_per_tok": Field("expert_used_count"),
}
_GRANITE_FIELDS = _MIXTRAL_FIELDS | {
    "attention_multiplier": Field("attention.scale", float, None),
    "embedding_multiplier": Field("embedding_scale", float, 1.0),
    "residual_multiplier": Field("residual_scale", float, 1.0),
    "logits_scaling": Field("logit_scale", float, 1.0),
}
_QWEN_MOE_FIELDS = _FIELDS | {
    "num_experts": Field("expert_count"),
    "num_experts_per_tok": Field("expert_used_count"),
    "moe_intermediate_size": Field("expert_feed_forward_length", default=None),
}
_SHARED_EXPERT_FIELDS = _FIELDS | {
    "first_k_dense_replace": Field("leading_dense_block_count", default=0),
    "n_routed_experts": Field("expert_count"),
    "n_shared_experts": Field("expert_shared_count"),
    "num_experts_per_tok": Field("expert_used_count"),
    "moe_intermediate_size": Field("expert_feed_forward_length"),
    "routed_scaling_factor": Field("expert_weights_scale", float, 1.0),
    "norm_topk_prob": Field("expert_weights_norm", bool, False),
}
_DEEPSEEK_FIELDS = _SHARED_EXPERT_FIELDS | {
    "q_lora_rank": Field("attention.q_lora_rank", default=None),
    "kv_lora_rank": Field("attention.kv_lora_rank"),
    "qk_rope_head_dim": Field("rope.dimension_count"),
}
_SPARSE_FIELDS = _DEEPSEEK_FIELDS | {
    "q_lora_rank": Field("attention.q_lora_rank"),
    "index_n_heads": Field("attention.indexer.head_count"),
    "index_head_dim": Field("attention.indexer.key_length"),
    "index_topk": Field("attention.indexer.top_k"),
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    model_class: str
    fields: dict[str, Field]
    layer_rules: Callable[[SimpleNamespace, int], Iterator[Rule]] = rules.deepseek_layer
    constants: dict[str, Any] = field(default_factory=dict)
    default_scoring: str = "sigmoid"
    flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Config fields that are true if the first layer has one of these tensors."""
    assumed: dict[str, Any] = field(default_factory=dict)
    """Config fields that few files state, and that `--hf-config-path` may correct."""
    partial_rope: bool = False
    """RoPE may turn only a part of each head."""
    may_look_ahead: bool = False
    """vLLM's class can attend to later tokens too, as some embedding models do."""
    with_experts: "Architecture | None" = None
    """The table to use instead for a file that has experts, as Mixtral's do."""


_QKV_BIAS = ("attn_q.bias", "attn_qkv.bias")
_MIXTRAL = Architecture(
    "mixtral", "MixtralForCausalLM", _MIXTRAL_FIELDS, rules.mixtral_layer
)
_QWEN3 = Architecture(
    "qwen3",
    "Qwen3ForCausalLM",
    _FIELDS,
    rules.qwen_layer,
    constants={"qk_norm": True},
    flags={"attention_bias": _QKV_BIAS},
    may_look_ahead=True,
)

ARCHITECTURES = {
    "glm-dsa": Architecture(
        "glm_moe_dsa",
        "GlmMoeDsaForCausalLM",
        _SPARSE_FIELDS,
        constants={"indexer_rope_interleave": True},
    ),
    "deepseek32": Architecture(
        "deepseek_v32",
        "DeepseekV32ForCausalLM",
        _SPARSE_FIELDS,
        constants={"indexer_rope_interleave": False},
    ),
    # vLLM's V2 and V3 classes are one model, and only V3's config admits MTP.
    "deepseek2": Architecture(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _DEEPSEEK_FIELDS,
        default_scoring="softmax",
    ),
    "glm4moe": Architecture(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        _SHARED_EXPERT_FIELDS,
        rules.glm4_layer,
        constants={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        flags={"attention_bias": _QKV_BIAS, "use_qk_norm": ("attn_q_norm.weight",)},
        partial_rope=True,
    ),
    "granitemoe": Architecture(
        "granitemoe", "GraniteMoeForCausalLM", _GRANITE_FIELDS, rules.mixtral_layer
    ),
    # Under their usual class names, vLLM would run Llama and Qwen2 on transformers'
    # modules. So these entries name classes that are built from vLLM's own layers.
    "llama": Architecture(
        "llama",
        "NativeLlamaForCausalLM",
        _FIELDS,
        rules.llama_layer,
        flags={
            "qkv_bias": _QKV_BIAS,
            "attention_bias": ("attn_output.bias",),
            "mlp_bias": ("ffn_down.bias",),
        },
        may_look_ahead=True,
        with_experts=_MIXTRAL,
    ),
    "qwen2": replace(_QWEN3, model_type="qwen2", constants={"qk_norm": False}),
    "qwen3": _QWEN3,
    "qwen3moe": replace(
        _QWEN3,
        model_type="qwen3_moe",
        model_class="Qwen3MoeForCausalLM",
        fields=_QWEN_MOE_FIELDS,
        assumed={"norm_topk_prob": True},
        may_look_ahead=False,
    ),
}


def architecture_of(model: GGUFModel) -> Architecture:
    if what := side_files.by_keys(model.metadata):
        remedy = "Name the model's own file"
        if model.find("general.type", str) == "adapter":
            remedy += ", and add --enable-lora --lora-modules NAME=FILE for this one"
        raise model.error(f"this is {what}, not a model", remedy)
    if (name := model.require("general.architecture", str)) not in ARCHITECTURES:
        remedy = f"Use a model of architecture {', '.join(ARCHITECTURES)}"
        raise model.error(f"its architecture, {name}, is not supported", remedy)
    table = ARCHITECTURES[name]
    if table.with_experts and model.find("{arch}.expert_count", int):
        return table.with_experts
    return table
