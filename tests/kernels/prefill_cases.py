# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The CUDA kernels of prefill against the reference. test_cuda.py runs these."""

import pytest
import torch

from tests.kernels import test_sparse_mla as sparse
from tests.kernels.cuda_cases import (  # noqa: F401
    GPU,
    as_on_a_gpu,
    every_quantized_format,
    for_cuda,
    spoiled,
)
from tests.kernels.test_definitions import blocks_of, each_format
from tests.kernels.test_operations import assert_rows_close, check_case, each_of
from tests.kernels.test_packed import at_the_end, exact_inputs, weight
from vllm.kernels.common import cuda_library, kernel_set
from vllm.kernels.common import self_check as start_up
from vllm.kernels.common.backend_status import STATUS, BackendRecord, KernelGroup
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import ROUNDING, Case, all_cases
from vllm.kernels.gguf import cuda_prefill, ops, reference, triton_launch
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.matmul_by_head import MatmulByHead
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.panels import pack
from vllm.kernels.gguf.samples import Shape, odd_width
from vllm.kernels.sparse_mla import cuda as attention_cuda
from vllm.kernels.sparse_mla import ops as attention
from vllm.kernels.sparse_mla import reference as attention_reference
from vllm.kernels.sparse_mla.operations import select
from vllm.kernels.sparse_mla.operations.attend import Attend
from vllm.utils import kernel_scratch as scratch
from vllm.utils.gguf_formats import BY_NAME

BF16, F16 = torch.bfloat16, torch.float16
PREFILL = KernelSet.CUDA_PREFILL


@pytest.fixture(autouse=True)
def any_batch_is_large(monkeypatch):
    monkeypatch.setattr(cuda_library, "DEFAULT_DECODE_TOKENS", 0)
    torch.manual_seed(0)


def on_the_gpu(*tensors):
    return (tensor.to(GPU.device) for tensor in tensors)


@each_of(for_cuda(all_cases(), (Matmul, MatmulByHead, Moe), most_tokens=9))
def test_the_kernel_gives_the_references_result(case):
    check_case(case._replace(batches=case.batches[-1:]), GPU.device, PREFILL)


@each_format
def test_unpacking_rounds_llama_cpps_values_once(name):
    format, columns = BY_NAME[name], 128
    raw = blocks_of(format).view(-1, format.row_bytes(columns))[:64]
    values = reference.dequantize(raw, format)
    finite = values.isfinite().all(1)
    x = torch.eye(columns).to(GPU.device, BF16)
    out = ops.matmul(x, [pack(raw.to(GPU.device), format)]).cpu().float().T
    torch.testing.assert_close(out[finite], values[finite], rtol=2**-8, atol=0)
    assert not out[~finite].isfinite().all(1).any()


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("room", [1, 48, 1000])
def test_fused_weights_in_any_room(monkeypatch, dtype, room):
    monkeypatch.setattr(scratch, "UNPACKED_BYTES", room * 256 * 2)
    shapes = {"Q4_K": 32, "Q2_K": 16, "Q8_0": 5, "Q6_K": 113, "Q5_1": 1}
    packed, values = zip(*(weight(GPU, *s, 256) for s in shapes.items()), strict=True)
    x = exact_inputs(3, 256)
    out = ops.matmul(torch.cat([x[:, :3], x], 1).to(GPU.device, dtype)[:, 3:], packed)
    assert Matmul.kernels.last_choice is PREFILL
    assert_rows_close(out, x @ torch.cat(values).T, ROUNDING[dtype])


def check_moe(names, ids, hidden=64, width=32, rows=45, experts=3, dtype=BF16):
    """Into float32, and against weights that are rounded as the kernel's are."""
    shapes = [(width, hidden), (width, hidden), (rows, width)]
    pairs = [weight(GPU, n, experts, *s) for n, s in zip(names, shapes, strict=True)]
    packed, values = zip(*pairs, strict=True)
    x, scales = exact_inputs(len(ids), hidden), torch.rand(ids.shape)
    strided = torch.cat([x[:, :3], x], 1).to(GPU.device, dtype)[:, 3:]
    out = torch.full((len(x), rows), torch.nan).to(GPU.device)
    cuda_prefill.moe(strided, *packed, *on_the_gpu(ids.int(), scales), out)
    rounded = (stack.to(dtype).float() for stack in values)
    expected = reference.moe(x, *rounded, ids, scales, hidden_dtype=dtype)
    assert_rows_close(out, expected, ROUNDING[dtype])


@every_quantized_format
def test_experts_in_float16(name):
    ids = torch.tensor([[0, 1], [1, -1], [-1, -1], [2, 0]])  # there is no expert 2
    width = BY_NAME[name].block_values
    check_moe([name] * 3, ids, odd_width(name), width, experts=2, dtype=F16)


