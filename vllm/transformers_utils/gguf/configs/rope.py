# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model's RoPE parameters, from its metadata and its `rope_freqs` tensor."""

import math
from typing import Any

import numpy as np

from vllm.transformers_utils.gguf.configs.architectures import Field
from vllm.transformers_utils.gguf.format.model import FREQUENCY_FACTORS, GGUFModel

LLAMA3_CONTEXT = 8192

# The field, its key, the unit in which the file states it, and its usual value.
_YARN_FIELDS = (
    ("beta_fast", "yarn_beta_fast", 1.0, 32.0),
    ("beta_slow", "yarn_beta_slow", 1.0, 1.0),
)
_LATENT_YARN_FIELDS = (
    *_YARN_FIELDS,
    ("mscale", "yarn_log_multiplier", 0.1, 1.0),
    ("mscale_all_dim", "yarn_log_multiplier", 0.1, 0.0),
)
_FACTOR = Field("rope.scaling.factor", float)
_ORIGINAL_CONTEXT = Field("rope.scaling.original_context_length", default=None)


def _magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def yarn_gain(rope: dict[str, Any]) -> float:
    """What YaRN multiplies each cosine and sine by, as transformers has it."""
    if gain := rope.get("attention_factor"):
        return gain
    factor = rope["factor"]
    if (mscale := rope.get("mscale")) and (all_dim := rope.get("mscale_all_dim")):
        return _magnitude(factor, mscale) / _magnitude(factor, all_dim)
    return _magnitude(factor)


def latent_rope(rope: dict[str, Any]) -> dict[str, Any]:
    """The same RoPE for vLLM's DeepSeek classes, which know a gain only as `mscale`."""
    rope = dict(rope)
    if (gain := rope.pop("attention_factor", None)) and gain != yarn_gain(rope):
        wanted = gain * _magnitude(rope["factor"], rope["mscale_all_dim"])
        rope["mscale"] = (wanted - 1) / (_magnitude(rope["factor"]) - 1)
    return rope


def _add_gain(
    model: GGUFModel, rope: dict[str, Any], latent: bool, assumed: set[str]
) -> None:
    # The converter writes either of two fields as `yarn_attn_factor`. One is the gain
    # itself, transformers' `attention_factor`, which is above 1. The other is an old
    # `attn_factor` that damps the gain, and that transformers and llama.cpp ignore.
    if stated := Field("rope.scaling.yarn_attn_factor", float, None).read(model):
        is_gain = stated > 1 and rope["factor"] > 1
        rope["attention_factor"] = stated if is_gain else yarn_gain(rope)
        assumed.add("attention_factor")
    if latent:
        return
    if (times := Field("rope.scaling.attn_factor", float, 1.0).read(model)) != 1:
        rope["attention_factor"] = yarn_gain(rope) * times
        assumed.discard("attention_factor")
    if model.find("{arch}.rope.scaling.yarn_truncate", bool) is False:
        rope["truncate"] = False


def _yarn(model: GGUFModel, latent: bool, assumed: set[str]) -> dict[str, Any]:
    if not (context := _ORIGINAL_CONTEXT.read(model)):  # Ollama's files omit it
        context = Field("context_length").read(model)
        assumed.add("original_max_position_embeddings")
    rope = {
        "rope_type": "yarn",
        "factor": _FACTOR.read(model),
        "original_max_position_embeddings": context,
    }
    for name, key, unit, default in _LATENT_YARN_FIELDS if latent else _YARN_FIELDS:
        if value := Field(f"rope.scaling.{key}", float, None).read(model):
            rope[name] = round(value / unit, 6)
        else:
            rope[name] = default
            assumed.add(name)
    _add_gain(model, rope, latent, assumed)
    return rope


@np.errstate(all="ignore")  # what is not finite fails the comparison at the end
def _llama3(model: GGUFModel, theta: float, size: int) -> dict[str, Any]:
    """The converter keeps only what Llama 3's scaling divides each frequency by.

    Slow frequencies are divided by one factor, fast ones are kept, and between them the
    weight of the kept frequency is linear in its turns over the original context.
    """
    divisors = model.floats(FREQUENCY_FACTORS, size // 2).astype(np.float64)
    if (divisors == 1).all():
        return {}
    turns = LLAMA3_CONTEXT / (2 * math.pi) * theta ** -(np.arange(size // 2) * 2 / size)
    factor = divisors.max()
    weights = (factor / divisors - 1) / (factor - 1)
    between = np.flatnonzero((weights > 1e-4) & (weights < 1 - 1e-4))
    low, high = 1.0, 4.0
    if len(between) > 1:
        fast, slow = between[0], between[-1]
        span = (turns[fast] - turns[slow]) / (weights[fast] - weights[slow])
        start = turns[slow] - weights[slow] * span
        low, high = float(f"{start:.4g}"), float(f"{start + span:.4g}")
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if not (
        0 < low < high < math.inf
        and np.allclose(divisors * (kept + (1 - kept) / factor), 1, rtol=1e-3)
    ):
        cause = f"its {FREQUENCY_FACTORS} does not follow Llama 3's RoPE scaling"
        raise model.error(cause, "Use a file with that scaling, or with YaRN or none")
    return {
        "rope_type": "llama3",
        "factor": float(f"{factor:.6g}"),
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": LLAMA3_CONTEXT,
    }


def read_rope(
    model: GGUFModel, head_size: int | None
) -> tuple[dict[str, Any], set[str]]:
    """The parameters, and those that are assumed. Latent attention has no head size."""
    theta = Field("rope.freq_base", float, 10000.0).read(model)
    rope, assumed = {"rope_type": "default", "rope_theta": theta}, set[str]()
    scaling = model.find("{arch}.rope.scaling.type", str)
    # Early files name no type, and mean a linear one.
    early = Field("rope.scale_linear", float, 1.0).read(model)
    linear = Field(_FACTOR.key, float, early).read(model)
    if scaling == "yarn":
        rope |= _yarn(model, latent=head_size is None, assumed=assumed)
    elif head_size and scaling in (None, "linear"):
        rope |= {"rope_type": "linear", "factor": linear} if linear != 1 else {}
    elif scaling != "none" and (scaling or linear != 1):
        cause = f"its RoPE scaling, {scaling or 'linear'}, is not supported"
        raise model.error(cause, "Use a file with YaRN or with no scaling")
    if FREQUENCY_FACTORS in model.tensors:
        if not head_size or rope["rope_type"] != "default":
            cause = f"its {FREQUENCY_FACTORS} does not fit its other RoPE settings"
            raise model.error(cause)
        rope |= _llama3(model, theta, head_size)
    return rope, assumed
