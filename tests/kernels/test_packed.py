# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The edge cases of matmul, lookup and experts. test_operations.py has the others."""

import pytest
import torch

from tests.kernels.test_operations import assert_rows_close, needs_gguf
from tests.kernels.test_sparse_mla import far_apart
from vllm.kernels.common.operation import ROUNDING
from vllm.kernels.gguf import ops, reference, triton_launch
from vllm.kernels.gguf.panels import pack
from vllm.kernels.gguf.samples import exact_values, odd_width
from vllm.utils.gguf_formats import BY_NAME

every_format = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[needs_gguf] * f.has_grid) for n, f in BY_NAME.items()],
)


def weight(kernels, name, *shape):
    """A packed weight, and its values."""
    format = BY_NAME[name]
    raw = reference.random_blocks(format, *shape)
    return pack(raw.to(kernels.device), format), reference.dequantize(raw, format)


def exact_inputs(tokens, columns):
    """In pieces, so that the chunks of a long row differ in scale too."""
    return exact_values((tokens, -(-columns // 256), 256)).flatten(1)[:, :columns]


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("tokens", [0, 2, 9, 40, 131])
def test_fused_weights_of_mixed_formats(kernels, dtype, tokens):
    shapes = {"Q4_K": 150, "Q8_0": 5, "BF16": 16, "Q6_K": 33}
    packed, values = zip(
        *(weight(kernels, n, rows, 256) for n, rows in shapes.items()), strict=True
    )
    x = exact_inputs(tokens, 256)
    strided = torch.cat([x, x], 1).to(kernels.device, dtype)[:, 256:]
    out = ops.matmul(strided, packed)
    assert out.dtype == dtype
    assert_rows_close(out, x @ torch.cat(values).T, ROUNDING[dtype])


@pytest.mark.parametrize("name", ["Q8_0", "BF16"])
@pytest.mark.parametrize("tokens", [3, 7])
@pytest.mark.parametrize("skipped", [0, 5, 64])
def test_each_head_of_a_wider_query_has_its_own_matrix(kernels, name, tokens, skipped):
    packed, values = weight(kernels, name, 3, 37, odd_width(name))
    x = exact_inputs(3 * tokens, packed.columns).unflatten(0, (tokens, 3))
    wider = torch.nn.functional.pad(x, (0, skipped), value=torch.nan).to(kernels.device)
    out = ops.matmul_by_head(wider[..., : packed.columns], packed)
    expected = torch.einsum("thc,hrc->thr", x, values)
    assert_rows_close(out.flatten(0, 1), expected.flatten(0, 1), 1e-5)


def test_long_rows_take_several_steps(kernels):
    packed, values = weight(kernels, "Q5_K", 40, 9 * 256)
    x = exact_inputs(1, packed.columns)
    assert_rows_close(ops.matmul(x.to(kernels.device), [packed]), x @ values.T, 1e-5)


@every_format
@pytest.mark.parametrize("sign", [1, -1])
def test_largest_products_do_not_saturate(kernels, name, sign):
    format = BY_NAME[name]
    if format.is_float:
        raw = reference.random_blocks(format, 2, 256)
    else:
        raw = torch.full(
            (2, format.row_bytes(256)), 0x7F if name == "Q8_0" else 0xFF
        ).byte()
        blocks = raw.view(-1, format.block_bytes)
        reference.set_scales(blocks, format, torch.full((len(blocks), 2), 2**-10))
    x = torch.full((1, 256), float(sign))
    out = ops.matmul(x.to(kernels.device), [pack(raw.to(kernels.device), format)])
    assert_rows_close(out, x @ reference.dequantize(raw, format).T, 1e-5)


def test_ordinary_inputs_lose_no_more_than_rounding(kernels):
    packed, values = weight(kernels, "Q4_K", 64, 512)
    x = torch.randn(6, 512)
    x[2] = 0
    out = ops.matmul(x.to(kernels.device), [packed])
    rounded = reference.round_to_int8(x) if kernels.int8_inputs else x
    assert_rows_close(out, rounded @ values.T, 1e-4)
    assert_rows_close(out, x @ values.T, 1e-2)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_visibly(kernels, poison):
    packed, _ = weight(kernels, "Q8_0", 16, 64)
    x = torch.randn(2, 64)
    x[1, 40] = poison
    finite = ops.matmul(x.to(kernels.device), [packed]).isfinite().cpu()
    assert finite[0].all() and not finite[1].any()


def test_an_input_of_the_wrong_width_is_refused(kernels):
    packed, _ = weight(kernels, "Q8_0", 16, 64)
    with pytest.raises(ValueError, match="32 columns"):
        ops.matmul(torch.ones(1, 32, device=kernels.device), [packed])


def check_moe(kernels, names, tokens, experts, dtype=torch.float32):
    hidden = max(odd_width(name) for name in names[:2])
    width = {1: 40, 32: 96, 256: 256}[BY_NAME[names[2]].block_values]
    if any(BY_NAME[name].block_values == 256 for name in names[:2]):
        hidden = 256
    shapes = [(width, hidden), (width, hidden), (45, width)]
    pairs = [
        weight(kernels, n, experts, *shape)
        for n, shape in zip(names, shapes, strict=True)
    ]
    packed, values = zip(*pairs, strict=True)
    x, scales = exact_inputs(tokens, hidden), torch.rand(tokens, 3)
    ids = torch.rand(tokens, experts).argsort()[:, :3]
    ids[::2, 1] = -1
    ids[1:2] = -1

    device = kernels.device
    out = ops.moe(x.to(device, dtype), *packed, ids.to(device), scales.to(device))
    rounds = kernels.int8_inputs and not BY_NAME[names[2]].is_float
    expected = reference.moe(x, *values, ids, scales, rounds_hidden=rounds)
    # A hidden value on a tie may round the other way, by 1/127 of its chunk's largest.
    assert_rows_close(out, expected, 3 * ROUNDING[dtype] + (3e-3 if rounds else 0))


def test_a_batch_beyond_the_scratch_goes_in_parts(kernels, monkeypatch):
    monkeypatch.setattr(triton_launch, "SCRATCH_BYTES", 9 * 3 * (96 + 45) * 4)
    check_moe(kernels, ["Q8_0"] * 3, 8 + 8 + 3, experts=4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "names, tokens, experts",
    [
        (["Q4_K", "Q5_K", "Q5_0"], 1, 11),
        (["Q8_0", "F16", "Q6_K"], 6, 11),
        (["BF16", "Q4_1", "F32"], 50, 5),
        (["Q4_0", "Q4_0", "Q8_0"], 350, 4),
    ],
)
def test_moe_of_mixed_formats(kernels, names, tokens, experts, dtype):
    check_moe(kernels, names, tokens, experts, dtype)


def at_the_end(packed, count):
    """A stack whose last matrix is this one. Untouched pages take no host memory."""
    stack = packed.data.new_empty((count, *packed.data.shape))
    stack[-1] = packed.data
    return packed._replace(data=stack)


@pytest.mark.parametrize("tokens", [2, 9])
def test_offsets_past_32_bits(kernels, tokens):
    packed, values = weight(kernels, "Q8_0", 32, 32)
    x = exact_inputs(tokens, 32)
    out = ops.matmul(far_apart(x.to(kernels.device, torch.bfloat16)), [packed])
    assert_rows_close(out, x @ values.T, ROUNDING[torch.bfloat16])

    # Kernels count in words, so the stack takes over 8 GiB.
    count = 2**33 // packed.data.numel() + 2
    table = at_the_end(packed, count)._replace(rows=32 * count)
    table = table._replace(data=table.data.flatten(0, 1))
    ids = torch.tensor([32 * count - 1], device=kernels.device)
    assert torch.equal(ops.lookup(ids, table, torch.float32).cpu(), values[-1:])