@pytest.mark.parametrize(
    "counts", [(1, 0, 16, 17), (48, 49, 0, 97), (192, 0, 145), (0, 193), (401,)]
)
def test_tiles_of_every_size(counts):
    ids = torch.repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids)), None]
    check_moe(["Q8_0", "Q4_0", "Q5_0"], ids, hidden=288, experts=len(counts))


@pytest.mark.parametrize("width, rows", [(256, 900), (800, 300)])
def test_down_in_several_rounds_and_parts(width, rows):
    names = "Q8_0", "Q8_0", "Q5_K" if width == 256 else "Q5_1"
    check_moe(names, torch.zeros(50, 1), 32, width, rows, experts=1)


def test_more_experts_than_a_block_has_threads():
    ids = torch.tensor([[0, 255, 256], [299, 256, 7]])
    check_moe(["Q4_0"] * 3, ids, hidden=32, rows=16, experts=300)


def test_a_batch_beyond_the_scratch_goes_in_parts(monkeypatch):
    room = 3 * scratch.expert_bytes_per_token(48, 32, 2)
    monkeypatch.setattr(scratch, "EXPERTS_BYTES", room)
    check_moe(["Q8_0"] * 3, torch.randint(3, (7, 2)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_itself(poison):
    stack, _ = weight(GPU, "Q8_0", 1, 32, 32)
    x = torch.randn(3, 32, dtype=BF16)
    x[2, 5] = poison
    x, ids, scales = on_the_gpu(x, torch.zeros(3, 1).int(), torch.ones(3, 1))
    finite = ops.moe(x, stack, stack, stack, ids, scales).isfinite().cpu()
    assert finite[:2].all() and not finite[2].any()


def test_offsets_past_32_bits():
    packed, values = weight(GPU, "Q8_0", 256, 256)
    stack = at_the_end(packed, 2**32 // packed.data.numel() + 2)
    x, ids = exact_inputs(2, 256), torch.full((2, 1), len(stack.data) - 1)
    far, scales = sparse.far_apart(x.to(GPU.device, BF16)), torch.ones(2, 1)
    out = ops.moe(far, *[stack] * 3, *on_the_gpu(ids, scales))
    expected = reference.moe(x, *[values[None]] * 3, 0 * ids, scales)
    assert_rows_close(out, expected, 3 * ROUNDING[BF16])


def test_repeatable_leaves_only_the_experts_to_triton(monkeypatch):
    monkeypatch.setenv(kernel_set.SETTING, "repeatable")
    x, (packed, _) = torch.ones(1, 32).to(GPU.device, BF16), weight(GPU, "Q8_0", 32, 32)
    assert Matmul.kernels.choose(x.device, x, [packed]) is cuda_prefill.matmul
    assert Moe.kernels.choose(x.device, x, [packed]) is Moe.kernels.triton


@pytest.mark.parametrize(
    "heads, top_k, dtype, fp8",
    [
        (8, 70, BF16, False),
        (3, 33, F16, True),
        (16, 16, BF16, True),
        (43, 20, F16, False),
        (5, None, BF16, False),
    ],
)
def test_attention_in_a_mixed_batch(heads, top_k, dtype, fp8):
    batch = [(53, 1), (100, 2), (2, 2)]
    sparse.check_attention(
        GPU, batch, heads, 512, 64, top_k, dtype, ROUNDING[dtype], fp8
    )
    assert Attend.kernels.last_choice is PREFILL


def test_log_sums_of_a_ranks_short_lists():
    case = Case(Attend(11, 512, 64, 70, 16, ranks=4), batches=(3,), dtype=BF16)
    check_case(case, GPU.device, PREFILL)


def test_the_log_sum_of_no_rows():
    cache, context = sparse.paged(GPU, [(9, 1)], 576, 16, BF16)
    q, nothing = cache[0, :2, None], context.lengths.new_full((2, 4), -1)
    log_sums = torch.zeros(2, 1, device=GPU.device)
    halves = q.split([512, 64], dim=2)
    out = attention.attend(*halves, cache, context, nothing, 1.0, log_sums=log_sums)
    assert not out.any() and (log_sums == -1e30).all()
    assert Attend.kernels.last_choice is PREFILL


@pytest.mark.parametrize(
    "heads, width, dtype",
    [(32, 128, BF16), (64, 128, F16), (5, 96, F16), (37, 32, BF16)],
)
def test_scores_in_a_mixed_batch(heads, width, dtype):
    batch, top_k = [(53, 1), (520, 13), (9, 5), (129, 2)], 7
    cache, context = sparse.paged(GPU, batch, width, 48, dtype, sparse.small_integers)
    tokens = len(context.lengths)
    q = sparse.small_integers(tokens, heads, width)
    weights = sparse.small_integers(tokens, heads)
    out = torch.full((tokens, 528), torch.nan).to(GPU.device)
    given = on_the_gpu(q.to(dtype), weights.to(dtype))
    attention_cuda.score(*given, cache, context, top_k, out)
    for token, row in enumerate(out.cpu()):
        keys = attention_reference.visible_rows(cache, context, token).cpu()
        scored = len(keys) * (len(keys) > top_k)
        expected = weights[token] @ (q[token] @ keys[:scored].T).relu()
        assert torch.equal(row[:scored], expected) and row[scored:].isnan().all()


def test_a_cache_of_the_other_dtype_is_left_to_triton():
    cache, context = sparse.paged(GPU, [(1, 1)], 576, 16, F16, sparse.small_integers)
    q = torch.ones(2, 1, 576).to(GPU.device, BF16)
    out = attention.attend(q[..., :512], q[..., 512:], cache, context, None, 1.0)
    assert torch.equal(out[0, 0], cache[0, 0, :512].to(BF16))


def test_selection_in_parts(monkeypatch):
    monkeypatch.setattr(select, "SCORE_BYTES", 4 * 4 * 48)
    sparse.check_selection(GPU, [(40, 8), (5, 1)], 4, 32, 8, 16, BF16)
    assert select.Select.kernels.last_choice is PREFILL


def test_a_cache_past_32_bits():
    blocks = 2**31 // (16 * 576) + 2
    cache = torch.empty(blocks, 16, 576, dtype=BF16, device=GPU.device)
    rows = sparse.small_integers(9, 576).to(cache)
    cache[-1, :9] = rows
    tables = on_the_gpu(*(torch.tensor(t).int() for t in ([0], [9], [[blocks - 1]])))
    context = sparse.Context(*tables, 9)
    q, out = (
        sparse.small_integers(1, 4, 576).to(cache),
        torch.zeros(1, 16).to(GPU.device),
    )
    attention_cuda.score(q[..., :128], q[:, 0, :4], cache[..., :128], context, 1, out)
    dots = q[0, :, :128].float() @ rows[:, :128].float().T
    assert torch.equal(out[0, :9], q[0, 0, :4].float() @ dots.relu())
    selected = context.lengths.new_full((1, 1), 7)
    mixed = attention.attend(q[..., :512], q[..., 512:], cache, context, selected, 1.0)
    assert torch.equal(mixed[0], rows[7, :512].expand(4, 512))


SQUARE = Shape.of("Q8_0", 32, 32)
CHECKED = {
    Matmul((SQUARE,)): KernelGroup.PREFILL_GEMM,
    MatmulByHead(2, SQUARE): KernelGroup.PREFILL_GEMM,
    Moe(SQUARE, SQUARE, SQUARE, experts=3, routes=2): KernelGroup.PREFILL_GEMM,
    Attend(1, 512, 64, 4, 16): KernelGroup.PREFILL_ATTENTION,
}


def check(operation):
    start_up.check.__wrapped__(operation, BF16, torch.device(GPU.device), (3,))


def spoil(monkeypatch, operation):
    fast = operation.kernels.cuda_prefill
    wrong = fast._replace(kernel=spoiled(fast.kernel))
    monkeypatch.setattr(operation.kernels, "cuda_prefill", wrong)


@pytest.mark.parametrize("operation", CHECKED, ids=lambda operation: operation.name)
def test_triton_takes_over_from_a_faulty_kernel(monkeypatch, operation):
    check(operation)
    assert not STATUS.disabled
    spoil(monkeypatch, operation)
    check(operation)
    assert list(STATUS.disabled) == [CHECKED[operation]]
    assert operation.kernels.last_choice is KernelSet.TRITON
    assert {(r.backend, r.is_fallback) for r in STATUS.get_records()} == {
        ("triton", True)
    }


def test_status_of_the_indexer_names_cuda_for_prompts():
    operation = select.Select(heads=4, width=64, top_k=4, block_size=16)
    start_up.check.__wrapped__(operation, BF16, torch.device(GPU.device), (40,))
    assert BackendRecord("select", "cuda", phase="prefill") in STATUS.get_records()


def test_triton_is_then_checked_wherever_it_takes_over(monkeypatch):
    dense, by_head, *_ = CHECKED
    monkeypatch.setattr(triton_launch, "matmul", spoiled(triton_launch.matmul))
    check(dense)
    spoil(monkeypatch, by_head)
    with pytest.raises(start_up.KernelMismatch, match=r"matmul \(.* wrong tokens"):
        check(by_head)
