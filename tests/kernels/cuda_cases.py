# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The CUDA kernels against the reference. test_cuda.py runs these in a process."""

import ctypes
import os

import pytest
import torch

from tests.kernels.conftest import Kernels
from tests.kernels.test_definitions import blocks_of, each_format
from tests.kernels.test_operations import (
    assert_rows_close,
    check_case,
    each_of,
    formats_in,
    needs_gguf,
)
from tests.kernels.test_packed import (
    at_the_end,
    exact_inputs,
    weight,
)
from tests.kernels.test_sparse_mla import far_apart
from vllm.kernels.common import cuda_library, dispatch, kernel_set, tuning
from vllm.kernels.common import self_check as common_check
from vllm.kernels.common.backend_status import STATUS, BackendRecord, KernelGroup
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.operation import ROUNDING, Case, all_cases
from vllm.kernels.common.self_check import KernelMismatch
from vllm.kernels.gguf import (
    cuda,
    cuda_gemm,
    ops,
    reference,
    self_check,
    triton_launch,
)
from vllm.kernels.gguf import panels as layout
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import odd_width
from vllm.utils.gguf_formats import BY_NAME

EMULATED = os.getenv("EMULATED_CUDA")
GPU = Kernels("cpu" if EMULATED else "cuda", int8_inputs=True)
WITH_CUDA = {"matmul": Matmul.kernels, "moe": Moe.kernels}
every_quantized_format = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_gguf] * format.has_grid)
        for name, format in BY_NAME.items()
        if not format.is_float
    ],
)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.delenv(kernel_set.SETTING, raising=False)
    STATUS.clear()
    common_check._served_by.clear()
    monkeypatch.setattr(self_check, "check", common_check.check.__wrapped__)
    if EMULATED:
        monkeypatch.setattr(cuda_library, "library", lambda: ctypes.CDLL(EMULATED))
        monkeypatch.setattr(cuda_library, "stream_of", lambda device: 0)
        for module in (dispatch, layout, kernel_set):
            monkeypatch.setattr(module, "uses_triton", lambda device: True)
    yield
    STATUS.clear()


def for_cuda(cases, kinds=(Matmul, Moe), most_tokens=8):
    """The CUDA kernels take tokens of 16 bits, and few weights of floats.

    Those are F8_E4M3 in whole chunks, which the cases with factors have.
    """
    for operation, batches, dtype in cases:
        has_floats = any(format.is_float for format in formats_in(operation))
        has_factors = getattr(operation, "has_factors", False)
        if isinstance(operation, kinds) and (has_factors or not has_floats):
            dtype = torch.bfloat16 if dtype == torch.float32 else dtype
            yield Case(operation, tuple(n for n in batches if n <= most_tokens), dtype)


@each_of(for_cuda(all_cases()))
def test_the_kernel_gives_the_references_result(case):
    check_case(case, GPU.device, KernelSet.CUDA)


def matmul(x, weights, dtype=torch.bfloat16):
    """Into float32, so that no rounding of the result hides a fault."""
    out = torch.full((len(x), sum(w.rows for w in weights)), torch.nan).to(GPU.device)
    cuda.matmul(x.to(GPU.device, dtype), weights, out)
    return out


@every_quantized_format
@pytest.mark.parametrize(
    "tokens, dtype", [(1, torch.bfloat16), (11, torch.float16), (19, torch.bfloat16)]
)
def test_matvec(name, tokens, dtype):
    packed, values = weight(GPU, name, 37, odd_width(name))
    x = exact_inputs(tokens, packed.columns)
    assert_rows_close(matmul(x, [packed], dtype), x @ values.T, 1e-5)


@each_format
def test_matvec_reads_llama_cpps_values(name):
    """An input of 127 in one column rounds to itself, and picks that column."""
    format, columns = BY_NAME[name], 128
    raw = blocks_of(format).view(-1, format.row_bytes(columns))[:64]
    values = reference.dequantize(raw, format)
    x = 127 * torch.eye(columns)
    out = matmul(x, [layout.pack(raw.to(GPU.device), format)]).cpu()
    torch.testing.assert_close(out, x @ values.T, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("warps", [8, 16])
@pytest.mark.parametrize(
    "name, columns", [("Q8_0", 131 * 32), ("Q4_K", 9 * 256), ("F8_E4M3", 131 * 32)]
)
def test_long_rows_with_each_block_size(warps, name, columns):
    packed, values = weight(GPU, name, 19, columns)
    for tokens in (1, 8, 33):
        x = exact_inputs(tokens, columns)
        with tuning.trying({"gemm_warps": warps}):
            assert_rows_close(matmul(x, [packed]), x @ values.T, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 2, 8, 32])
