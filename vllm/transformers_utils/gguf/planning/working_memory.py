# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a GPU and its host need besides weights and cache.

Buffers and scratch follow from the engine's code, and tests hold them against it. The
rest is an estimate: vLLM measures it at each start.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.transformers_utils.gguf.configs.rules import is_latent, reuses_top_k
from vllm.transformers_utils.gguf.planning.footprint import (
    Footprint,
    Layout,
    StorageOptions,
)
from vllm.utils import kernel_scratch
from vllm.utils.math_utils import cdiv, round_up

# These four are assumptions. None has been measured.
_RUNTIME_BYTES = 1536 << 20  # the CUDA context, and NCCL's buffers
_GRAPH_BYTES = 512 << 20
_COMMUNICATOR_BYTES = 320 << 20  # 16 channels, with 10 MiB in each direction
_WORKER_HOST_BYTES = 2 << 30  # its Python, the loader's buffers, and the mailbox

_VERIFIED_BYTES = 1 << 30  # vLLM checks drafts in parts, of this much in float32
_TRITON_MOE_SCRATCH_BYTES = 1 << 30  # `SCRATCH_BYTES` of the Triton launcher
_PINNED_BYTES_PER_DRIVER_BYTE = 256  # 16 bytes of host memory per pinned 4 KiB page
_TABLE_TOKENS = 128  # a row of a block table covers a multiple of these


@dataclass(frozen=True)
class Workload:
    """What the engine makes room for. The defaults are a large GPU's."""

    batch_tokens: int = 8192
    requests: int = 1024
    context: int = 0
    """0 means the model's whole context."""
    block_size: int = 64
    draft_tokens: int = 0
    drafts_from_context: bool = False
    """N-gram and suffix drafts do, and keep each request's tokens on the GPU."""
    graphs: bool = True
    overlap: bool = False


_LAYOUT, _WORKLOAD, _STORAGE = Layout(), Workload(), StorageOptions()


def _context(config: dict[str, Any], work: Workload) -> int:
    return work.context or config["max_position_embeddings"]


def _top_k_bytes(config: dict[str, Any], work: Workload) -> int:
    return work.batch_tokens * config.get("index_topk", 0) * 4


