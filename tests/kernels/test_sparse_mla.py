# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Selection and attention in mixed batches, over padded caches, and at their limits."""

import pytest
import torch

from vllm.kernels.sparse_mla import cpu, ops, reference, triton_launch
from vllm.kernels.sparse_mla.context import Context
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.kernels.sparse_mla.key_transform import KeyTransform
from vllm.kernels.sparse_mla.operations import select

# Each request's length, and how many of its last tokens are in the batch: a decode, a
# chunk of a prefill, a whole prefill, and a long decode.
BATCH = [(53, 1), (150, 19), (5, 5), (2300, 1)]


def paged(kernels, batch, width, block_size, dtype, fill=torch.randn):
    """A cache with scattered blocks and padded strides. The last token is padding."""
    counts = [-(-length // block_size) for length, _ in batch]
    order = torch.randperm(sum(counts)).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(order, batch_first=True).int()
    storage = torch.full(
        (sum(counts), block_size + 1, width + 16), torch.nan, dtype=dtype
    )
    cache = storage.to(kernels.device)[:, :block_size, :width]
    requests, lengths = [], []
    for request, (length, new) in enumerate(batch):
        positions = torch.arange(length)
        rows = fill(length, width).to(kernels.device, dtype)
        cache[
            table[request, positions // block_size].long(), positions % block_size
        ] = rows
        requests += [request] * new
        lengths += range(length - new + 1, length + 1)
    tables = torch.tensor([*requests, 0]), torch.tensor([*lengths, 0]), table
    return cache, Context(*(t.int().to(kernels.device) for t in tables), max(lengths))


def bindings(kernels):
    return cpu if kernels.int8_inputs else triton_launch


def small_integers(*shape):
    """Their scores are exact in any order of summing, and they tie often."""
    return torch.randint(-2, 3, shape).float()


def check_selection(kernels, batch, heads, width, top_k, block_size, dtype, fused=True):
    cache, context = paged(kernels, batch, width, block_size, dtype, small_integers)
    tokens = len(context.lengths)
    if fused:
        context = context._replace(arrivals=torch.zeros_like(context.lengths))
    q = small_integers(tokens, heads, width).to(kernels.device, dtype)
    weights = small_integers(tokens, heads).to(kernels.device, dtype)
    buffer = torch.full(
        (tokens, top_k + 3), -7, dtype=torch.int32, device=kernels.device
    )
    ops.select(q, weights, cache, context, buffer[:, :top_k])
    for token, row in enumerate(buffer.tolist()):
        keys = reference.visible_rows(cache, context, token)
        best = reference.best_positions(q[token], weights[token], keys, top_k)
        assert row == best + [-1] * (top_k - len(best)) + [-7] * 3, token
    assert not (fused and context.arrivals.any())


@pytest.mark.parametrize(
    "heads, width, top_k, block_size, dtype",
    [
        (32, 128, 32, 16, torch.bfloat16),
        (64, 128, 2048, 64, torch.float16),
        (1, 24, 7, 5, torch.float32),
        (37, 72, 141, 48, torch.bfloat16),
    ],
)
def test_selection_is_exact(kernels, heads, width, top_k, block_size, dtype):
    check_selection(kernels, BATCH, heads, width, top_k, block_size, dtype)


@pytest.mark.parametrize("length, top_k", [(202_752, 2048), (8193, 2048), (1281, 5)])
@pytest.mark.parametrize("spread", ["ties", "normal", "ascending", "extremes"])
def test_top_k_of_a_long_row(kernels, length, top_k, spread):
    extremes = torch.tensor([-torch.inf, -3e38, -1e-40, -0.0, 0.0, 1e-40])
    scores = {
        "ties": small_integers(length),
        "normal": torch.randn(length),
        "ascending": torch.arange(length) - 1e6,
        "extremes": extremes[torch.randint(5, (length,))],
    }[spread]
    row = torch.cat([scores, torch.full((9,), torch.inf)])[None].to(kernels.device)
    lengths, selected = torch.tensor([length]), torch.empty(1, top_k)
    lengths, selected = (t.to(row.device, torch.int32) for t in (lengths, selected))
    bindings(kernels).top_k(row, lengths, selected)
    best = scores.argsort(descending=True, stable=True)[:top_k]
    assert selected[0].tolist() == sorted(best.tolist())


def test_short_contexts_are_selected_whole(kernels):
    check_selection(kernels, [(9, 4), (32, 1)], 4, 16, 32, 16, torch.bfloat16)


def test_scores_of_a_long_prompt_take_bounded_memory(kernels, monkeypatch):
    monkeypatch.setattr(select, "SCORE_BYTES", 4096)
    module, sizes = bindings(kernels), []
    top_k = module.top_k

    def record(scores, *rest):
        sizes.append(scores.untyped_storage().nbytes())
        top_k(scores, *rest)

    monkeypatch.setattr(module, "top_k", record)
    check_selection(kernels, [(200, 23)], 4, 16, 10, 16, torch.float32, fused=False)
    assert len(sizes) > 1 and max(sizes) <= 4096


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    "heads, width, rope, dtype, error",
    [(32, 128, 64, torch.bfloat16, 2**-8), (3, 40, 12, torch.float32, 1e-5)],
)
def test_keys_are_normed_rotated_and_stored(
    kernels, heads, width, rope, interleaved, dtype, error
):
    both = (torch.randn(4, heads + 1, width) + 1).to(dtype)
    tensors = torch.tensor([6, 0, 2, 2]), torch.randn(7, rope), *torch.randn(2, width)
    queries, keys = reference.transform(
        both[:, 1:], both[:, 0], KeyTransform(*tensors, 0.1, interleaved)
    )
    both, *tensors = (tensor.to(kernels.device) for tensor in (both, *tensors))
    cache, slots = both.new_zeros(3, 5, width), torch.tensor([14, -1, 0, 6])
    how = KeyTransform(*tensors, 0.1, interleaved)
    out = ops.store_keys(cache, slots.to(both.device), both[:, 1:], both[:, 0], how)
    expected = torch.zeros(15, width).index_put((slots[slots >= 0],), keys[slots >= 0])
    for actual, right in ((out, queries), (cache.flatten(0, 1), expected)):
        torch.testing.assert_close(actual.cpu().float(), right, rtol=error, atol=1e-5)


def as_fp8(cache, latent):
    """The same rows in an fp8 cache, and the values that it holds."""
    rows = cache.flatten(0, 1)
    row_bytes = Fp8Row(latent, rows.shape[1] - latent).nbytes
    fp8 = cache.new_empty((*cache.shape[:2], row_bytes), dtype=torch.float8_e4m3fn)
    slots = torch.arange(len(rows), device=cache.device)
    written = rows[:, 0].isfinite()
    ops.store(fp8, slots[written], rows[written, :latent], rows[written, latent:])
    return fp8, reference.round_to_fp8(rows.cpu(), latent).view(cache.shape).to(
        rows.device
    )


def check_attention(
    kernels, batch, heads, latent, rope, top_k, dtype, error, fp8=False
):
    cache, context = paged(kernels, batch, latent + rope, 16, dtype)
    cache, values = as_fp8(cache, latent) if fp8 else (cache, cache)
    lengths = context.lengths.tolist()
    q = torch.randn(len(lengths), heads, latent + rope).to(kernels.device, dtype)
    selected = None
    if top_k:
        selected = torch.full((len(lengths), top_k), -1, dtype=torch.int32)
        for row, length in zip(selected, lengths, strict=True):
            chosen = torch.randperm(length)[: top_k - 2]
            row[torch.randperm(top_k)[: len(chosen)]] = chosen.int()
        selected = selected.to(kernels.device)
    scale = 2 * (latent + rope) ** -0.5
    out = ops.attend(q[..., :latent], q[..., latent:], cache, context, selected, scale)
    for token in range(len(lengths)):
        rows = reference.visible_rows(values, context, token)
        if top_k:
            rows = rows[selected[token][selected[token] >= 0].long()]
        expected = reference.attend(q[token], rows, latent, scale)
        distance = (out[token].float() - expected).norm(dim=1)
        assert (distance <= error * expected.norm(dim=1)).all(), token


@pytest.mark.parametrize(
    "heads, latent, rope, top_k, dtype, error",
    [
        (8, 512, 64, 40, torch.bfloat16, 2**-8),
        (19, 72, 10, 150, torch.float32, 1e-5),
        (64, 64, 0, 33, torch.float16, 2**-11),
        (3, 48, 16, None, torch.float32, 1e-5),
    ],
)
def test_attention_in_a_mixed_batch(kernels, heads, latent, rope, top_k, dtype, error):
    check_attention(kernels, BATCH[:3], heads, latent, rope, top_k, dtype, error)


@pytest.mark.parametrize(
    "heads, latent, rope, top_k, dtype, error",
    [
        (8, 512, 64, 40, torch.bfloat16, 2**-8),
        (19, 75, 9, 150, torch.float32, 1e-5),
        (3, 48, 16, None, torch.float16, 2**-11),
    ],
)
def test_attention_over_an_fp8_cache(kernels, heads, latent, rope, top_k, dtype, error):
    batch = [(70, 3), (5, 2)]
    check_attention(kernels, batch, heads, latent, rope, top_k, dtype, error, fp8=True)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_fp8_rounds_every_bfloat16_as_torch_does(kernels):
    values = torch.arange(0x3800, 0x4380).short().view(torch.bfloat16).float()  # to 256
    latents = torch.cat([values, -values]) * torch.tensor([[1], [2**-40], [2**30], [0]])
    latents = torch.cat([latents, latents[:1]])
    latents[4, 5] = torch.nan
    row = Fp8Row(latents.shape[1], 2)
    cache = torch.zeros(5, 1, row.nbytes, dtype=torch.uint8, device=kernels.device)
    inputs = torch.arange(5), latents, torch.ones(5, 2)
    ops.store(cache, *(tensor.to(kernels.device) for tensor in inputs))
    stored = cache[:, 0].cpu()
    scales = stored[:, row.scale_at : row.scale_at + 4].view(torch.float32)
    found = stored[:, : row.latent].view(torch.float8_e4m3fn).float() * scales
    assert torch.equal(found[:4], reference.round_to_fp8(latents[:4], row.latent))
    assert not found[4].isfinite().any()


@pytest.mark.parametrize("top_k", [2048, 600, None])
def test_decode_split_over_its_keys(kernels, top_k):
    check_attention(kernels, [(2100, 1), (3, 1)], 8, 32, 16, top_k, torch.float32, 1e-5)


@pytest.mark.parametrize("widths", [(512, 64), (77,)])
def test_store_writes_only_its_slots(kernels, widths):
    storage = torch.zeros(
        5, 8, sum(widths) + 8, dtype=torch.bfloat16, device=kernels.device
    )
    rows = torch.randn(4, sum(widths)).to(storage)
    expected = storage.clone()
    expected[[4, 0, 1], [6, 0, 0], :-8] = rows[[0, 2, 3]]
    slots = torch.tensor([34, -1, 0, 7], device=kernels.device)
    ops.store(storage[:, :7, :-8], slots, *rows.split(widths, dim=1))
    assert torch.equal(storage, expected)


def test_cache_offsets_past_32_bits(kernels):
    # Pages that are never touched take no memory on a CPU.
    blocks = 2**31 // (16 * 32) + 2
    cache = torch.empty(blocks, 16, 32, dtype=torch.bfloat16, device=kernels.device)
    rows = small_integers(9, 32).to(cache)
    ops.store(cache, (blocks - 1) * 16 + torch.arange(9, device=kernels.device), rows)
    assert torch.equal(cache[-1, :9], rows)

    tables = [0], [9], [[blocks - 1]]
    context = Context(
        *(torch.tensor(t, device=kernels.device).int() for t in tables), 9
    )
    q, weights = small_integers(1, 4, 32).to(cache), torch.ones(1, 4).to(cache)
    selected = torch.empty(1, 1, dtype=torch.int32, device=kernels.device)
    ops.select(q, weights, cache, context, selected)
    (best,) = reference.best_positions(q[0], weights[0], rows.float(), 1)
    out = ops.attend(q[..., :16], q[..., 16:], cache, context, selected, 1.0)
    assert torch.equal(out[0], rows[best, :16].expand(4, 16))


def far_apart(tensor):
    """The same values, with the last row past element 2^31."""
    stride = (2**31 // (len(tensor) - 1) + 16) // 16 * 16
    storage = tensor.new_empty(stride * (len(tensor) - 1) + tensor[0].numel())
    return storage.as_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(
        tensor
    )


def test_token_offsets_past_32_bits(kernels):
    cache, context = paged(kernels, [(40, 2)], 32, 16, torch.bfloat16, small_integers)
    q = small_integers(3, 4, 32).to(cache)
    tensors = torch.arange(3), torch.ones(3, 8), *torch.ones(2, 32)
    how = KeyTransform(*(tensor.to(q.device) for tensor in tensors), 0.1, True)
    row_bytes = Fp8Row(16, 16).nbytes

    def run(place):
        x, selected = place(q), place(context.lengths.new_zeros(3, 4))
        ops.select(x, x[:, 0, :4], cache, context, selected)
        out = ops.attend(x[..., :16], x[..., 16:], cache, context, selected, 0.1)
        fp8 = place(q.new_zeros(3, 1, row_bytes, dtype=torch.uint8))
        ops.store(fp8, how.positions, x[:, 0, :16], x[:, 0, 16:])
        keys = place(q.new_zeros(3, 1, 32))
        queries = ops.store_keys(keys, how.positions, x, x[:, 0], how)
        return [tensor.tolist() for tensor in (selected, out, fp8, keys, queries)]

    assert run(far_apart) == run(torch.clone)
