# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks both ways to a layer's experts, and finds where they break even."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from vllm.kernels.common.self_check import KernelMismatch, compare
from vllm.kernels.gguf import cpu
from vllm.kernels.gguf.cuda_moe import Mlp
from vllm.kernels.gguf.hand_over import Hosted

_Way = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_CHECKED_TOKENS = 8
# The GPU's kernels round otherwise than the host's, which real weights magnify. This
# only has to find a piece that is stale, missing or in the wrong place.
_UPLOAD_LIMIT = 0.15
_FIRST_TIMED_TOKENS = 4


class Batches(NamedTuple):
    """Random tokens, which choose among the experts evenly."""

    hidden: int
    experts: int
    top_k: int
    dtype: torch.dtype
    device: torch.device

    def of(self, tokens: int) -> list[torch.Tensor]:
        """x, ids and scales."""
        order = torch.rand(tokens, max(self.experts, self.top_k)).argsort()
        ids = order[:, : self.top_k].int() % self.experts
        x = torch.randn(tokens, self.hidden).to(self.dtype)
        return [t.to(self.device) for t in (x, ids, torch.rand(ids.shape) / self.top_k)]


def _directly(shares: Sequence[Mlp], batch: Sequence[torch.Tensor]) -> torch.Tensor:
    x, ids, scales = (tensor.cpu() for tensor in batch)
    results = torch.empty(len(shares), *x.shape)
    for weights, out in zip(shares, results, strict=True):
        cpu.moe(x, *weights, ids, scales, out)
    return results.sum(0)


def check(hosted: Hosted, uploaded: _Way, batches: Batches) -> None:
    """Twice, since a stale result would pass the first time."""
    for _ in range(2):
        batch = batches.of(min(_CHECKED_TOKENS, hosted.mailbox.most_tokens))
        expected = _directly(list(filter(None, hosted.shares)), batch)
        compare("What the host's threads hand over", hosted.moe(*batch), expected)
        error = (uploaded(*batch).cpu().float() - expected).norm()
        if not error <= _UPLOAD_LIMIT * expected.norm():
            share = error / expected.norm()
            raise KernelMismatch(
                f"Uploaded experts differ from the host's by {share:.0%}"
            )


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """The better of two tries, of which the first may have to wake threads."""
    times = []
    for _ in range(2):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        work(*arguments)
        torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def break_even(on_the_host: Callable[[int], float], upload: float, most: int) -> int:
    """The fewest tokens that take the host longer than an upload, or `most` + 1.

    The GPU's own work is not counted, since the next upload hides it.
    """
    fewer, less = 0, 0.0
    while fewer < most:
        tokens = min(most, max(_FIRST_TIMED_TOKENS, 2 * fewer))
        if (taken := on_the_host(tokens)) > upload:
            return fewer + int((tokens - fewer) * (upload - less) / (taken - less)) + 1
        fewer, less = tokens, taken
    return most + 1