def test_fused_weights_and_a_misaligned_input(monkeypatch, dtype, tokens):
    monkeypatch.delattr(triton_launch, "matmul")
    shapes = {"Q4_K": 50, "Q8_0": 5, "Q2_K": 16, "Q6_K": 33, "Q5_1": 1}
    packed, values = zip(*(weight(GPU, *s, 256) for s in shapes.items()), strict=True)
    x = exact_inputs(tokens, 256)
    strided = torch.cat([x[:, :3], x], 1).to(GPU.device, dtype)[:, 3:]
    out = ops.matmul(strided, packed)
    assert_rows_close(out, x @ torch.cat(values).T, ROUNDING[dtype])


def test_ordinary_inputs_lose_no_more_than_rounding():
    packed, values = weight(GPU, "Q4_K", 64, 512)
    x = torch.randn(6, 512).half().float()
    x[2] = 0
    out = matmul(x, [packed], torch.float16)
    assert_rows_close(out, reference.round_to_int8(x) @ values.T, 2e-3)
    assert_rows_close(out, x @ values.T, 1e-2)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_visibly(poison):
    x = torch.randn(2, 64)
    x[1, 40] = poison
    finite = matmul(x, [weight(GPU, "Q8_0", 16, 64)[0]]).isfinite().cpu()
    assert finite[0].all() and not finite[1].any()


def check_moe(names, tokens, hidden, width, top_k, experts):
    shapes = [(width, hidden), (width, hidden), (45, width)]
    pairs = [weight(GPU, n, experts, *s) for n, s in zip(names, shapes, strict=True)]
    packed, values = zip(*pairs, strict=True)
    x, scales = exact_inputs(tokens, hidden), torch.rand(tokens, top_k)
    ids = torch.randint(experts, (tokens, top_k), dtype=torch.int32)
    ids[::2, 1], ids[1:2], ids[2:3, 0] = -1, -1, experts
    out = torch.full((tokens, 45), torch.nan).to(GPU.device)
    inputs = (t.to(GPU.device) for t in (ids, scales))
    cuda.moe(x.to(GPU.device, torch.bfloat16), *packed, *inputs, out)
    expected = reference.moe(x, *values, ids, scales, rounds_hidden=True)
    # A hidden value on a tie may round the other way, by 1/127 of its chunk's largest.
    assert_rows_close(out, expected, 3e-3)


@every_quantized_format
def test_moe(name):
    width = 96 if BY_NAME[name].block_values == 32 else 256
    check_moe([name] * 3, 3, odd_width(name), width, top_k=3, experts=2)


@pytest.mark.parametrize("num_sms, num_rows, tokens", [(3, 1000, 2), (2, 200, 40)])
def test_gemm_with_few_sms_takes_several_waves(monkeypatch, num_sms, num_rows, tokens):
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: num_sms)
    packed, values = weight(GPU, "Q8_0", num_rows, 41 * 32)
    x = exact_inputs(tokens, packed.columns)
    assert_rows_close(matmul(x, [packed]), x @ values.T, 1e-5)


def test_moe_with_over_32_groups_per_warp_matches_reference(monkeypatch):
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 1)
    with tuning.trying({"moe_down_warps": 3}):
        check_moe(["Q8_0"] * 3, 40, 64, 32, top_k=3, experts=70)


@pytest.mark.parametrize("warps, slices", [(8, 1), (16, 2), (16, 8)])
@pytest.mark.parametrize("tokens", [1, 8])
def test_moe_of_mixed_formats_with_each_block_size(warps, slices, tokens):
    with tuning.trying({"moe_gate_up_warps": warps, "moe_gate_up_slices": slices}):
        check_moe(["Q4_K", "Q5_K", "Q5_0"], tokens, 9 * 256, 32, top_k=41, experts=5)


def test_offsets_past_32_bits():
    packed, values = weight(GPU, "Q8_0", 32, 32)
    x = exact_inputs(2, 32)
    far, out = (far_apart(t.to(GPU.device, torch.bfloat16)) for t in (x, 0 * x))
    cuda.matmul(far, [packed], out)
    assert_rows_close(out, x @ values.T, ROUNDING[torch.bfloat16])


def test_moe_with_an_expert_beyond_4_gib_matches_reference():
    (gate, gate_values), (down, down_values) = (
        weight(GPU, "Q8_0", *size) for size in ((32, 1 << 18), (32, 32))
    )
    num_experts = 2**32 // gate.data.numel() + 2
    gate, down = at_the_end(gate, num_experts), at_the_end(down, num_experts)
    x, scales = exact_inputs(1, gate.columns), torch.ones(1, 1)
    ids = torch.full((1, 1), num_experts - 1, dtype=torch.int32)
    out = torch.full((1, 32), torch.nan).to(GPU.device)
    inputs = (t.to(GPU.device) for t in (ids, scales))
    cuda.moe(x.to(GPU.device, torch.bfloat16), gate, gate, down, *inputs, out)
    values = gate_values[None], gate_values[None], down_values[None]
    assert_rows_close(out, reference.moe(x, *values, 0 * ids, scales, True), 3e-3)


