# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The projected speeds, for the one setup that they describe.

That is GLM-5's shape in UD-Q4_K_XL, on eight RTX PRO 6000 at TP=8.
"""

from collections import Counter
from typing import NamedTuple

from vllm.entrypoints.cli.gguf.plan.fit import Fit
from vllm.entrypoints.cli.gguf.plan.gpus import plain_name
from vllm.entrypoints.cli.gguf.plan.model import Model
from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.entrypoints.cli.gguf.plan.projection import (
    DRAFT_TOKENS,
    PREFILL_TOKENS,
    project_decode_rate,
    project_mtp_rate,
    project_prefill_rate,
)
from vllm.transformers_utils.gguf.planning.footprint import Layout, StorageOptions


class Speed(NamedTuple):
    """In tokens per second."""

    decode: int | None = None
    """Of one request, at a context of 2k."""
    prefill: int | None = None
    """Of a prompt of 8k."""


PROJECTIONS = {
    Layout(tensor_parallel=8): Speed(project_decode_rate(1), project_prefill_rate()),
    Layout(tensor_parallel=8, mtp=True): Speed(decode=project_mtp_rate()),
}

_SHAPE = {
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "index_topk": 2048,
    "index_topk_pattern": "F" * 78,  # every layer has an indexer
}
# The type that most layers have, since the mix gives some layers more bits.
_TYPES = {"attn_output": "Q8_0", "ffn_gate_exps": "Q4_K", "ffn_down_exps": "Q5_K"}


def _usual_type(model: Model, role: str) -> str:
    tensors = (t for each in model.plan.assignments.values() for t in each.tensors)
    types = Counter(t.type_name for t in tensors if t.name.endswith(f".{role}.weight"))
    return max(types, key=types.__getitem__, default="")


def _is_the_model(model: Model) -> bool:
    return all(model.config.get(key) == size for key, size in _SHAPE.items()) and all(
        _usual_type(model, role) == kind for role, kind in _TYPES.items()
    )


def _takes_the_same_kernels(options: Options) -> bool:
    drafts = options.draft_method, options.draft_tokens
    return (
        options.storage == StorageOptions()
        and not options.enforce_eager
        and drafts in ((None, 0), ("mtp", DRAFT_TOKENS))
    )


def project_speed(fit: Fit) -> Speed:
    name, speed = plain_name(fit.gpu.name), PROJECTIONS.get(fit.options.layout)
    is_the_gpu = "rtx-pro-6000" in name and "max-q" not in name  # which clocks lower
    if not (
        speed
        and is_the_gpu
        and _takes_the_same_kernels(fit.options)
        and _is_the_model(fit.model)
    ):
        return Speed()
    work = fit.workload(fit.context)
    has_its_steps = work.overlap and work.batch_tokens == PREFILL_TOKENS
    return speed if has_its_steps else speed._replace(prefill=None)
