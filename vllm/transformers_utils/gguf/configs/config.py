# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model's config, from its metadata and tensor names."""

from dataclasses import dataclass, field
from typing import Any

from vllm.transformers_utils.gguf.configs.architectures import (
    Architecture,
    Field,
    architecture_of,
)
from vllm.transformers_utils.gguf.configs.keys import Skipped, account_for_keys
from vllm.transformers_utils.gguf.configs.pooling import read_pooling
from vllm.transformers_utils.gguf.configs.rope import read_rope
from vllm.transformers_utils.gguf.configs.rules import expert_count, is_latent
from vllm.transformers_utils.gguf.constants import QUANTIZATION
from vllm.transformers_utils.gguf.format.model import GGUFModel

MAX_CONTEXT = 1 << 26  # vLLM makes a table of rotations with this many rows
_SCORING = {1: "softmax", 2: "sigmoid"}
# Early DeepSeek files omit their expert groups. From the count of experts and whether
# the router has a bias, to the groups in all and those used. These are V3's and V2's.
_EARLY_GROUPS = {(256, True): (8, 4), (160, False): (8, 3)}
_GLM_VOCABULARY = 154_880
_GLM_52_CONTEXT = 1 << 20
MTP_SHARES_TOP_K = "index_share_for_mtp_iteration"


@dataclass
class FileConfig:
    values: dict[str, Any] = field(default_factory=dict)
    """The fields of a transformers config."""
    assumed: set[str] = field(default_factory=set)
    """Those that the file does not state, and that `--hf-config-path` may correct."""
    skipped_keys: dict[str, Skipped] = field(default_factory=dict, compare=False)

    def assume(self, **values: Any) -> None:
        self.values |= values
        self.assumed |= values.keys()

    def holder(self, name: str) -> dict[str, Any]:
        """The dictionary that holds a field: the config, or its `rope_parameters`."""
        return self.values if name in self.values else self.values["rope_parameters"]

    def assumptions(self) -> dict[str, Any]:
        return {name: self.holder(name)[name] for name in sorted(self.assumed)}


