# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What becomes of each key of a file: it is used, skipped for a reason, or refused.

The table covers what llama.cpp reads for our architectures, and what its converter,
Ollama's and ik_llama.cpp's write for them. A key takes the first row that fits it.
"""

import fnmatch
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import regex as re

from vllm import envs
from vllm.transformers_utils.gguf.configs.rules import expert_count, is_latent
from vllm.transformers_utils.gguf.errors import name_some
from vllm.transformers_utils.gguf.format.model import GGUFModel

Config: TypeAlias = Mapping[str, Any]
Condition: TypeAlias = Callable[[Config], Any]

IGNORE_SETTING = "VLLM_GGUF_IGNORE_KEYS"


class Fate(Enum):
    USED = auto()
    HARMLESS = auto()  # skipped, and only `vllm gguf check` lists it
    NOTED = auto()  # skipped, and the log says so
    DOUBTED = auto()  # skipped, with a warning
    REFUSED = auto()


class Skipped(NamedTuple):
    fate: Fate
    reason: str


@dataclass(frozen=True)
class Row:
    fate: Fate
    keys: str
    """Names or patterns, apart by spaces. A leading dot stands for the architecture."""
    reason: str = ""
    when: Condition = lambda config: True
    """For which models the row holds."""
    neutral: tuple[Any, ...] = ()
    """Values that change nothing. One may be a function of the config."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.keys.split())))

    def is_neutral(self, value: Any, config: Config) -> bool:
        neutral = [n(config) if callable(n) else n for n in self.neutral]
        by_layer = value if type(value) is list else [value]
        return bool(neutral) and all(
            any(_equal(item, n) for n in neutral) for item in by_layer
        )


def _equal(value: Any, other: Any) -> bool:
    if type(value) is type(other) is float:  # a file rounds to float32
        return math.isclose(value, other, rel_tol=1e-6)
    return value == other


def _has(field: str) -> Condition:
    return lambda config: field in config


def _is(model_type: str) -> Condition:
    return lambda config: config["model_type"] == model_type


def _has_yarn(config: Config) -> bool:
    return config["rope_parameters"]["rope_type"] == "yarn"


def _has_ordinary_yarn(config: Config) -> bool:
    return _has_yarn(config) and not is_latent(config)


USED, HARMLESS, NOTED, DOUBTED, REFUSED = Fate
_LACKING = "this architecture has no such step"
_NOT_IN_LLAMA_CPP = "llama.cpp does not apply it to this architecture either"
_UNKNOWN = "it is unknown here, and may change the output"

_SIZES = (
    Row(
        USED,
        """.block_count .nextn_predict_layers .context_length .embedding_length
        .feed_forward_length .attention.head_count .attention.key_length
        .attention.layer_norm_rms_epsilon""",
    ),
    Row(USED, ".attention.head_count_kv", when=_has("head_dim")),
    Row(
        USED,
        """.attention.q_lora_rank .attention.kv_lora_rank .attention.value_length
        .attention.key_length_mla .attention.value_length_mla""",
        when=is_latent,
    ),
    Row(
        USED,
        """.attention.indexer.head_count .attention.indexer.key_length
        .attention.indexer.top_k .attention.indexer.types""",
        when=_has("index_topk"),
    ),
    Row(
        NOTED,
        ".attention.indexer.*",
        "a deepseek2 file has no indexer, and attends to its whole context",
        when=_is("deepseek_v3"),
        neutral=(0,),
    ),
)

