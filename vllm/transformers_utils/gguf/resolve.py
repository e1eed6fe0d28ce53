# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns a GGUF reference into a folder of ordinary files, for the rest of vLLM."""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.logger import init_logger
from vllm.transformers_utils.gguf import cache
from vllm.transformers_utils.gguf.configs import hf_config
from vllm.transformers_utils.gguf.configs.config import FileConfig, read_config
from vllm.transformers_utils.gguf.configs.keys import IGNORE_SETTING, Fate
from vllm.transformers_utils.gguf.configs.pooling import pooling_files
from vllm.transformers_utils.gguf.configs.rope import latent_rope
from vllm.transformers_utils.gguf.configs.rules import is_latent
from vllm.transformers_utils.gguf.configs.sampling import (
    checked_generation_config,
    read_sampling,
)
from vllm.transformers_utils.gguf.errors import name_some
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.planning.plan import PLAN_FILE, LoadPlan, make_plan
from vllm.transformers_utils.gguf.sources.hub import HubOptions
from vllm.transformers_utils.gguf.sources.opening import open_metadata, open_model
from vllm.transformers_utils.gguf.sources.recognition import (
    is_gguf_reference,
    may_hold_gguf,
)
from vllm.transformers_utils.gguf.sources.references import (
    has_only_gguf_weights,
    is_on_a_hub,
    locate,
)
from vllm.transformers_utils.gguf.tokenizers.chat_templates import check_encoding
from vllm.transformers_utils.gguf.tokenizers.tokenizer import (
    check_draft_vocabulary,
    check_vocabulary,
    stop_token_ids,
    template_files,
    token_id,
    tokenizer_files,
    vocabulary_of,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig

logger = init_logger(__name__)

# These models read a GGUF file themselves, given the config of `--hf-config-path`.
_SELF_LOADING = ("FlintForCausalLM",)


class Original(NamedTuple):
    """What `--hf-config-path` holds."""

    location: str
    config: dict[str, Any]
    generation: dict[str, Any]


@dataclass(frozen=True)
class Resolved:
    model: GGUFModel
    config: FileConfig
    generation: dict[str, Any]
    plan: LoadPlan


def _generation_config(model: GGUFModel, original: dict[str, Any]) -> dict[str, Any]:
    stops = [*stop_token_ids(model), *original.get("eos_token_id", ())]
    return original | {"eos_token_id": list(dict.fromkeys(stops)) or None}


def _read_original(location: str | None, revision: str | None) -> Original | None:
    if not location:
        return None
    if is_gguf_reference(location):
        return Original(location, read_config(open_model(location)).values, {})
    config = hf_config.read_original(location, revision)
    generation = hf_config.read_json(location, "generation_config.json", revision)
    generation = checked_generation_config(generation or {}, location)
    return Original(location, config, generation)


def _resolve(model: GGUFModel, original: Original | None) -> Resolved:
    config = read_config(model)
    if original:
        hf_config.reconcile(model, config, original.config, original.location)
    generation, skipped = read_sampling(model)
    generation |= _generation_config(model, original.generation if original else {})
    config.skipped_keys |= skipped
    config.values["bos_token_id"] = token_id(model, "bos")
    config.values["eos_token_id"] = generation["eos_token_id"]
    return Resolved(model, config, generation, make_plan(model, config.values))


def _revision_of_others(reference: str, revision: str | None) -> str | None:
    """The revision for `--hf-config-path` and `--tokenizer`.

    If the model comes from a hub, `--revision` names a commit of that repository alone.
    """
    return None if is_on_a_hub(reference) else revision


def resolve(
    reference: str, hf_config_path: str | None = None, revision: str | None = None
) -> Resolved:
    """Reads and checks all that can be known from the headers."""
    original = _read_original(hf_config_path, _revision_of_others(reference, revision))
    return _resolve(open_model(reference, HubOptions(revision)), original)


def _tokenizer_folder(model: GGUFModel) -> str:
    return str(cache.store(tokenizer_files(model)))


def resolve_tokenizer(name: Any, revision: str | None = None) -> Any:
    """A tokenizer folder for a GGUF reference. Any other name is returned as it is."""
    if not is_gguf_reference(name):
        return name
    return _tokenizer_folder(open_metadata(str(name), HubOptions(revision)))


def check_tokenizer(
    model: GGUFModel, location: str, revision: str | None = None
) -> GGUFModel | None:
    """Refuses a `--tokenizer` whose ids mean other tokens. Returns a GGUF one."""
    if not is_gguf_reference(location):
        check_encoding(location)
        check_vocabulary(model, hf_config.read_vocabulary(location, revision), location)
        return None
    other = open_metadata(location, HubOptions(revision))
    check_vocabulary(model, vocabulary_of(other), location)
    return other


def download(model: str, options: HubOptions) -> str:
    """The local path of a hub's GGUF model. For any other model, it is empty."""
    wanted = is_on_a_hub(model) and _means_gguf(model, options)
    return str(locate(model, options)) if wanted else ""


def _means_gguf(model: str, options: HubOptions) -> bool:
    """Whether a model's weights are GGUF, by a look at its files if need be."""
    if is_gguf_reference(model):
        return True
    if os.path.isdir(model) and _loads_itself(
        hf_config.read_json(model, "config.json", None) or {}
    ):
        return False
    return may_hold_gguf(model) and has_only_gguf_weights(model, options)


def peek(
    reference: str, hf_config_path: str | None, options: HubOptions
) -> tuple[GGUFModel, str | None] | None:
    """A model's metadata, and the revision of its `--tokenizer`, before it is resolved.

    None for a model that `resolve_model_config` leaves to upstream.
    """
    if not _means_gguf(reference, options):
        return None
    revision = _revision_of_others(reference, options.revision)
    original = _read_original(hf_config_path, revision)
    if original and _loads_itself(original.config):
        return None
    return open_metadata(reference, options), revision


def _loads_itself(config: dict[str, Any]) -> bool:
    return any(name in _SELF_LOADING for name in config.get("architectures") or ())


def _resolve_other_tokenizer(
    config: "ModelConfig", model: GGUFModel, revision: str | None
) -> None:
    if config.tokenizer_revision == config.revision:  # it defaults to --revision
        config.tokenizer_revision = revision
    name, revision = config.tokenizer, config.tokenizer_revision
    if config.skip_tokenizer_init:
        config.tokenizer = resolve_tokenizer(name, revision)
    elif config.runner == "draft" and not is_gguf_reference(name):
        check_draft_vocabulary(model, hf_config.read_vocabulary(name, revision))
    elif other := check_tokenizer(model, name, revision):
        config.tokenizer = _tokenizer_folder(other)


def _log_doubts(reference: str, config: FileConfig) -> None:
    if assumed := config.assumptions():
        logger.info(
            "%s does not state these, so they are assumed: %s", reference, assumed
        )
    for skip in dict.fromkeys(config.skipped_keys.values()):
        keys = name_some(k for k, other in config.skipped_keys.items() if other == skip)
        if skip.fate is Fate.NOTED:
            logger.info("%s: skipping the key %s: %s.", reference, keys, skip.reason)
        elif skip.fate is Fate.DOUBTED:
            line = "%s: skipping the key %s: %s. If it does not, name it in %s."
            logger.warning(line, reference, keys, skip.reason, IGNORE_SETTING)


def _config_json(values: dict[str, Any]) -> str:
    if is_latent(values):
        values = values | {
            "rope_parameters": latent_rope(values["rope_parameters"]),
            # The fused MoE block computes float32 logits. Without this field, upstream
            # does so only for the model_type glm_moe_dsa, which an MTP config loses.
            "moe_router_dtype": "float32",
        }
    return json.dumps(values, indent=2)


def resolve_model_config(config: "ModelConfig") -> None:
    """Points `model` and `tokenizer` at the folder, and `model_weights` at the file."""
    reference = config.model_weights or config.model
    options = HubOptions(config.revision, getattr(config, "hf_token", None))
    if not _means_gguf(reference, options):
        config.tokenizer = resolve_tokenizer(
            config.tokenizer, config.tokenizer_revision
        )
        return
    revision = _revision_of_others(config.model, config.revision)
    original = _read_original(config.hf_config_path, revision)
    if original and _loads_itself(original.config):
        return
    resolved = _resolve(open_model(reference, options), original)
    _log_doubts(reference, resolved.config)
    files = {
        "config.json": _config_json(resolved.config.values),
        "generation_config.json": json.dumps(resolved.generation, indent=2),
        PLAN_FILE: resolved.plan.to_json(),
    } | pooling_files(resolved.config.values)
    if own_tokenizer := config.tokenizer in (config.model, reference):
        files |= tokenizer_files(resolved.model)
    else:
        files |= template_files(resolved.model)
    folder = str(cache.store(files))

    # For DeepSeek V3.2, "auto" would replace the file's chat template with a built-in.
    from_file = own_tokenizer or is_gguf_reference(config.tokenizer)
    if config.tokenizer_mode == "auto" and from_file:
        config.tokenizer_mode = "hf"
    if own_tokenizer:
        config.tokenizer = folder
    else:
        _resolve_other_tokenizer(config, resolved.model, revision)
    if config.served_model_name == config.model and not is_on_a_hub(config.model):
        config.served_model_name = reference
    config.model, config.model_weights, config.hf_config_path = folder, reference, None
