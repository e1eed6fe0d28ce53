# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a model can be divided among a given number of ranks and stages."""

from typing import Any

from vllm.transformers_utils.gguf.configs.rules import (
    expert_count,
    expert_width,
    is_latent,
)
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.planning.context_parallel import (
    check_context_parallel,
)
from vllm.transformers_utils.gguf.planning.footprint import Layout


def _undivided(config: dict[str, Any], size: int, expert_parallel: bool) -> list[str]:
    """What vLLM's layers would have to divide by `size`, and cannot."""
    width, groups = expert_width(config), config["num_key_value_heads"]
    counts = {
        "attention heads": config["num_attention_heads"],
        "key-value heads": groups if size % groups else 0,  # or ranks share each one
        "shared expert rows": width * config.get("n_shared_experts", 0),
    }
    if config.get("first_k_dense_replace") or not width:
        counts["dense MLP rows"] = config["intermediate_size"]
    if not expert_parallel:
        counts["expert rows"] = width
    return [f"{count} {name}" for name, count in counts.items() if count % size]


def check_unpadded(source: str, config: dict[str, Any], layout: Layout) -> None:
    """For a model in upstream's own layers, which pad only the vocabulary."""
    size, experts = layout.tensor_parallel, layout.expert_parallel
    if faults := _undivided(config, size, experts):
        sizes = range(1, config["num_attention_heads"] + 1)
        working = ", ".join(str(n) for n in sizes if not _undivided(config, n, experts))
        cause = f"tensor parallel size {size} does not divide its {faults[0]}"
        raise GGUFError(source, cause, f"These sizes work: {working}")


def _check_experts(source: str, config: dict[str, Any], layout: Layout) -> None:
    """The ranks of all data-parallel replicas divide the routed experts among them."""
    ranks, replicas = layout.expert_ranks, layout.data_parallel
    width = expert_width(config)
    if layout.expert_parallel and ranks > (count := expert_count(config)):
        cause = f"its {count} experts cannot be spread over {ranks} ranks"
        cause = cause if count else "it has no experts"
        raise GGUFError(source, cause, "Drop --enable-expert-parallel")
    if not layout.expert_parallel and replicas > 1 and width % ranks:
        cause = (
            f"the {ranks} ranks of {replicas} data-parallel replicas do not divide its "
            f"{width} expert rows"
        )
        raise GGUFError(source, cause, "Add --enable-expert-parallel")


def check_layout(source: str, config: dict[str, Any], layout: Layout) -> None:
    check_context_parallel(source, config, layout)
    if not is_latent(config):
        check_unpadded(source, config, layout)
    _check_experts(source, config, layout)
    if layout.pipeline_parallel > (layers := config["num_hidden_layers"]):
        cause = f"its {layers} layers cannot fill {layout.pipeline_parallel} stages"
        raise GGUFError(source, cause, f"Pipeline sizes from 1 to {layers} work")