_EXPERTS = (
    Row(USED, ".expert_count .expert_used_count", when=expert_count),
    Row(USED, ".expert_feed_forward_length", when=_has("moe_intermediate_size")),
    Row(
        USED,
        """.leading_dense_block_count .expert_shared_count .expert_weights_scale
        .expert_weights_norm .expert_gating_func .expert_group_count
        .expert_group_used_count""",
        when=_has("n_routed_experts"),
    ),
    Row(USED, ".expert_weights_norm .norm_top_k_prob", when=_is("qwen3_moe")),
    Row(
        HARMLESS,
        ".expert_* .norm_top_k_prob",
        "the model has no experts",
        when=lambda config: not expert_count(config),
    ),
    Row(
        REFUSED,
        """.expert_weights_scale .expert_gating_func .expert_group_count
        .expert_group_used_count .moe_every_n_layers .interleave_moe_layer_step""",
        _LACKING,
        neutral=(0, 1),
    ),
    Row(REFUSED, ".expert_weights_norm", "its router always normalizes", neutral=(1,)),
)

# The check of each tensor's shape covers these, so they cannot be wrong unnoticed.
_SHAPES = (
    Row(
        HARMLESS,
        """.vocab_size .attention.head_count_kv .attention.value_length
        .attention.head_dim .attention.q_lora_rank .attention.kv_lora_rank
        .attention.key_length_mla .attention.value_length_mla
        .leading_dense_block_count .expert_shared_count .expert_feed_forward_length
        .expert_shared_feed_forward_length""",
        "the tensors' shapes say the same",
    ),
)

_ROPE = (
    Row(
        USED,
        """.rope.dimension_count .rope.freq_base .rope.scale_linear .rope.scaling.type
        .rope.scaling.factor""",
    ),
    Row(
        USED,
        """.rope.scaling.original_context_length .rope.scaling.yarn_attn_factor
        .rope.scaling.yarn_beta_fast .rope.scaling.yarn_beta_slow""",
        when=_has_yarn,
    ),
    Row(
        USED,
        ".rope.scaling.attn_factor .rope.scaling.yarn_truncate",
        when=_has_ordinary_yarn,
    ),
    Row(
        NOTED,
        ".rope.scaling.yarn_log_multiplier",
        _NOT_IN_LLAMA_CPP,
        when=_has_ordinary_yarn,
        neutral=(0,),
    ),
    Row(USED, ".rope.scaling.yarn_log_multiplier", when=_has_yarn),
    Row(
        NOTED,
        ".rope.scaling.yarn_ext_factor",
        "neither llama.cpp nor transformers applies it",
        when=_has_yarn,
        neutral=(-1, 1),
    ),
    Row(
        REFUSED,
        ".rope.scaling.yarn_truncate",
        "with latent attention, YaRN always truncates",
        when=_has_yarn,
        neutral=(True,),
    ),
    Row(
        HARMLESS,
        ".rope.scaling.original_context_length .rope.scaling.yarn_*",
        "the model has no YaRN",
    ),
    Row(
        REFUSED,
        ".rope.scaling.attn_factor",
        "it is implemented only for YaRN without latent attention",
        neutral=(1,),
    ),
    Row(REFUSED, ".attention.rope_pattern", "all layers have RoPE", neutral=(True,)),
    Row(HARMLESS, ".rope.scaling.finetuned", "it only describes the training"),
    Row(
        HARMLESS,
        """.rope.dimension_sections .rope.mrope_section .rope.section_order
        .n_deepstack_layers .deepstack_mapping""",
        "it applies only to images",
    ),
)

_POOLING = (
    Row(USED, ".pooling_type", when=_has("sequence_pooling")),
    Row(
        REFUSED,
        ".pooling_type",
        "embeddings pool by the mean (1), the first token (2) or the last (3), and a "
        "reranker (4) needs a classifier, which is not implemented",
        neutral=(0, -1, 2**32 - 1),
    ),
    Row(USED, ".attention.causal", when=_has("is_causal")),
    Row(
        REFUSED,
        ".attention.causal",
        "only dense llama, qwen2 and qwen3 models can attend to later tokens",
        neutral=(True,),
    ),
    Row(HARMLESS, ".classifier.*", "no classifier is served"),
    Row(
        REFUSED,
        ".embedding_length_out",
        "a projection of the embeddings is not implemented",
        neutral=(0, lambda config: config["hidden_size"]),
    ),
)

