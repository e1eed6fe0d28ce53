# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the original repository, as `--hf-config-path` or `--tokenizer`, adds to a file.

The file describes the weights, so it stays the source of the config. The original
config is read as plain JSON. It settles what the file leaves unsaid and must agree with
the rest. Nothing else of it is used, so its `quantization_config` cannot leak in.
"""

import json
import math
import os
from pathlib import Path
from typing import Any

import regex as re

from vllm.transformers_utils.gguf.configs.architectures import ARCHITECTURES
from vllm.transformers_utils.gguf.configs.config import (
    MTP_SHARES_TOP_K,
    FileConfig,
    routing_fault,
)
from vllm.transformers_utils.gguf.configs.rope import LLAMA3_CONTEXT, yarn_gain
from vllm.transformers_utils.gguf.configs.rules import is_latent
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.model import GGUFModel

# Fields that may rightly differ between a model and a GGUF file made from it.
_FREE = {
    "architectures",
    "dtype",
    "max_position_embeddings",
    "num_nextn_predict_layers",
    "quantization_config",
    "topk_method",
}
_MODEL_TYPES = {table.model_type for table in ARCHITECTURES.values()}
_LABELLED_AS = {("deepseek_v3", "deepseek_v32")}  # a V3.2 file labelled V3 runs dense
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_DROP_IT = "Name this model's own config, or drop --hf-config-path: the file needs none"


def read_json(location: str, name: str, revision: str | None) -> dict[str, Any] | None:
    """A file of a local folder or of a hub's repository, or None if it has none."""
    try:
        if os.path.isdir(location):
            path = Path(location, name)
            content = json.loads(path.read_bytes()) if path.is_file() else None
        else:
            from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

            content = get_hf_file_to_dict(name, location, revision)
        if not isinstance(content, dict | None):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        remedy = "Check this name, or drop its option: a GGUF file needs no other"
        raise GGUFError(location, f"{name} cannot be read ({error})", remedy) from None
    return content


def read_original(location: str, revision: str | None) -> dict[str, Any]:
    if (original := read_json(location, "config.json", revision)) is None:
        raise GGUFError(location, "no config.json was found there", _DROP_IT)
    return original


def read_vocabulary(location: str, revision: str | None) -> dict[str, int]:
    """A tokenizer's ids by token. Empty if no JSON file of it lists them."""
    remedy = "Name this model's own tokenizer, or drop --tokenizer"
    if (tokenizer := read_json(location, "tokenizer.json", revision)) is None:
        if read_json(location, "tokenizer_config.json", revision) is None:
            raise GGUFError(location, "no tokenizer was found there", remedy)
        tokenizer = {"model": {"vocab": read_json(location, "vocab.json", revision)}}
    try:
        ids = tokenizer["model"].get("vocab") or {}
        if isinstance(ids, list):  # pieces with their scores
            ids = {piece: index for index, (piece, _) in enumerate(ids)}
        ids |= {t["content"]: t["id"] for t in tokenizer.get("added_tokens") or ()}
        return {token: int(index) for token, index in ids.items()}
    except _MALFORMED as error:
        cause = f"its vocabulary is malformed ({error!r})"
        raise GGUFError(location, cause, remedy) from None


def _index_pattern(original: dict[str, Any], layers: int) -> str | None:
    if kinds := original.get("indexer_types") or original.get("index_topk_pattern"):
        return "".join(kind[0].upper() for kind in kinds[:layers])
    if period := original.get("index_topk_freq"):
        offset = original.get("index_skip_topk_offset", 2)
        return "".join("FS"[max(n - offset + 1, 0) % period > 0] for n in range(layers))
    return None


def _rope(original: dict[str, Any]) -> dict[str, Any]:
    rope: Any = original.get("rope_parameters") or original.get("rope_scaling") or {}
    older = {"rope_type": rope.get("type"), "rope_theta": original.get("rope_theta")}
    rope = older | rope
    if rope["rope_type"] == "llama3":  # a file keeps only the ratios of these
        scale = LLAMA3_CONTEXT / rope.pop("original_max_position_embeddings")
        for name in ("low_freq_factor", "high_freq_factor"):
            rope[name] = float(f"{rope[name] * scale:.4g}")
    return rope


