# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A step over a divided cache: which tokens gather, and that no result changes."""

import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.kernels.ranks import on_ranks
from tests.kernels.test_operations import assert_rows_close
from tests.kernels.test_sparse_mla import small_integers
from tests.loader.batches import batch_of
from vllm.kernels.sparse_mla import ops
from vllm.model_executor.models.generic_indexer import GenericIndexerCache
from vllm.utils import kernel_scratch
from vllm.v1.attention.backends.mla import context_links, divided_cache
from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder
from vllm.v1.attention.backends.mla.triton_mla_sparse import TritonMLASparseImpl

RANKS, BLOCK, HEADS, LATENT, ROPE, TOP_K = 4, 4, 2, 24, 8, 16
WIDTH, LONGEST = LATENT + ROPE, 2000
_here = threading.local()


@pytest.fixture(autouse=True)
def links(monkeypatch):
    def all_gather(*buffers, hands_off):
        _here.hand_offs += hands_off
        _here.shard.all_gather(*buffers)

    monkeypatch.setattr(context_links, "own_shard", lambda: _here.shard)
    monkeypatch.setattr(context_links, "all_gather", all_gather)


def metadata_of(batch, ranks, for_a_graph=False):
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(decode_context_parallel_size=ranks),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=512, max_num_seqs=8),
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=0),
        model_config=SimpleNamespace(max_model_len=LONGEST),
        num_speculative_tokens=1,
    )
    builder = TokenContextBuilder(mock.Mock(), [], config, "cpu")
    if for_a_graph:
        return builder.build_for_cudagraph_capture(batch)
    return builder.build(0, batch)


class Step:
    """Each request is its length, and its tokens in the step. Results are undivided."""

    def __init__(self, requests):
        lengths, counts = zip(*requests, strict=True)
        each = LONGEST // (BLOCK * RANKS)
        table = torch.randperm(len(requests) * each).view(-1, each).int()
        self.batch = batch_of([0, *itertools.accumulate(counts)], lengths, table)
        self.batch.seq_lens_cpu_upper_bound = self.batch.seq_lens + 1
        self.cache = small_integers(table.numel(), BLOCK * RANKS, WIDTH)
        self.q = small_integers(sum(counts), RANKS * HEADS, WIDTH)
        context = metadata_of(self.batch, 1).context
        self.selected = torch.empty(len(self.q), TOP_K, dtype=torch.int32)
        ops.select(self.q, self.q[..., 0], self.cache, context, self.selected)
        halves = self.q.split([LATENT, ROPE], dim=2)
        self.out = ops.attend(*halves, self.cache, context, self.selected, 0.1)

    def on_a_rank(self, shard, **options):
        """The first token that gathered the keys, and the first for the latents."""
        _here.shard, _here.hand_offs = shard, 0
        metadata = metadata_of(self.batch, RANKS, **options)
        cache = self.cache[:, shard.rank :: RANKS].contiguous()
        indexer = GenericIndexerCache.__new__(GenericIndexerCache)
        vars(indexer)["kv_cache"] = cache
        selected = torch.empty_like(self.selected)
        indexer.select(self.q, self.q[..., 0], metadata, selected)
        assert torch.equal(selected.sort().values, self.selected.sort().values)

        q, expected = (x.chunk(RANKS, dim=1)[shard.rank] for x in (self.q, self.out))
        out, divided = torch.empty(expected.shape), metadata.divided
        divided.attend(*q.split([LATENT, ROPE], dim=2), cache, selected, 0.1, out)
        assert_rows_close(out, expected, 1e-5)
        assert _here.hand_offs == 2  # whatever is chosen, or a split step would hang
        *_, latents = divided._splits.values()
        return divided.split_for_keys(cache, TOP_K).first, latents.first


@pytest.mark.parametrize(
    "requests, firsts",
    [
        ([(900, 1), (3, 2), (40, 1)], (4, 4)),  # decode, with a draft
        ([(100, 100)], (0, 0)),
        ([(9, 9), (5, 5)], (0, 0)),  # no context beyond the top-k
        ([(1900, 1), (700, 2), (61, 30), (130, 130)], (3, 3)),
        ([(1900, 5)], (5, 5)),  # a short turn of a long conversation
        ([(500, 60)], (60, 0)),  # the two caches choose for themselves
        ([(70, 70), (1900, 1)], (71, 71)),  # in any order of requests
    ],
)
def test_a_step_gives_the_results_of_a_whole_cache(requests, firsts):
    assert on_ranks(RANKS, Step(requests).on_a_rank) == [firsts] * RANKS


def test_rows_beyond_the_scratch_stay_in_place(monkeypatch):
    monkeypatch.setattr(kernel_scratch, "GATHERED_BYTES", 120 * WIDTH * 4)
    step = Step([(100, 100), (100, 100)])
    assert on_ranks(RANKS, step.on_a_rank) == [(100, 100)] * RANKS


def test_a_full_graph_gathers_no_rows():
    step = Step([(30, 30)])
    found = on_ranks(RANKS, lambda shard: step.on_a_rank(shard, for_a_graph=True))
    assert found == [(30, 30)] * RANKS


@pytest.mark.parametrize("length, gathers", [(1 << 18, True), (1 << 20, False)])
def test_the_choice_at_glm_5s_size(length, gathers):
    room = kernel_scratch.gathered_bytes(1 << 30)
    exchanged, rows = np.array([8192 * 64 * 1088 * 2]), np.array([length * 1152])
    assert divided_cache.first_to_gather(exchanged, rows, room) == (not gathers)


def test_upstreams_layer_gets_log_sums_that_merge():
    """For models that are not GGUF, it gathers the heads and merges by itself."""
    step = Step([(90, 1), (2, 2)])
    impl = SimpleNamespace(kv_lora_rank=LATENT, scale=0.1)
    impl.selected = lambda tokens: step.selected

    def attend(shard):
        _here.shard, cache = shard, step.cache[:, shard.rank :: RANKS]
        metadata = metadata_of(step.batch, RANKS)
        return TritonMLASparseImpl.forward_mqa(impl, step.q, cache, metadata, None)

    results, log_sums = map(torch.stack, zip(*on_ranks(RANKS, attend), strict=True))
    sums = (log_sums.exp() if TritonMLASparseImpl.lse_base_on_e else 2**log_sums)[
        ..., None
    ]
    assert_rows_close((results * sums).sum(0) / sums.sum(0), step.out, 1e-5)
