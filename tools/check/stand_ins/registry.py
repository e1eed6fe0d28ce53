# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The stand-ins, by the names of upstream's operations."""

from collections.abc import Callable
from typing import Any

from tools.check.stand_ins import addresses, attention, layers, routing

_BY_NAMESPACE: dict[str, list[Callable[..., Any]]] = {
    "_C": [
        addresses.weak_ref_tensor,
        layers.fused_add_rms_norm,
        layers.rms_norm,
        layers.rotary_embedding,
        layers.silu_and_mul,
        attention.merge_attn_states,
    ],
    "_C_cache_ops": [
        addresses.swap_blocks_batch,
        attention.concat_and_cache_mla,
        attention.gather_and_maybe_dequant_cache,
        attention.reshape_and_cache_flash,
    ],
    "_moe_C": [routing.grouped_topk, routing.topk_sigmoid, routing.topk_softmax],
    "_vllm_fa2_C": [attention.varlen_fwd],
}
STAND_INS = {
    f"{namespace}::{function.__name__}": function
    for namespace, functions in _BY_NAMESPACE.items()
    for function in functions
}