def _differences(
    ours: dict[str, Any], theirs: dict[str, Any], free: set[str]
) -> list[str]:
    found = []
    for name, value in ours.items():
        if (other := theirs.get(name)) is None or name in free:
            continue
        if isinstance(value, dict):
            found += _differences(value, other, free)
        elif other != value and not (
            isinstance(value, float)
            and isinstance(other, int | float)
            and math.isclose(value, other, rel_tol=1e-5)
        ):
            # Or "8" and 8 would look the same, as would a word with spaces around it.
            is_plain = type(other) is not str or other.isidentifier()
            other = other if is_plain else repr(other)
            found.append(f"{name} is {other} there and {value} in the file")
    return found


def _admit_unstated(config: FileConfig, original: dict[str, Any]) -> None:
    """Makes assumptions of the fields that most files leave at their defaults."""
    values, theirs = config.values, original["rope_parameters"]
    if "index_topk" in values and original.get(MTP_SHARES_TOP_K) is not None:
        config.assume(**{MTP_SHARES_TOP_K: False})
    ours = values["rope_parameters"]
    if not ours["rope_type"] == theirs["rope_type"] == "yarn":
        return
    gain = yarn_gain(theirs | {"factor": ours["factor"]})
    if is_latent(values) and ours["factor"] <= 1 and gain != 1:
        raise ValueError("YaRN has an attention_factor, but scales nothing")
    if "attention_factor" in config.assumed or not (
        "attention_factor" in ours or math.isclose(gain, yarn_gain(ours), rel_tol=1e-5)
    ):
        ours["attention_factor"] = theirs["attention_factor"] = float(gain)
        config.assumed.add("attention_factor")
    if theirs.get("truncate") is False:
        # With latent attention it stays true, and so is reported as a difference.
        ours["truncate"] = is_latent(values)


def _like(assumed: Any, value: Any) -> Any:
    """`value` in the type of the assumption that it replaces."""
    kind = type(assumed)
    if kind in (bool, int) and value != kind(value):  # such as "false", or 2.5
        raise ValueError(f"{value!r} is not of type {kind.__name__}")
    if kind in (int, float) and not 0 <= kind(value) < math.inf:
        raise ValueError(f"{value!r} is out of range")
    return kind(value)


def _check_settled(values: dict[str, Any]) -> None:
    if "n_routed_experts" in values and (fault := routing_fault(values)):
        raise ValueError(fault)
    pattern, layers = values.get("index_topk_pattern"), values["num_hidden_layers"]
    if pattern is not None and not re.fullmatch(f"F[FS]{{{layers - 1}}}", pattern):
        raise ValueError(f"{pattern} does not give each of {layers} layers a top-k")


def _settle(config: FileConfig, original: dict[str, Any]) -> list[str]:
    """Replaces assumptions, and returns the differences that remain."""
    values = config.values
    original = original | original.get("text_config", {})
    original |= {
        "rope_parameters": _rope(original),
        "index_topk_pattern": _index_pattern(original, values["num_hidden_layers"]),
    }
    _admit_unstated(config, original)
    for name, value in (original["rope_parameters"] | original).items():
        if name in config.assumed and value is not None:
            config.holder(name)[name] = _like(config.holder(name)[name], value)
            config.assumed.remove(name)
    _check_settled(values)
    free = _FREE | ({"num_key_value_heads"} if is_latent(values) else set())
    if not values["tie_word_embeddings"]:  # a converter may write the table twice
        free.add("tie_word_embeddings")
    # A type that we do not know may share the file's architecture, as Mistral does.
    kinds = values["model_type"], original.get("model_type")
    if kinds[1] not in _MODEL_TYPES or kinds in _LABELLED_AS:
        free.add("model_type")
    return _differences(values, original, free)


def reconcile(
    model: GGUFModel, config: FileConfig, original: dict[str, Any], location: str
) -> None:
    try:
        differences = _settle(config, original)
    except _MALFORMED as error:
        cause = f"its config.json is malformed ({error!r})"
        raise GGUFError(location, cause, _DROP_IT) from None
    if differences:
        cause = f"--hf-config-path {location} contradicts it: {'; '.join(differences)}"
        raise model.error(cause, _DROP_IT)