_OTHER_STEPS = (
    Row(
        USED,
        ".attention.scale .embedding_scale .residual_scale .logit_scale",
        when=_is("granitemoe"),
    ),
    Row(
        REFUSED,
        ".attention.scale",
        _LACKING,
        neutral=(0, lambda config: config.get("head_dim", math.inf) ** -0.5),
    ),
    Row(
        REFUSED,
        """.embedding_scale .residual_scale .logit_scale .attention.output_scale
        .attention.value_scale .rope.scaling.alpha .num_loops""",
        _LACKING,
        neutral=(0, 1),
    ),
    Row(
        REFUSED,
        """.*_logit_softcapping .attention.max_alibi_bias .attention.clamp_kqv
        .attention.temperature_scale .swiglu_clamp* .use_parallel_residual
        .classifier_free_guidance""",
        _LACKING,
        neutral=(0,),
    ),
    Row(REFUSED, ".hidden_activation", _LACKING, neutral=("silu", "swiglu", "")),
    Row(REFUSED, ".decision.*", "decision models are not implemented", neutral=(0,)),
    Row(
        REFUSED,
        "prism.hadamard.*",
        "weights in a Hadamard basis are not implemented",
        neutral=(False,),
    ),
    # Writers copy a window from configs that also switch it off, as Qwen2's do.
    Row(
        NOTED,
        ".attention.sliding_window .attention.sliding_window_pattern",
        _NOT_IN_LLAMA_CPP,
        neutral=(0, lambda config: config["max_position_embeddings"]),
    ),
    Row(NOTED, ".vocab_size_unpadded", _NOT_IN_LLAMA_CPP, neutral=(0,)),
    Row(HARMLESS, ".*_swa", "no layer has a sliding window"),
    Row(HARMLESS, ".attention.temperature_length", "it has no temperature_scale"),
    Row(HARMLESS, ".attention.layer_norm_epsilon", "the model's norms are RMS norms"),
)

_SAMPLING = (
    Row(
        USED,
        """general.sampling.temp general.sampling.top_k general.sampling.top_p
        general.sampling.min_p general.sampling.penalty_repeat
        general.sampling.penalty_last_n""",
    ),
    Row(
        NOTED,
        "general.sampling.mirostat general.sampling.xtc_probability",
        "vLLM has no such sampler",
        neutral=(0,),
    ),
    Row(
        HARMLESS,
        "general.sampling.mirostat_* general.sampling.xtc_threshold",
        "it tunes a sampler that vLLM lacks",
    ),
    Row(NOTED, "general.sampling.sequence", "vLLM's samplers run in a fixed order"),
    Row(DOUBTED, "general.sampling.*", _UNKNOWN),
)

