# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plain, slow versions of the kernels' work, for one token at a time."""

import math

import torch
import torch.nn.functional as F

from vllm.kernels.layer import reference as layer
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.key_transform import KeyTransform


def visible_rows(cache: torch.Tensor, context: Context, token: int) -> torch.Tensor:
    blocks = context.block_table[context.requests[token]].long()
    return cache[blocks].flatten(0, 1)[: context.lengths[token]].float()


def to_fp8_rows(rows: torch.Tensor, layout: Fp8Row, row_bytes: int) -> torch.Tensor:
    """[..., latent + rope] to uint8 [..., row_bytes]."""
    latent, rope = rows.float().split([layout.latent, layout.rope], dim=-1)
    scale = 2.0 ** (latent.abs().amax(-1, keepdim=True).frexp().exponent - 8)
    stored = rows.new_zeros((*rows.shape[:-1], row_bytes), dtype=torch.uint8)
    for start, part in (
        (0, (latent / scale).to(torch.float8_e4m3fn)),
        (layout.rope_at, rope.bfloat16()),
        (layout.scale_at, scale.float()),
    ):
        size = part.shape[-1] * part.element_size()
        stored[..., start : start + size].view(part.dtype).copy_(part)
    return stored


def from_fp8_rows(stored: torch.Tensor, layout: Fp8Row) -> torch.Tensor:
    """uint8 [..., row bytes] to float32 [..., latent + rope]."""
    latent = stored[..., : layout.latent].view(torch.float8_e4m3fn).float()
    rope = stored[..., layout.rope_at :][..., : 2 * layout.rope].view(torch.bfloat16)
    scale = stored[..., layout.scale_at :][..., :4].view(torch.float32)
    return torch.cat([latent * scale, rope.float()], dim=-1)


def round_to_fp8(rows: torch.Tensor, latent: int) -> torch.Tensor:
    """Rows as they come back from an fp8 cache."""
    layout = Fp8Row(latent, rows.shape[1] - latent)
    return from_fp8_rows(to_fp8_rows(rows, layout, layout.nbytes), layout)


def transform(
    q: torch.Tensor, k: torch.Tensor, how: KeyTransform
) -> tuple[torch.Tensor, torch.Tensor]:
    k = F.layer_norm(k.float(), k.shape[1:], how.weight, how.bias, how.eps)
    both = torch.cat([q.float(), k[:, None]], dim=1)
    both = layer.rope(both, how.positions, how.cos_sin, how.interleaved)
    return both[:, :-1], both[:, -1]


def scores(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return (keys @ q.float().T).relu() @ weights.float()


def best_positions(
    q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, top_k: int
) -> list[int]:
    order = scores(q, weights, keys).argsort(descending=True, stable=True)
    return sorted(order[:top_k].tolist())


def best_of_ranks(candidates: torch.Tensor) -> torch.Tensor:
    """One token of `merge_top_k`."""
    (rows, bits), (ranks, _, top_k) = candidates.unbind(1), candidates.shape
    positions = (rows * ranks + torch.arange(ranks)[:, None])[rows >= 0]
    earliest = positions.argsort()
    values = bits.view(torch.float32)[rows >= 0][earliest]
    best = earliest[values.argsort(descending=True, stable=True)[:top_k]].sort().values
    return F.pad(positions[best], (0, top_k - len(best)), value=-1).int()


def log_sums(q: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
    """In base 2, of softmax's denominator."""
    return (q.float() @ rows.T * scale).logsumexp(-1) / math.log(2)


def attend(
    q: torch.Tensor, rows: torch.Tensor, latent: int, scale: float
) -> torch.Tensor:
    return (q.float() @ rows.T * scale).softmax(-1) @ rows[:, :latent]