def _rope_values(config: dict[str, Any]) -> int:
    """The tables cover the model's whole context, however much of it is served."""
    rope, positions = config["rope_parameters"], config["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        positions = rope["original_max_position_embeddings"] * rope["factor"]
    elif rope["rope_type"] == "linear":
        positions *= rope["factor"]
    if not is_latent(config):
        turned = config["head_dim"] * rope.get("partial_rotary_factor", 1)
        return math.ceil(positions) * int(turned)
    # An indexer that pairs its columns differently has a table of its own.
    has_second = "index_topk" in config and not config.get("indexer_rope_interleave")
    return math.ceil(positions) * config["qk_rope_head_dim"] * (1 + has_second)


def _relays_top_k(config: dict[str, Any], layout: Layout) -> bool:
    """Whether some stage starts on a layer that reuses a top-k."""
    c, stages = SimpleNamespace(**config), layout.pipeline_parallel
    if stages == 1:
        return False
    from vllm.distributed.utils import get_pp_indices

    ends = (get_pp_indices(c.num_hidden_layers, n, stages) for n in range(1, stages))
    return any(reuses_top_k(c, start) for start, _ in ends)


def model_buffers(
    config: dict[str, Any], layout: Layout, work: Workload, storage: StorageOptions
) -> dict[str, int]:
    """The buffers that a whole model brings along, also when it is the draft."""
    return {
        "top-k": _top_k_bytes(config, work) * (1 + layout.mtp),
        "RoPE tables": _rope_values(config) * storage.float_bytes,
    }


def buffers(
    config: dict[str, Any], layout: Layout, work: Workload, storage: StorageOptions
) -> dict[str, int]:
    """By name, the bytes of the large tensors that last as long as the engine."""
    context = _context(config, work)
    blocks = math.ceil(context / (work.block_size * layout.context_parallel))
    blocks = round_up(blocks, _TABLE_TOKENS // math.gcd(_TABLE_TOKENS, work.block_size))
    stream = work.batch_tokens * config["hidden_size"] * storage.float_bytes
    relayed = _top_k_bytes(config, work) * _relays_top_k(config, layout)
    return model_buffers(config, layout, work, storage) | {
        "block tables": 2 * work.requests * blocks * 4,  # and their copy in batch order
        "penalty counts": work.requests * config["vocab_size"] * 4,
        "token history": work.requests * context * 4 * work.drafts_from_context,
        "MTP's input": stream * layout.mtp,
        "a stage's input": (2 * stream + relayed) * (layout.pipeline_parallel > 1),
    }


def _experts_scratch(
    c: SimpleNamespace, layout: Layout, work: Workload, storage: StorageOptions
) -> int:
    """The larger of the CUDA and Triton backends': the choice is made at start-up."""
    if not (routes := getattr(c, "num_experts_per_tok", 0)):
        return 0
    ranks = 1 if layout.expert_parallel else layout.expert_ranks
    width = getattr(c, "moe_intermediate_size", c.intermediate_size) // ranks
    cuda_per_token = kernel_scratch.expert_bytes_per_token(c.hidden_size, width, routes)
    # Triton stores each route's intermediate activations and its output.
    triton_per_token = routes * (width + c.hidden_size) * storage.float_bytes
    tokens = work.batch_tokens * layout.data_parallel
    return max(
        min(tokens * cuda_per_token, kernel_scratch.EXPERTS_BYTES),
        min(tokens * triton_per_token, _TRITON_MOE_SCRATCH_BYTES),
    )


def _indexer_scratch(
    config: dict[str, Any], layout: Layout, work: Workload, storage: StorageOptions
) -> int:
    """With the queries before and after RoPE, and the ranks' indices."""
    if "index_topk" not in config:
        return 0
    values = work.batch_tokens * config["index_n_heads"] * config["index_head_dim"]
    total = kernel_scratch.INDEXER_BYTES + 2 * values * storage.float_bytes
    if layout.context_parallel > 1:
        rows = kernel_scratch.gathered_bytes(work.requests * _context(config, work))
        total += kernel_scratch.divided_cache_bytes(rows, layout.context_parallel)
    return total + _top_k_bytes(config, work)


def scratch_bytes(
    config: dict[str, Any],
    layout: Layout,
    work: Workload = _WORKLOAD,
    storage: StorageOptions = _STORAGE,
) -> int:
    """The most that an operation takes in a step of prefill, and the top-k buffer."""
    most = max(
        kernel_scratch.UNPACKED_BYTES,
        _experts_scratch(SimpleNamespace(**config), layout, work, storage),
        _indexer_scratch(config, layout, work, storage),
    )
    return most + _top_k_bytes(config, work)


def _activation_values(config: dict[str, Any], layout: Layout) -> int:
    """For each token of a batch."""
    hidden = config["hidden_size"]
    if not config.get("num_experts_per_tok"):  # an MLP's gate, up, and their product
        return 8 * hidden + 3 * config["intermediate_size"]
    # The experts' inputs and results for the other replicas' tokens.
    return 8 * hidden + 2 * hidden * (layout.data_parallel - 1)


def _sampling_bytes(vocabulary: int, work: Workload, storage: StorageOptions) -> int:
    drafts = min(work.requests * work.draft_tokens, work.batch_tokens) * vocabulary
    verified = drafts * storage.float_bytes + min(4 * drafts, _VERIFIED_BYTES)
    return 3 * work.requests * vocabulary * 4 + verified


def working_parts(
    config: dict[str, Any], layout: Layout, work: Workload, storage: StorageOptions
) -> dict[str, int]:
    """By name, the bytes of each part. Some may be 0."""
    value_bytes = work.batch_tokens * storage.float_bytes  # one value for each token
    # The all-reduces' stream has its own pool, with two results for each half.
    pool = 2 * config["hidden_size"] * value_bytes
    scratch = scratch_bytes(config, layout, work, storage) - _top_k_bytes(config, work)
    return {
        "CUDA and NCCL": _RUNTIME_BYTES,
        "CUDA graphs": _GRAPH_BYTES * work.graphs,
        "overlap": (_COMMUNICATOR_BYTES + pool) * work.overlap,
        "activations": _activation_values(config, layout) * value_bytes,
        "sampling": _sampling_bytes(config["vocab_size"], work, storage),
        "one operation's scratch": scratch,
    } | buffers(config, layout, work, storage)


def host_bytes(ranks: Sequence[Footprint]) -> int:
    """What these ranks need of their machine's memory. 0 if no weights are there."""
    pinned = sum(rank.host_expert_bytes + rank.offloaded_bytes for rank in ranks)
    driver = cdiv(pinned, _PINNED_BYTES_PER_DRIVER_BYTE)
    return pinned and pinned + driver + len(ranks) * _WORKER_HOST_BYTES


def working_bytes(
    config: dict[str, Any],
    layout: Layout | None = None,
    work: Workload = _WORKLOAD,
    storage: StorageOptions = _STORAGE,
) -> int:
    return sum(working_parts(config, layout or _LAYOUT, work, storage).values())
