# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused attention block against its reference. test_cuda.py runs these too."""

import os

import pytest
import torch

from tests.kernels.cuda_cases import GPU, as_on_a_gpu  # noqa: F401
from tests.kernels.ranks import on_ranks, own_part
from vllm.kernels.common import cuda_library, kernel_set, tuning
from vllm.kernels.common import self_check as start_up
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.batch import Batch
from vllm.kernels.fused import indexer, reference, self_check, split_kv
from vllm.kernels.fused.attention import attention
from vllm.kernels.fused.samples import (
    AttentionShape,
    CacheShape,
    Drawn,
    random_step,
)
from vllm.kernels.fused.weights import Cache, Step
from vllm.kernels.gguf.cuda_plan import L2_PREFETCH_NEXT, Plan
from vllm.kernels.gguf.samples import Shape
from vllm.kernels.sparse_mla import reference as sparse

DEVICE = torch.device(GPU.device)
BF16, F16 = torch.bfloat16, torch.float16
# Half of what the start-up check allows.
LIMIT = start_up.LIMIT / 2


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    """All scratch starts as NaN and -1, so what no kernel wrote cannot pass."""
    empty = Plan.empty

    def spoiled(*arguments, **options):
        tensor = empty(*arguments, **options)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(Plan, "empty", spoiled)
    torch.manual_seed(0)


def attention_shape(
    heads=3, hidden=256, rank=256, nope=32, value=64, index=(5, 96), names=None, **more
):
    """A `rank` of 0 means no query LoRA."""
    sizes = ((rank, hidden),) if rank else ()
    sizes += (heads * (nope + 64), rank or hidden), (576, hidden), (512, nope)
    sizes += (value, 512), (hidden, heads * value)
    names = names or ("Q4_K", "Q6_K", "Q8_0", "Q5_0", "Q3_K", "Q4_1")[-len(sizes) :]
    weights = tuple(Shape.of(n, *size) for n, size in zip(names, sizes, strict=True))
    indexer = ()
    if index:
        queries = Shape.of("Q5_K", index[0] * index[1], rank)
        indexer = queries, (index[1], hidden), (index[0], hidden)
    return AttentionShape(heads, weights, indexer, **more)


def check(stages):
    for stage in stages:
        start_up.compare(*stage, LIMIT)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_attention_with_both_caches(dtype, is_fp8):
    shape = attention_shape(interleaved=is_fp8)
    cache = CacheShape(top_k=70, block_size=5, is_fp8=is_fp8)
    check(self_check.attention_stages(shape, cache, dtype, DEVICE, (1, 5)))


@pytest.mark.parametrize(
    "shape, top_k, tokens",
    [
        (attention_shape(index=None), 40, 3),
        (attention_shape(heads=11, index=(64, 128)), 24, 10),
        (attention_shape(heads=1, index=(1, 64)), 300, 35),
        (attention_shape(heads=1, value=32, index=(8, 64)), 16, 128),
    ],
)
def test_attention_of_other_shapes(shape, top_k, tokens):
    cache = CacheShape(top_k, block_size=16, is_fp8=False)
    check(self_check.attention_stages(shape, cache, BF16, DEVICE, (tokens,)))


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_small_gpu_takes_long_loops(monkeypatch, is_fp8):
    """As a large batch does: many stages of attention, and of the top-k's segments."""
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 4)
    shape, cache = attention_shape(hidden=2304), CacheShape(400, 16, is_fp8)
    check(self_check.attention_stages(shape, cache, BF16, DEVICE, (4,)))


@pytest.mark.parametrize(
    "num_heads, dtype, is_fp8, batches",
    [(4, BF16, False, (1, 5)), (16, F16, True, (3,)), (43, BF16, False, (2,))],
)
def test_dense_attention_matches_reference(num_heads, dtype, is_fp8, batches):
    shape, cache = attention_shape(num_heads, index=None), CacheShape(0, 5, is_fp8)
    check(self_check.attention_stages(shape, cache, dtype, DEVICE, batches))


@pytest.mark.parametrize(
    "rank, names",
    [
        (0, None),
        (0, ("Q4_K", "Q8_0", "BF16", "BF16", "Q8_0")),
        (256, ("BF16", "Q4_K", "F16", "Q8_0", "Q8_0", "Q4_1")),
        (256, ("BF16",) * 6),
    ],
)
def test_dense_attention_with_float_weights_or_no_query_lora_matches_reference(
    rank, names
):
    shape = attention_shape(2, rank=rank, nope=96, index=None, names=names)
    weights = shape.draw(Drawn(BF16, DEVICE))
    assert weights.obstacle() is None and AttentionShape.of(weights) == shape
    check(
        self_check.attention_stages(shape, CacheShape(0, 16, False), BF16, DEVICE, (1,))
    )


