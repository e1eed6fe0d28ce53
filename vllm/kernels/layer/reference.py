# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plain, slow versions of the kernels' work, in float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from vllm.kernels.layer.cpu import Routing

SCORING_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.float()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.float()


def rope(
    x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """Turns pairs among the first columns of [tokens, heads, width]."""
    x = x.to(torch.float32, copy=True)
    turns = torch.complex(*cos_sin[positions, None].float().chunk(2, dim=2))
    pairs = x[..., : cos_sin.shape[1]]
    a, b = (pairs[..., ::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, dim=2)
    turned = torch.complex(a, b) * turns
    a[:], b[:] = turned.real, turned.imag
    return x


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, how: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = SCORING_FUNCTIONS["sigmoid" if how.sigmoid else "softmax"](logits.float())
    return select_experts(scores, bias, how)


def select_experts(
    scores: torch.Tensor, bias: torch.Tensor | None, how: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weights and ids [num_tokens, top_k] of each token's best experts."""
    groups = (scores if bias is None else scores + bias).unflatten(1, (how.groups, -1))
    # A group counts by its best expert, or with a bias by its best two.
    merits = groups.topk(1 if bias is None else 2).values.sum(2)
    is_used = merits.argsort(descending=True).argsort() < how.groups_used
    eligible = groups.masked_fill(~is_used[..., None], -torch.inf).flatten(1)
    ids = eligible.topk(how.top_k).indices
    weights = scores.gather(1, ids)
    if how.renormalize:
        weights /= weights.sum(1, keepdim=True)
    return weights * how.scale, ids.int()
