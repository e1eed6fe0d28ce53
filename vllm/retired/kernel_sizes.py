# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The sizes that `tools.compile_kernels` held. New code reads `GLM_5_RANK`."""

from vllm.kernels.common.model_shape import GLM_5_RANK as _RANK

HIDDEN, EXPERTS, WIDTH = _RANK.hidden, _RANK.experts, _RANK.expert_width
TOP_K, CONTEXT = _RANK.top_k, _RANK.max_length
LINEAR_SHAPES = [
    (_RANK.q_lora, HIDDEN),
    (_RANK.latent + _RANK.rope, HIDDEN),
    (_RANK.heads * (_RANK.nope + _RANK.rope), _RANK.q_lora),
    (HIDDEN, _RANK.heads * _RANK.value),
    (_RANK.index_heads * _RANK.index_width, _RANK.q_lora),
    (_RANK.mlp_width, HIDDEN),
    (HIDDEN, _RANK.mlp_width),
    (WIDTH, HIDDEN),
    (HIDDEN, WIDTH),
    (_RANK.vocabulary, HIDDEN),
]