def _sizes(model: GGUFModel) -> dict[str, Any]:
    blocks = Field("block_count").read(model)
    drafts = Field("nextn_predict_layers", default=0).read(model)
    if not drafts < blocks <= len(model.tensors):
        raise model.error(f"it claims {blocks} blocks, {drafts} of them for MTP")
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise model.error("it lacks the tensor token_embd.weight")
    return {
        "num_hidden_layers": blocks - drafts,
        "num_nextn_predict_layers": drafts,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def _latent_heads(model: GGUFModel, values: dict[str, Any]) -> dict[str, Any]:
    # With a split kv_b, the plain keys describe the latent instead of a head.
    key, value = (
        Field(f"attention.{name}_length_mla", default=0).read(model)
        or Field(f"attention.{name}_length").read(model)
        for name in ("key", "value")
    )
    return {
        "num_key_value_heads": values["num_attention_heads"],
        "qk_nope_head_dim": key - values["qk_rope_head_dim"],
        "v_head_dim": value,
    }


def _grouped_heads(model: GGUFModel, values: dict[str, Any]) -> dict[str, Any]:
    heads, hidden = values["num_attention_heads"], values["hidden_size"]
    groups = Field("attention.head_count_kv", default=heads).read(model)
    size = Field("attention.key_length", default=hidden // heads).read(model)
    if heads % groups or size % 2 or not size:
        raise model.error(f"it has {heads} heads of size {size} in {groups} groups")
    return {"num_key_value_heads": groups, "head_dim": size}


def _add_optional_fields(model: GGUFModel, config: FileConfig) -> None:
    """Fields that only some converters write. The defaults are llama.cpp's."""
    values = config.values
    if values.get("attention_multiplier", 1) is None:
        values["attention_multiplier"] = values["head_dim"] ** -0.5
    if values.get("moe_intermediate_size", 1) is None:
        chosen = values["num_experts_per_tok"]
        values["moe_intermediate_size"] = values["intermediate_size"] // chosen
    if "norm_topk_prob" in config.assumed:
        for key in ("expert_weights_norm", "norm_top_k_prob"):  # the second is Ollama's
            if (stated := model.find("{arch}." + key, bool)) is not None:
                values["norm_topk_prob"] = stated
                config.assumed.discard("norm_topk_prob")


def _add_rope(model: GGUFModel, table: Architecture, config: FileConfig) -> None:
    size = config.values.get("head_dim")
    rope, assumed = read_rope(model, size)
    config.values["rope_parameters"] = rope
    config.assumed |= assumed
    if not size:
        return
    turned = Field("rope.dimension_count", default=size).read(model)
    if table.partial_rope and turned <= size and turned % 2 == 0:
        rope["partial_rotary_factor"] = turned / size
    elif turned != size:
        cause = f"its RoPE turns {turned} of a head's {size} values"
        raise model.error(cause, "Use a model whose RoPE turns whole heads")


def routing_fault(values: dict[str, Any]) -> str | None:
    experts, chosen = values["n_routed_experts"], values["num_experts_per_tok"]
    groups, used = values["n_group"], values["topk_group"]
    if not 0 < used <= groups or experts % groups or chosen > experts // groups * used:
        return f"it picks {chosen} of {experts} experts from {used} of {groups} groups"
    if (scoring := values["scoring_func"]) not in _SCORING.values():
        return f"its scoring_func, {scoring!r}, is not softmax or sigmoid"
    return None


def _add_routing(model: GGUFModel, table: Architecture, config: FileConfig) -> None:
    values = config.values
    biased = any(
        name.split(".")[-2:] == ["exp_probs_b", "bias"] for name in model.tensors
    )
    values["topk_method"] = "noaux_tc" if biased else "greedy"

    if not (function := model.find("{arch}.expert_gating_func", int)):
        # Early files of GLM-4.7-Flash are labelled deepseek2.
        is_glm = biased and values["vocab_size"] == _GLM_VOCABULARY
        config.assume(scoring_func="sigmoid" if is_glm else table.default_scoring)
    elif function in _SCORING:
        values["scoring_func"] = _SCORING[function]
    else:
        cause = f"its expert_gating_func, {function}, is not supported"
        raise model.error(cause, "Use a file with softmax or sigmoid routing")

    experts = values["n_routed_experts"]
    if groups := Field("expert_group_count", default=0).read(model):
        used = model.find("{arch}.expert_group_used_count", int) or groups
        values |= {"n_group": groups, "topk_group": used}
    else:
        early = _EARLY_GROUPS if table.model_type.startswith("deepseek") else {}
        groups, used = early.get((experts, biased), (1, 1))
        config.assume(n_group=groups, topk_group=used)
    if fault := routing_fault(values):
        raise model.error(fault)


def _add_index_pattern(model: GGUFModel, config: FileConfig) -> None:
    """For each layer, F if it computes a top-k, and S if it reuses the last one."""
    key, layers = "{arch}.attention.indexer.types", config.values["num_hidden_layers"]
    is_glm = config.values["model_type"] == "glm_moe_dsa"
    shares = is_glm and config.values["max_position_embeddings"] >= _GLM_52_CONTEXT
    if model.find(key, list) is None:
        # Some GLM-5.2 files have indexer weights in every layer, and must not use them.
        full = [not shares or layer < 2 or layer % 4 == 2 for layer in range(layers)]
        config.assumed.add("index_topk_pattern")
    else:
        full = model.items(key, bool, int)[:layers]
        if len(full) < layers or not full[0]:
            raise model.error("its attention.indexer.types leaves a layer no top-k")
    config.values["index_topk_pattern"] = "".join("F" if f else "S" for f in full)
    if is_glm and (shares or not all(full)):
        # No key says so, but GLM-5.2's later draft steps reuse the first one's top-k.
        config.values[MTP_SHARES_TOP_K] = True
        if config.values["num_nextn_predict_layers"]:
            config.assumed.add(MTP_SHARES_TOP_K)


def read_config(model: GGUFModel) -> FileConfig:
    table = architecture_of(model)
    values = {name: source.read(model) for name, source in table.fields.items()}
    if (context := values["max_position_embeddings"]) > MAX_CONTEXT:
        raise model.error(f"its context_length, {context}, is over {MAX_CONTEXT}")
    heads = _latent_heads if is_latent(values) else _grouped_heads
    values |= _sizes(model) | heads(model, values) | read_pooling(model, table)
    for name, tensors in table.flags.items():
        values[name] = any(f"blk.0.{tensor}" in model.tensors for tensor in tensors)
    values |= {
        "architectures": [table.model_class],
        "model_type": table.model_type,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "quantization_config": {"quant_method": QUANTIZATION},
    }
    config = FileConfig(values)
    config.assume(**table.assumed)
    _add_optional_fields(model, config)
    _add_rope(model, table, config)
    if "n_routed_experts" in values:
        _add_routing(model, table, config)
    elif (chosen := values.get("num_experts_per_tok", 0)) > expert_count(values):
        raise model.error(f"it picks {chosen} of {expert_count(values)} experts")
    if "index_topk" in values:
        _add_index_pattern(model, config)
    for name, value in table.constants.items():
        if values.setdefault(name, value) != value:
            raise model.error(f"its {name} is {values[name]}, and has to be {value}")
    config.skipped_keys = account_for_keys(model, values)
    return config