def test_indexer_without_query_lora_is_unsupported():
    weights = attention_shape().draw(Drawn(BF16, DEVICE))
    reason = weights._replace(q_a=None, q_norm=None).obstacle()
    assert reason == "the indexer needs a query LoRA"


def make_dense_step(seq_lens, num_tokens=None, is_fp8=False):
    drawn = Drawn(BF16, DEVICE)
    weights = attention_shape(heads=2, value=32, index=None).draw(drawn)
    batch = Batch(num_tokens or len(seq_lens), BF16, DEVICE)
    step = random_step(
        batch, torch.tensor(seq_lens), CacheShape(0, 16, is_fp8), weights
    )
    return drawn, weights, step, drawn.stream(batch.tokens, 256)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("blocks_per_sm", [1, 2])
def test_attend_with_long_splits_matches_reference(monkeypatch, blocks_per_sm, is_fp8):
    """Both ring buffers wrap: that of the stages, and that of the row addresses."""
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 1)
    drawn, weights, step, stream = make_dense_step([1700, 257], is_fp8=is_fp8)
    with tuning.trying({"attend_blocks_per_sm": blocks_per_sm}):
        check(reference.attention_stages(drawn, stream, weights, step))


def test_dense_attention_of_one_long_context_among_short_ones_uses_most_splits(
    monkeypatch,
):
    records = []

    def allocate(*arguments, allocate=split_kv._allocate_partials):
        records.append(allocate(*arguments))
        return records[-1]

    monkeypatch.setattr(split_kv, "_allocate_partials", allocate)
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 40)
    seq_lens = [3, 0] * 20 + [4000, 16, 0, 17]
    drawn, weights, step, stream = make_dense_step(seq_lens, num_tokens=48)
    check(reference.attention_stages(drawn, stream, weights, step))
    # 250 of the 273 tiles get their share of 80 splits. The 22 others get one each.
    assert records[0][0][:, 0].isfinite().sum() == 73 + 22


@pytest.mark.parametrize("top_k", [0, 16])
def test_attention_of_512_tokens_of_few_requests_matches_reference(top_k):
    drawn = Drawn(BF16, DEVICE)
    weights = attention_shape(heads=1, value=32, index=top_k and (2, 64)).draw(drawn)
    seq_lens = torch.cat([torch.arange(1, 41).repeat(12), torch.arange(290, 315)])
    batch = Batch(512, BF16, DEVICE)
    step = random_step(batch, seq_lens, CacheShape(top_k, 16, False), weights)
    for cache in filter(None, (step.latents, step.keys)):
        cache.context.requests.div_(40, rounding_mode="floor")
    check(reference.attention_stages(drawn, drawn.stream(512, 256), weights, step))


@pytest.mark.parametrize("top_k", [0, 16])
def test_attention_of_only_padding_returns_zeros(top_k):
    drawn = Drawn(BF16, DEVICE)
    weights = attention_shape(heads=1, index=top_k and (2, 64)).draw(drawn)
    batch, cache = Batch(3, BF16, DEVICE), CacheShape(top_k, 16, False)
    step = random_step(batch, torch.tensor([99, 99]), cache, weights)
    for each in filter(None, (step.latents, step.keys)):
        each.context.lengths.zero_()
        each.slots.fill_(-1)
    assert not attention(drawn.stream(3, 256), weights, step).stream.update.any()


def test_attention_at_glm_5s_shape():
    shape = attention_shape(8, 6144, 2048, 192, 256, (32, 128), ["Q8_0"] * 6)
    cache = CacheShape(top_k=2048, block_size=64, is_fp8=False)
    check(self_check.attention_stages(shape, cache, BF16, DEVICE, (1,)))


@pytest.mark.parametrize(
    "shape, cache, tokens",
    [
        (attention_shape(), CacheShape(70, 5, False, rank=2, ranks=3), (1, 5)),
        (attention_shape(heads=11, index=None), CacheShape(24, 16, True, 0, 2), (9,)),
        (attention_shape(heads=2), CacheShape(300, 8, False, 1, 2), (1, 2)),  # splits
        (attention_shape(heads=2, index=None), CacheShape(0, 8, False, 1, 2), (1, 6)),
    ],
)
def test_attention_on_a_rank_of_a_divided_cache(shape, cache, tokens):
    check(self_check.attention_stages(shape, cache, BF16, DEVICE, tokens))


