# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""FlashAttention, and the cache operations of upstream's backends, in plain torch."""

from itertools import pairwise

import torch


def _as_cached(x: torch.Tensor, kind: str, scale: torch.Tensor) -> torch.Tensor:
    if not kind.startswith("fp8"):
        return x
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def concat_and_cache_mla(
    latent: torch.Tensor,
    rope: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    kind: str,
    scale: torch.Tensor,
    skip_scale: bool = False,
) -> None:
    """A real graph captures this one, so it reads no value on the host."""
    # The stand-ins are registered while vLLM is being imported.
    from vllm.kernels.sparse_mla import triton_launch

    parts = [_as_cached(x[: len(slots)], kind, scale) for x in (latent, rope)]
    triton_launch.store(cache.view(parts[0].dtype), slots, parts)


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    kind: str,
    *scales: torch.Tensor,
) -> None:
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    place = slots[tokens] // keys.shape[1], slots[tokens] % keys.shape[1]
    for x, cache, scale in zip((key, value), (keys, values), scales, strict=True):
        rows = _as_cached(x[tokens], kind, scale)
        cache.view(rows.dtype)[place] = rows


def gather_and_maybe_dequant_cache(
    cache: torch.Tensor,
    out: torch.Tensor,
    block_table: torch.Tensor,
    starts: torch.Tensor,
    requests: torch.Tensor,
    tokens: int,
    kind: str,
    scale: torch.Tensor,
    skipped: torch.Tensor | None,
) -> None:
    requests, size = requests[:tokens].long(), cache.shape[1]
    positions = torch.arange(tokens, device=out.device) - starts[requests]
    if skipped is not None:
        positions += skipped[requests]
    rows = cache[block_table[requests, positions // size], positions % size]
    is_fp8 = kind.startswith("fp8")
    out[:tokens] = rows.view(torch.float8_e4m3fn).float() * scale if is_fp8 else rows


def merge_attn_states(
    out: torch.Tensor,
    out_log: torch.Tensor | None,
    prefix: torch.Tensor,
    prefix_log: torch.Tensor,
    suffix: torch.Tensor,
    suffix_log: torch.Tensor,
    tokens_with_prefix: int | None,
    out_scale: torch.Tensor | None = None,
) -> None:
    if out_scale is not None:
        raise NotImplementedError("The stand-in does not quantize its result.")
    # FlashAttention's log-sum over no keys is plus infinity.
    logs = torch.stack([prefix_log, suffix_log]).nan_to_num(torch.nan, -1e30, -1e30)
    if tokens_with_prefix is not None:
        logs[0, :, tokens_with_prefix:] = -1e30
    shares = logs.softmax(0).mT[..., None]
    parts = torch.stack([prefix, suffix]).masked_fill(shares == 0, 0)
    out.copy_((parts * shares).sum(0))
    if out_log is not None:
        out_log.copy_(logs.logsumexp(0))


def varlen_results(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    *_: object,
) -> list[torch.Tensor]:
    """Room for the result, and for its log-sums: [heads, tokens]."""
    logs = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    return [q.new_empty((*q.shape[:2], v.shape[-1])) if out is None else out, logs]


def varlen_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    key_counts: torch.Tensor | None,
    left_padding: torch.Tensor | None,
    block_table: torch.Tensor | None,
    slopes: torch.Tensor | None,
    most_queries: int,
    most_keys: int,
    dropout: float,
    scale: float,
    zero_tensors: bool,
    is_causal: bool,
    window_left: int,
    window_right: int,
    soft_cap: float,
    *_: object,
) -> list[torch.Tensor]:
    if slopes is not None or left_padding is not None or soft_cap or window_left >= 0:
        raise NotImplementedError("The stand-in has only plain attention.")
    out, logs = varlen_results(q, k, v, out)
    counts = (key_starts.diff() if key_counts is None else key_counts).tolist()
    for request, (first, stop) in enumerate(pairwise(query_starts.tolist())):
        if first == stop:
            continue
        count = counts[request]
        if block_table is None:
            parts = (x[key_starts[request] :] for x in (k, v))
        else:
            blocks = block_table[request, : -(-count // k.shape[1])]
            parts = (x[blocks].flatten(0, 1) for x in (k, v))
        group = q.shape[1] // k.shape[-2]
        keys, values = (x[:count].float().repeat_interleave(group, 1) for x in parts)
        scores = torch.einsum("qhd,khd->hqk", q[first:stop].float(), keys) * scale
        if is_causal:
            later = torch.ones_like(scores[0], dtype=torch.bool)
            scores.masked_fill_(later.triu(count - (stop - first) + 1), -torch.inf)
        out[first:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
        logs[:, first:stop] = scores.logsumexp(2) if count else torch.inf
    return [out, logs]
