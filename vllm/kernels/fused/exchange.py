# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The queries that pass between an attention block's launches, and DCP's all-gather.

With DCP, one all-gather carries each rank's queries and its local top-k. The kernels
write and read that message in place.
"""

from typing import NamedTuple

import torch

from vllm.kernels.fused.weights import Attention, Step
from vllm.kernels.gguf.cuda_plan import Plan
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.cuda import LATENT
from vllm.kernels.sparse_mla.shard import Shard

_ALIGNMENT = 16  # in 16-bit values: one sector


class Message(NamedTuple):
    """Views of one buffer, which has a row for each token."""

    rows: torch.Tensor
    absorbed: torch.Tensor
    """[tokens, heads * latent]."""
    queries: torch.Tensor
    """[tokens, heads * (nope + rope)], before RoPE."""
    candidates: torch.Tensor | None
    """int32 [tokens, 2, top_k], as `merge_top_k` takes them."""

    @classmethod
    def allocate(
        cls, plan: Plan, w: Attention, step: Step, num_ranks: int = 1
    ) -> "Message":
        topk_width = 4 * step.top_k if step.shard and w.indexer else 0
        widths = [w.heads * LATENT, w.q_b.rows, topk_width, -topk_width % _ALIGNMENT]
        rows = plan.empty(num_ranks * plan.tokens, sum(widths))
        absorbed, queries, topk, _ = rows.split(widths, dim=1)
        if not topk_width:
            return cls(rows, absorbed, queries, None)
        return cls(
            rows, absorbed, queries, topk.view(torch.int32).unflatten(1, (2, -1))
        )


def gather_messages(
    plan: Plan, local: Message, w: Attention, step: Step, shard: Shard
) -> tuple[Message, torch.Tensor | None, torch.Tensor | None]:
    """Returns all ranks' messages, and `ops.own_rows` of the global top-k, if any."""
    gathered = Message.allocate(plan, w, step, shard.ranks)

    def gather_rows() -> None:
        shard.all_gather(gathered.rows.unflatten(0, (shard.ranks, -1)), local.rows)

    if step.selected is None:
        plan.then(gather_rows)
        return gathered, None, None
    num_tokens = min(plan.tokens, len(step.latents.context.lengths))
    topk_indices = step.selected[:num_tokens]
    local_indices = plan.empty(*topk_indices.shape, dtype=torch.int32)
    counts = plan.empty(num_tokens, dtype=torch.int32)

    def gather_and_select() -> None:
        gather_rows()
        if gathered.candidates is not None:
            by_rank = gathered.candidates.unflatten(0, (shard.ranks, -1))
            ops.merge_top_k(by_rank.transpose(0, 1)[:num_tokens], topk_indices)
        ops.own_rows(topk_indices, shard.rank, shard.ranks, out=(local_indices, counts))

    plan.then(gather_and_select)
    return gathered, local_indices, counts