@pytest.mark.parametrize(
    "ranks, top_k, lengths",
    [(4, 64, [700, 1, 64, 65, 66, 0]), (2, 400, [700, 1, 5])],  # 1 and 3 splits each
)
def test_ranks_that_divide_a_cache_give_the_whole_ones_result(ranks, top_k, lengths):
    """Around the top-k, ranks differ by a row. At a length of 1, some have none."""
    _, weights, step, stream = indexed_step(lengths, top_k)
    step = step._replace(
        latents=step.latents._replace(slots=None), keys=step.keys._replace(slots=None)
    )
    message = reference.copy_to_host(attention(stream, weights, step).message)
    expected = reference.compute_attention(
        message, weights, reference.copy_to_host(step)
    ).flatten(1)

    def on_a_rank(shard):
        caches = (Cache(*own_part(*c[:2], shard), None) for c in step[2:4])
        own = Step(step.positions, torch.zeros_like(step.selected), *caches, shard)
        return attention(stream, weights, own).quantized.v_b, own.selected

    for merged, selected in on_ranks(ranks, on_a_rank):
        assert torch.equal(selected.sort().values, step.selected.sort().values)
        check([reference.make_int8_stage("attention", merged, expected)])


def test_dense_attention_with_dcp_matches_unsharded_cache():
    _, weights, step, stream = make_dense_step([700, 1, 65, 0])
    step = step._replace(latents=step.latents._replace(slots=None))
    message = attention(stream, weights, step).message
    expected = reference.compute_attention(
        reference.copy_to_host(message), weights, reference.copy_to_host(step)
    )

    def attend_on_rank(shard):
        cache = Cache(*own_part(*step.latents[:2], shard), None)
        local_step = step._replace(latents=cache, shard=shard)
        return attention(stream, weights, local_step).quantized.v_b

    for merged in on_ranks(2, attend_on_rank):
        check([reference.make_int8_stage("attention", merged, expected.flatten(1))])


@pytest.mark.skipif(DEVICE.type != "cuda" and "LONG" not in os.environ, reason="slow")
def test_a_context_of_a_million_tokens():
    drawn, weights, step, stream = indexed_step([1 << 20], top_k=2048)
    check(reference.attention_stages(drawn, stream, weights, step))


def indexed_step(lengths, top_k):
    drawn = Drawn(BF16, DEVICE)
    weights = attention_shape(heads=1, index=(2, 64)).draw(drawn)
    batch, cache = Batch(len(lengths), BF16, DEVICE), CacheShape(top_k, 16, False)
    step = random_step(batch, torch.tensor(lengths), cache, weights)
    return drawn, weights, step, drawn.stream(len(lengths), 256)


@pytest.mark.parametrize(
    "distinct, lengths, top_k",
    [
        (1, [6001, 530], 100),  # the candidate list overflows
        (2, [6001, 530], 100),  # it exceeds the registers
        (50, [6001, 530], 100),
        (3, [70_001], 2048),  # it overflows, in two windows of the bitmap
        (3000, [70_001], 2048),
        (3000, [4500], 4400),  # the indices exceed shared memory
    ],
)
def test_topk_with_ties_selects_lowest_indices(distinct, lengths, top_k):
    _, weights, step, stream = indexed_step(lengths, top_k)
    keys = step.keys.rows.flatten(0, 1)
    keys[:] = keys[torch.randint(distinct, (len(keys),))]
    step = step._replace(keys=step.keys._replace(slots=None))
    got = attention(stream, weights, step).indexed
    how = weights.indexer
    how = how.cos_sin.cpu(), how.key_gain.cpu(), how.key_bias.cpu(), how.eps, True
    queries, _ = sparse.transform(
        got.queries.cpu().unflatten(1, (2, 64)),
        got.key.cpu(),
        sparse.KeyTransform(step.positions.cpu(), *how),
    )
    for token in range(len(lengths)):
        rows = sparse.visible_rows(step.keys.rows, step.keys.context, token).cpu()
        kinds, kind_of = rows.unique(dim=0, return_inverse=True)
        dots = kinds @ queries[token].to(BF16).float().T
        scores = (dots.relu() @ got.head_weights[token].cpu().float())[kind_of]
        best = scores.argsort(descending=True, stable=True)[:top_k].sort().values
        assert step.selected[token].tolist() == best.tolist()


@pytest.mark.parametrize("prefetch_l2", [False, True])
def test_score_and_topk_with_long_splits_match_reference(monkeypatch, prefetch_l2):
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 4)
    drawn, weights, step, stream = indexed_step([13_000, 33], top_k=32)
    with tuning.trying({"score_prefetch": prefetch_l2}):
        check(reference.attention_stages(drawn, stream, weights, step))


def test_scores_that_do_not_fit_take_several_rounds(monkeypatch):
    monkeypatch.setattr(indexer, "INDEXER_BYTES", 2 * 13 * 900)
    drawn, weights, step, stream = indexed_step([900, 20, 700, 0, 800], top_k=50)
    check(reference.attention_stages(drawn, stream, weights, step))


