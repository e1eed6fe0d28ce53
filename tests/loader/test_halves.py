# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Splitting a step, or dividing its indexer among ranks, changes no bit of it."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.serving.load_speed import single_rank
from tests.loader import halves
from tests.loader.halves import COMM, COMPUTE, tokens_of
from tests.models import path_of
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context
from vllm.kernels.sparse_mla import ops
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.gguf_deepseek import indexer
from vllm.v1.worker import ubatching

pytestmark = pytest.mark.xdist_group("halves")
INDEXERS = 2


@pytest.fixture(scope="module")
def glm_52():
    """Its last two layers reuse the second one's top-k, of 32 tokens."""
    arguments = EngineArgs(model=str(path_of("glm52")), max_model_len=256)
    config = arguments.create_engine_config()
    with single_rank(config):
        yield config, get_model(vllm_config=config)


def step(glm_52, requests, cuts=(), context=contextlib.nullcontext, **options):
    """The hidden states of these ranges of positions, after the earlier ones."""
    halves.empty_caches(glm_52[0], len(requests))
    if earlier := tokens_of(*(range(span.start) for span in requests)):
        halves.whole(*glm_52, earlier)
    with context():
        if cuts:
            return halves.in_parts(*glm_52, tokens_of(*requests), *cuts)
        return halves.whole(*glm_52, tokens_of(*requests), **options)


def differing_tokens(found, expected):
    return int((found != expected).any(1).sum())


@pytest.mark.parametrize(
    "requests, cuts",
    [
        ([range(120)], [60]),
        ([range(50), range(71)], [60]),
        ([range(120)], [40, 80]),  # --ubatch-size 3
    ],
)
def test_layers_that_reuse_a_top_k_read_their_own_halfs(glm_52, requests, cuts):
    assert differing_tokens(step(glm_52, requests, cuts), step(glm_52, requests)) == 0


class Ranks:
    """Plays one rank after another. The rest send what an undivided step selected."""

    def __init__(self, glm_52, requests, size):
        self.glm_52, self.requests, self.size = glm_52, requests, size
        self.indexers = [x.self_attn.indexer for x in glm_52[1].model.layers[:INDEXERS]]
        self.selections, select = [], ops.select

        def noted(*arguments):
            select(*arguments)
            self.selections.append(arguments[-1].clone())

        watched = lambda: mock.patch.object(ops, "select", noted)  # noqa: E731
        self.expected = step(glm_52, requests, context=watched)

    def all_gather(self, mine, dim):
        half = ubatching.dbo_current_ubatch_id()
        layer = sum(earlier == half for earlier, _ in self.gathers)
        self.gathers.append((half, halves.stream()))
        first = ubatching.dbo_current_ubatch_token_offset()
        count = next(
            iter(get_forward_context().attn_metadata.values())
        ).num_actual_tokens
        assert dim == 0 and len(mine) == -(-count // self.size)
        everyone = mine.new_full((self.size * len(mine), mine.shape[1]), 1 << 30)
        everyone[:count] = self.selections[layer][first : first + count]
        everyone.chunk(self.size)[self.rank].copy_(mine)
        return everyone

    @contextlib.contextmanager
    def _as_rank(self):
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(mock.patch.object(indexer, "get_tp_group", return_value=self))
            self.select = enter(mock.patch.object(ops, "select", wraps=ops.select))
            for each in self.indexers:
                enter(
                    mock.patch.multiple(each.k_cache, ranks=self.size, rank=self.rank)
                )
                note = lambda _, x: self.projected.append(len(x[0]))  # noqa: E731
                enter(each.wq_b.register_forward_pre_hook(note))
            yield

    def run(self, rank, cuts=(), **options):
        """How many tokens the rank projected, and how many it selected for."""
        self.rank, self.gathers, self.projected = rank, [], []
        found = step(self.glm_52, self.requests, cuts, self._as_rank, **options)
        assert differing_tokens(found, self.expected) == 0
        selected = sum(len(call.args[0]) for call in self.select.call_args_list)
        return sum(self.projected) / INDEXERS, selected / INDEXERS


@pytest.mark.parametrize(
    "requests, cuts, shares",
    [
        ([range(131)], [], [33, 33, 33, 32]),
        ([range(40, 41), range(9), range(70, 200)], [], [47, 47, 46]),
        ([range(140, 145)], [2], [2, 2, 1, 0]),  # fewer tokens than ranks
    ],
)
def test_each_rank_selects_for_its_share(glm_52, requests, cuts, shares):
    ranks = Ranks(glm_52, requests, len(shares))
    for rank, share in enumerate(shares):
        assert ranks.run(rank, cuts) == (share, share)
        assert len(ranks.gathers) == INDEXERS * (len(cuts) + 1)
        assert cuts or {stream for _, stream in ranks.gathers} == {COMPUTE}


@pytest.mark.parametrize(
    "requests",
    [
        [range(200)],  # the second half reads the first one's keys
        [range(160, 200), range(40)],
        [range(40), range(160, 200)],
    ],
)
def test_both_halves_gather_if_one_has_a_long_context(glm_52, requests):
    ranks, half = Ranks(glm_52, requests, 2), len(tokens_of(*requests)) // 2
    assert ranks.run(1, [half]) == (half, half)
    assert ranks.gathers == [(0, COMM), (1, COMM)] * INDEXERS


@pytest.mark.parametrize(
    "requests, cuts",
    [
        ([range(128), range(2)], []),  # no context beyond four times the top-k
        ([range(128)], [64]),
        ([range(100, 200)], []),  # few tokens
        ([range(199, 200), range(70), range(70)], []),  # only decode is long
        ([range(150, 151), range(150, 151)], [1]),
    ],
)
def test_what_is_not_divided(glm_52, requests, cuts):
    ranks, tokens = Ranks(glm_52, requests, 2), len(tokens_of(*requests))
    assert ranks.run(1, cuts) == (tokens, tokens) and not ranks.gathers


def test_a_piecewise_graph_projects_all_tokens(glm_52):
    """Its replays serve every batch of that size, divided or not."""
    mode = {"cudagraph_runtime_mode": CUDAGraphMode.PIECEWISE}
    assert Ranks(glm_52, [range(140)], 2).run(1, **mode) == (140, 70)


def test_with_lora_all_tokens_are_projected(glm_52):
    ranks = Ranks(glm_52, [range(140)], 2)
    with contextlib.ExitStack() as stack:
        for each in ranks.indexers:
            stack.enter_context(mock.patch.object(each, "has_adapters", True))
        assert ranks.run(1) == (140, 70)


@torch.no_grad()
def test_opcheck_of_the_queries(glm_52):
    own = glm_52[1].model.layers[0].self_attn.indexer
    x = torch.randn(5, own.wq_b.input_size, dtype=torch.bfloat16)
    arguments = x, own.wq_b.output_size, indexer._encode_layer_name(own.k_cache.prefix)
    check = lambda *_: torch.library.opcheck(  # noqa: E731
        torch.ops.vllm.gguf_indexer_queries, arguments
    )
    results = halves.whole(glm_52[0], check, tokens_of(range(5)))
    assert set(results.values()) == {"SUCCESS"}
