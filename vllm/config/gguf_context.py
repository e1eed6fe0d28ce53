# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks and defaults for a cache that ranks divide. docs/context.md describes it."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm.transformers_utils.gguf.planning.context_parallel import default_block_size

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DROP = "Drop --decode-context-parallel-size"
_DRAFTS_WITHOUT_A_MODEL = "ngram", "ngram_gpu", "suffix"


def obstacles(config: "VllmConfig") -> Iterator[tuple[str, str]]:
    """Each cause, with its remedy."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    parallel, model = config.parallel_config, config.model_config
    if parallel.prefill_context_parallel_size > 1:
        yield (
            "its prompts cannot be divided among ranks",
            (
                "Use --decode-context-parallel-size in place of "
                "--prefill-context-parallel-size"
            ),
        )
    if (ranks := parallel.decode_context_parallel_size) == 1:
        return
    ours = None, AttentionBackendEnum.TRITON_MLA_SPARSE
    is_ours = model.use_mla and config.attention_config.backend in ours
    if hasattr(model.hf_config, "index_topk") and not is_ours:
        yield (
            "its context can be divided only on TRITON_MLA_SPARSE",
            f"{_DROP}, or else --attention-backend and VLLM_MLA_DISABLE",
        )
    if parallel.cp_kv_cache_interleave_size * parallel.dcp_kv_cache_interleave_size > 1:
        yield (
            "ranks take its tokens in turn, so that they share each top-k evenly",
            "Drop --cp-kv-cache-interleave-size and --dcp-kv-cache-interleave-size",
        )
    if drafts := config.speculative_config:
        if drafts.method not in ("mtp", *_DRAFTS_WITHOUT_A_MODEL):
            yield (
                "a draft model's context cannot be divided",
                f"{_DROP}, or draft with MTP",
            )
        if drafts.draft_decode_context_parallel_size not in (None, ranks):
            yield (
                "its MTP layer's context is divided like the rest",
                "Drop draft_decode_context_parallel_size",
            )
        if drafts.enable_adaptive_verification:
            yield (
                "the host chooses its exchanges, so the GPU may not move tokens",
                "Drop adaptive verification",
            )


def choose_defaults(config: "VllmConfig") -> None:
    if (ranks := config.parallel_config.decode_context_parallel_size) == 1:
        return
    if not (cache := config.cache_config).user_specified_block_size:
        cache.block_size = default_block_size(ranks)
        cache.user_specified_block_size = True  # or the platform would reset it
    # Our layer makes its own exchanges. These would take memory that all cards map.
    for exchange in ("A2A", "Q_GATHER"):
        os.environ.setdefault(f"VLLM_USE_DIRECT_DCP_{exchange}", "0")