def test_describe_names_cuda():
    assert "CUDA" in ops.describe(torch.device(GPU.device))


def test_a_weight_of_floats_is_refused():
    with pytest.raises(cuda.LaunchError, match="invalid argument"):
        matmul(torch.ones(1, 32), [weight(GPU, "F16", 16, 32)[0]])


@pytest.mark.skipif(not os.getenv("OVERRUN"), reason="the sanitizer ends the process")
def test_a_weight_that_is_too_short():
    """So large that its guard zone is longer than a panel, whatever lies beyond."""
    packed, _ = weight(GPU, "Q8_0", 4096, 64)
    matmul(torch.ones(1, 64), [packed._replace(rows=4097)])


def start_up():
    """The start-up check of a dense layer, of experts and of an embedding."""
    shape = self_check.Shape(BY_NAME["Q8_0"], 64, 64)
    where = torch.bfloat16, torch.device(GPU.device)
    self_check.check_matmul((shape, shape._replace(rows=5)), *where)
    self_check.check_moe((shape,) * 3, 4, 2, *where)
    self_check.check_lookup(shape, *where)


def spoiled(kernel):
    """The kernel gets one value of its last token wrong."""

    def run(*arguments):
        kernel(*arguments)
        *_, out = (argument for argument in arguments if argument is not None)
        out[-1, ..., 3] += out[-1].abs().max()

    return run


def spoil_cuda(monkeypatch, name):
    fast = WITH_CUDA[name].cuda
    monkeypatch.setattr(
        WITH_CUDA[name], "cuda", fast._replace(kernel=spoiled(fast.kernel))
    )


def test_self_test_with_valid_kernels_reports_cuda():
    state = torch.get_rng_state()
    start_up()
    assert not STATUS.disabled and torch.equal(torch.get_rng_state(), state)
    assert STATUS.get_records() == [
        BackendRecord("lookup", "triton"),
        BackendRecord("matmul", "cuda", phase="decode"),
        BackendRecord("matmul", "cuda", phase="prefill"),
        BackendRecord("moe", "cuda", phase="decode"),
        BackendRecord("moe", "cuda", phase="prefill"),
    ]


@pytest.mark.parametrize("fault", ["matmul", "moe", "launch"])
def test_self_test_with_faulty_cuda_kernel_reports_triton(monkeypatch, fault):
    monkeypatch.setattr(self_check, "TOKENS", (1, 3))
    if fault == "launch":
        monkeypatch.setattr(cuda_gemm, "NORM_THREADS", 2048)
    else:
        spoil_cuda(monkeypatch, fault)
    start_up()
    assert list(STATUS.disabled) == [KernelGroup.DECODE_GEMM]
    reason = STATUS.disabled[KernelGroup.DECODE_GEMM]
    assert ("did not start" if fault == "launch" else f"CUDA's {fault} (") in reason
    assert STATUS.get_records()[1:] == [
        BackendRecord(operator, "triton", reason, True, "decode")
        for operator in ("matmul", "moe")
    ]


@pytest.mark.parametrize(
    "cause, reason, is_fallback",
    [
        ("setting", "VLLM_GGUF_KERNELS is triton", False),
        ("library", "this build has no CUDA kernels", True),
        ("tuner", "unsupported by CUDA, or tuned to Triton", False),
    ],
)
def test_status_without_cuda_names_the_cause(monkeypatch, cause, reason, is_fallback):
    monkeypatch.setattr(self_check, "TOKENS", (1,))
    if cause == "setting":
        monkeypatch.setenv(kernel_set.SETTING, "triton")
    elif cause == "library":
        monkeypatch.setattr(cuda_library, "library", lambda: None)
    else:
        monkeypatch.setattr(cuda_library, "beats_triton", lambda *_: False)
    start_up()
    _, matmul, moe = STATUS.get_records()
    for record in (matmul, moe):
        assert (record.backend, record.is_fallback) == ("triton", is_fallback)
        assert record.reason.startswith(reason)


@pytest.mark.parametrize("name", ["matmul", "moe", "lookup"])
def test_the_start_ends_if_triton_disagrees_too(monkeypatch, name):
    monkeypatch.setattr(self_check, "TOKENS", (1,))
    if name in WITH_CUDA:
        spoil_cuda(monkeypatch, name)
    monkeypatch.setattr(triton_launch, name, spoiled(getattr(triton_launch, name)))
    with pytest.raises(KernelMismatch, match="Q8_0 64x64.* would give wrong tokens"):
        start_up()
