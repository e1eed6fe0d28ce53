# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ranks that divide a cache get the results of one that holds it whole."""

import pytest
import torch

from tests.kernels.conftest import Kernels
from tests.kernels.ranks import on_ranks, own_part
from tests.kernels.test_operations import assert_rows_close
from tests.kernels.test_sparse_mla import paged, small_integers
from vllm.kernels.common import native
from vllm.kernels.common.operation import ROUNDING
from vllm.kernels.sparse_mla import reference, shard
from vllm.kernels.sparse_mla.fp8_row import Fp8Row

BF16 = torch.bfloat16
# Most ranks hold no row of the second request. The last token is padding.
BATCH = [(53, 1), (2, 2), (150, 2)]


def check_selection(kernels, batch, ranks, top_k, fill=small_integers, width=16):
    cache, context = paged(kernels, batch, width, 4 * ranks, BF16, fill)
    q = small_integers(len(context.lengths), 2, width).to(cache)
    weights = small_integers(len(q), 2).to(cache)

    def select(shard):
        selected = context.lengths.new_full((len(q), top_k), -7)
        shard.select(q, weights, *own_part(cache, context, shard), selected)
        return selected.tolist()

    first, *others = on_ranks(ranks, select)
    assert all(other == first for other in others)
    for token, row in enumerate(first):
        keys = reference.visible_rows(cache, context, token)
        best = reference.best_positions(q[token], weights[token], keys, top_k)
        assert sorted(row[: len(best)]) == best and set(row[len(best) :]) <= {-1}


@pytest.mark.parametrize("ranks, top_k", [(3, 20), (4, 8)])
def test_the_top_k_is_exactly_that_of_the_whole(kernels, monkeypatch, ranks, top_k):
    monkeypatch.setattr(shard, "EXCHANGED_TOKENS", 4)
    check_selection(kernels, BATCH, ranks, top_k)


def test_the_earliest_wins_a_tie_between_ranks(kernels):
    check_selection(kernels, [(90, 1)], 4, 10, fill=torch.ones)


def test_one_rank_may_hold_all_of_the_best(kernels):
    def every_third(length, width):
        return small_integers(length, width) * (torch.arange(length) % 3 == 1)[:, None]

    check_selection(kernels, [(200, 3)], 3, 8, fill=every_third)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_attention_is_that_of_the_whole(kernels, monkeypatch, is_fp8):
    monkeypatch.setattr(shard, "EXCHANGED_TOKENS", 4)
    ranks, heads, latent, rope, top_k = 3, 2, 32, 16, 12
    cache, context = paged(kernels, BATCH, latent + rope, 4 * ranks, BF16)
    values, lengths = cache, context.lengths.tolist()
    if is_fp8:
        layout = Fp8Row(latent, rope)
        cache = reference.to_fp8_rows(cache.nan_to_num(), layout, layout.nbytes)
        values = reference.from_fp8_rows(cache, layout)
    q = torch.randn(len(lengths), ranks * heads, latent + rope).to(values.device, BF16)
    selected = context.lengths.new_full((len(lengths), top_k), -1)
    for token, length in enumerate(lengths):
        chosen = torch.randperm(length)[:top_k]
        selected[token, : len(chosen)] = chosen
    selected[0] = ranks * torch.arange(top_k) + 1  # all of one rank

    def attend(shard):
        mine = q.chunk(ranks, dim=1)[shard.rank].split([latent, rope], dim=2)
        out = q.new_full(mine[0].shape, torch.nan)
        shard.attend(*mine, *own_part(cache, context, shard), selected, 0.4, out)
        return out

    found = torch.cat(on_ranks(ranks, attend), dim=1)
    for token, positions in enumerate(selected):
        rows = reference.visible_rows(values, context, token)[positions[positions >= 0]]
        expected = reference.attend(q[token], rows, latent, 0.4).cpu()
        # A rank's result is rounded before it is sent, and the merged one again.
        assert_rows_close(found[token], expected, 2 * ROUNDING[BF16])


@pytest.mark.skipif(not native.library_path("scalar").exists(), reason="no C++")
@pytest.mark.parametrize("ranks", [1, 8])
def test_a_context_of_a_million_tokens(ranks):
    check_selection(Kernels("cpu", True), [(1 << 20, 2)], ranks, 2048, width=8)