def test_no_queries_are_computed_while_every_token_is_selected():
    _, weights, step, stream = indexed_step([50, 3], top_k=50)
    context = step.keys.context._replace(max_length=4096)  # as in a graph
    step = step._replace(keys=step.keys._replace(context=context))
    assert attention(stream, weights, step).indexed.queries.isnan().all()
    assert step.selected.tolist() == [[*range(50)], [0, 1, 2] + [-1] * 47]


@pytest.mark.parametrize("is_fp8", [False, True])
def test_rows_outside_the_selection_and_padding_touch_nothing(is_fp8):
    drawn = Drawn(F16, DEVICE)
    weights = attention_shape(index=None).draw(drawn)
    lengths, cache = torch.tensor([21, 0]), CacheShape(12, 16, is_fp8)
    step = random_step(Batch(3, F16, DEVICE), lengths, cache, weights)
    step = step._replace(
        latents=step.latents._replace(slots=step.latents.slots * 0 - 1)
    )
    stream = drawn.stream(3, 256)
    clean = attention(stream, weights, step).stream.update

    rows, positions = step.latents.rows, step.selected[0].long()
    places = step.latents.context.block_table[0, positions // 16], positions % 16
    kept = rows[places]
    rows.view(torch.uint8).fill_(255)
    rows[places] = kept
    before = rows.clone()
    stream.update[1:] = torch.nan
    out = attention(stream, weights, step).stream.update
    assert torch.equal(out[0], clean[0]) and not out[1:].any()
    assert torch.equal(rows.view(torch.uint8), before.view(torch.uint8))


def test_results_repeat_exactly_in_any_order_of_warps_and_blocks():
    _, weights, step, stream = indexed_step([9000, 90], top_k=64)
    first, second = (attention(stream, weights, step).stream.update for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the host overlaps no kernels")
@pytest.mark.parametrize("top_k", [64, 4096])
def test_graph_with_pdl_matches_serial_launches(monkeypatch, top_k):
    """With half of a context selected, a stale indexer key changes the top-k."""
    _, weights, step, stream = indexed_step([9000, 90], top_k)

    def layers(stream=stream):
        for _ in range(8):
            stream = attention(stream, weights, step, weights.read_first()).stream
        return stream.update

    monkeypatch.undo()  # spoiling the scratch would put kernels in between
    rows = [cache.rows for cache in (step.latents, step.keys)]
    before = [each.clone() for each in rows]
    monkeypatch.setenv(kernel_set.SETTING, "serial")
    expected = layers()
    monkeypatch.delenv(kernel_set.SETTING)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layers()
    for _ in range(50):
        torch._foreach_copy_(rows, before)
        graph.replay()
        assert torch.equal(out, expected)


def test_a_cache_of_the_other_half_type_is_refused():
    _, weights, step, stream = indexed_step([9], top_k=16)
    latents = step.latents._replace(rows=step.latents.rows.half())
    with pytest.raises(TypeError, match="KV cache dtype torch.float16"):
        attention(stream, weights, step._replace(latents=latents))


FAULTS = {
    "add_norm": lambda params: setattr(params, "eps", 9.0),
    "gemm_32_Q4_1": lambda params: setattr(params.parts[0], "scale", 1.1),
    "score": lambda params: setattr(params.rope, "interleaved", 0),
    "select_absorb": lambda params: setattr(params.part, "scale", 1.1),
    "attend": lambda params: setattr(params, "sm_scale", 0.01),
    "merge": lambda params: setattr(params, "num_seq_lens", 1),
    None: None,
}


def inject_fault(monkeypatch, kernel, corrupt_params):
    def launch(name, params, *grid, launch=cuda_library.launch):
        if name == kernel:
            corrupt_params(params)
        launch(name, params, *grid)

    monkeypatch.setattr(cuda_library, "launch", launch)


@pytest.mark.parametrize("kernel", FAULTS)
def test_the_start_up_check_finds_a_fault_in_each_kernel(monkeypatch, kernel):
    inject_fault(monkeypatch, kernel, FAULTS[kernel])
    shape = attention_shape(heads=1, index=(4, 64)), CacheShape(16, 16, False)
    passes = self_check.attention_passes.__wrapped__(*shape, BF16, DEVICE)
    assert passes == (kernel is None)
    assert list(STATUS.disabled) == ([] if passes else [KernelGroup.FUSED_LAYER])


def test_layer_with_l2_prefetch_matches_reference():
    with tuning.trying({L2_PREFETCH_NEXT: True}):
        cache = CacheShape(70, 5, False)
        check(self_check.attention_stages(attention_shape(), cache, BF16, DEVICE, (1,)))
