# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The small tensors that a converter writes beside a weight of NVFP4 or F8_E4M3.

They may accompany a weight of any type, and each is named like it, with another ending.
"""

from dataclasses import replace

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.header import Tensor
from vllm.transformers_utils.gguf.format.model import CONVERT_AGAIN

_FOR_ITS_CACHE = "scales for llama.cpp's fp8 cache of keys and values"
# By ending, why a companion is not loaded.
_SKIPPED = {
    "input_scale": "scales for rounding activations, which llama.cpp ignores too",
    "k_scale": _FOR_ITS_CACHE,
    "v_scale": _FOR_ITS_CACHE,
}
# The matrices that llama.cpp multiplies by no factor. Theirs stay unclaimed, an error.
_WITHOUT_FACTORS = ("token_embd", "attn_k_b", "attn_v_b")


def _matrix_of(name: str, tensors: dict[str, Tensor]) -> Tensor | None:
    weight = tensors.get(name.rpartition(".")[0] + ".weight")
    return weight if weight and len(weight.shape) > 1 else None


def unused_companions(tensors: dict[str, Tensor]) -> dict[str, str]:
    """By name, the reason for skipping each."""
    reasons = {name: _SKIPPED.get(name.rpartition(".")[2]) for name in tensors}
    return {
        n: reason for n, reason in reasons.items() if reason and _matrix_of(n, tensors)
    }


def with_factors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes each `.scale` the `factors` of its weight, and no tensor of its own."""
    result = dict(tensors)
    for name, scale in tensors.items():
        *_, role, ending = "", *name.split(".")
        if ending != "scale" or role in _WITHOUT_FACTORS:
            continue
        if weight := _matrix_of(name, tensors):
            count = weight.shape[0] if len(weight.shape) > 2 else 1
            if scale.shape != (count,) or scale.type_name not in ("F32", "F16", "BF16"):
                cause = f"tensor {name} is not a float for each matrix of {weight.name}"
                raise GGUFError(scale.path, cause, CONVERT_AGAIN)
            result[weight.name] = replace(weight, factors=result.pop(name))
    return result
