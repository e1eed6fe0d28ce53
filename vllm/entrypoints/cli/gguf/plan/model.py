# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The model to plan for, with its draft, from their headers."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.transformers_utils.gguf import GGUFError, name_some
from vllm.transformers_utils.gguf.configs.rules import expert_count
from vllm.transformers_utils.gguf.planning.footprint import Footprints, Layout
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.transformers_utils.gguf.resolve import Resolved, resolve
from vllm.transformers_utils.gguf.sources.hub import HubOptions
from vllm.transformers_utils.gguf.sources.preview import preview
from vllm.transformers_utils.gguf.tokenizers.tokenizer import (
    check_draft_vocabulary,
    vocabulary_of,
)

_CONTEXT, _ROPE = "max_position_embeddings", "rope_parameters"
# By type of RoPE, the numbers that size its table.
_ROPE_SIZES = {
    "default": (),
    "llama3": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Model:
    reference: str
    plan: LoadPlan
    config: dict[str, Any]
    draft: "Model | None" = None
    """A second file that drafts with all of its layers."""

    @property
    def is_sparse(self) -> bool:
        return "index_topk" in self.config

    def whole_context(self, options: Options) -> int:
        draft = self.draft_of(options)
        return min(model.config[_CONTEXT] for model in (self, draft or self))

    def draft_of(self, options: Options) -> "Model | None":
        return self.draft if options.draft_method == "draft_model" else None

    def as_draft(self, layout: Layout) -> Layout:
        """All of a draft is on the last stage, divided as the main model is."""
        by_experts = layout.expert_parallel and expert_count(self.config) > 0
        return replace(layout, pipeline_parallel=1, expert_parallel=by_experts)

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.plan, self.config)


def _resolve(reference: str, revision: str | None, original: str | None) -> Resolved:
    with preview(reference, HubOptions(revision)) as local:
        return resolve(local, original, revision if local == reference else None)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _overridden(
    reference: str, config: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    if others := [key for key in overrides if key not in (_CONTEXT, _ROPE)]:
        cause = f"`plan` cannot follow an override of {name_some(others)}"
        raise GGUFError(reference, cause, f"It takes {_CONTEXT} and {_ROPE}")
    config = config | overrides
    context, rope = config[_CONTEXT], config[_ROPE]
    if type(context) is not int or context < 1:
        cause = f"{_CONTEXT} is not a positive integer"
        raise GGUFError(reference, cause, "Correct --hf-overrides")
    if not isinstance(rope, dict) or str(rope.get("rope_type")) not in _ROPE_SIZES:
        cause = f"{_ROPE} has no rope_type of {', '.join(_ROPE_SIZES)}"
        raise GGUFError(reference, cause, "Correct --hf-overrides")
    for key in _ROPE_SIZES[rope["rope_type"]]:
        if not _is_positive(rope.get(key)):
            cause = f"{_ROPE} has no positive {key}"
            raise GGUFError(reference, cause, "Correct --hf-overrides")
    return config


def _open_draft(main: Resolved, speculation: dict[str, Any]) -> Model:
    reference = speculation["model"]
    draft = _resolve(reference, speculation.get("revision"), None)
    check_draft_vocabulary(draft.model, vocabulary_of(main.model))
    own, wanted = (each.config.values["vocab_size"] for each in (draft, main))
    if own != wanted:
        cause = f"it has {own} embeddings, but the main model has {wanted}"
        raise GGUFError(reference, cause, "Draft with a model that has as many")
    return Model(reference, draft.plan, draft.config.values)


def open_model(reference: str, options: Options) -> Model:
    main = _resolve(reference, options.revision, options.hf_config_path)
    config, draft = main.config.values, None
    if options.hf_overrides:
        config = _overridden(reference, config, options.hf_overrides)
    if options.speculative_config and options.draft_method == "draft_model":
        draft = _open_draft(main, options.speculative_config)
    return Model(reference, main.plan, config, draft)