_TOKENIZER = (
    Row(
        USED,
        """tokenizer.ggml.model tokenizer.ggml.pre tokenizer.ggml.tokens
        tokenizer.ggml.token_type tokenizer.ggml.scores tokenizer.ggml.merges
        tokenizer.ggml.bos_token_id tokenizer.ggml.eos_token_id
        tokenizer.ggml.eot_token_id tokenizer.ggml.eom_token_id
        tokenizer.ggml.unknown_token_id tokenizer.ggml.padding_token_id
        tokenizer.ggml.add_bos_token tokenizer.ggml.add_eos_token
        tokenizer.ggml.add_space_prefix tokenizer.chat_template
        tokenizer.chat_template.tool_use tokenizer.ggml.eos_token_ids
        tokenizer.ggml.fim_pad_token_id tokenizer.ggml.fim_rep_token_id
        tokenizer.ggml.fim_sep_token_id tokenizer.ggml.metaspace.prepend_scheme
        tokenizer.ggml.normalizer.nfc tokenizer.ggml.normalizer.lowercase
        tokenizer.ggml.normalizer.strip_accents general.name""",
    ),
    Row(
        HARMLESS,
        "tokenizer.chat_templates tokenizer.chat_template.*",
        "vLLM chooses only between the default template and that for tools",
    ),
    Row(
        HARMLESS,
        "tokenizer.ggml.*_token_id tokenizer.ggml.token_type_count",
        "no request gives a token this role",
    ),
    Row(
        HARMLESS,
        "tokenizer.ggml.add_*_token",
        "only BOS and EOS go around a text",
    ),
    Row(
        HARMLESS,
        """tokenizer.huggingface.json tokenizer.rwkv.* tokenizer.tts_dict*
        tokenizer.ggml.precompiled_charsmap""",
        "it is for another kind of tokenizer",
    ),
    Row(
        NOTED,
        """tokenizer.ggml.remove_extra_whitespaces tokenizer.ggml.clean_spaces
        tokenizer.ggml.dna_auto_tags tokenizer.ggml.suppress_tokens""",
        "it is not implemented",
        neutral=(False,),
    ),
    # No refusal, since `--tokenizer` may replace the file's.
    Row(DOUBTED, "tokenizer.*", _UNKNOWN),
)

_DESCRIPTION = "it only describes the file"
_REST = (
    Row(
        USED,
        """general.architecture general.type general.alignment split.no split.count
        split.tensors.count""",
    ),
    Row(HARMLESS, ".tensor_data_layout", _DESCRIPTION),
    Row(REFUSED, ".*", _UNKNOWN, neutral=(0, "")),  # zero is how writers omit a value
    Row(HARMLESS, "*", _DESCRIPTION),  # such as general.*, quantize.* and a tool's own
)

TABLE = (
    *_SIZES,
    *_EXPERTS,
    *_SHAPES,
    *_ROPE,
    *_POOLING,
    *_OTHER_STEPS,
    *_SAMPLING,
    *_TOKENIZER,
    *_REST,
)


def row_of(key: str, architecture: str, config: Config) -> Row:
    is_own = key.startswith(f"{architecture}.")
    name = key.removeprefix(architecture) if is_own else key.lstrip(".")
    return next(row for row in TABLE if row.pattern.match(name) and row.when(config))


def _fate(key: str, value: Any, row: Row, config: Config) -> Skipped:
    if row.fate is HARMLESS:
        return Skipped(HARMLESS, row.reason)
    if key in map(str.strip, envs.VLLM_GGUF_IGNORE_KEYS.split(",")):
        return Skipped(NOTED, f"{IGNORE_SETTING} names it")
    if not row.is_neutral(value, config):
        return Skipped(row.fate, row.reason)
    if row.reason == _UNKNOWN:  # for a key that we do not know, zero may mean something
        return Skipped(DOUBTED, _UNKNOWN)
    return Skipped(HARMLESS, "its value changes nothing")


def account_for_keys(model: GGUFModel, config: Config) -> dict[str, Skipped]:
    """The keys that are skipped. Those that only describe count once by namespace."""
    architecture, skipped = model.require("general.architecture", str), {}
    for key, value in model.metadata.items():
        row = row_of(key, architecture, config)
        if row is TABLE[-1] and "." in key:
            key = key.partition(".")[0] + ".*"
        if row.fate is not USED:
            skipped[key] = _fate(key, value, row, config)
    if refused := [key for key, (fate, _) in skipped.items() if fate is REFUSED]:
        first, *others = refused
        cause = (
            f"its {first} is not supported at {model.metadata[first]!r:.60}: "
            f"{skipped[first].reason}"
        )
        cause += f". Nor are {name_some(others)}" if others else ""
        remedy = (
            "Use another file, or if the model is right without such keys, set "
            f"{IGNORE_SETTING}={','.join(refused[:32])}"
        )
        raise model.error(cause, remedy)
    return skipped
