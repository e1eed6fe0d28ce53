# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bit for bit against llama.cpp, in the formats that it has gained last."""

import hashlib
import zlib

import pytest
import torch

from tests.kernels.test_operations import assert_rows_close, needs_gguf
from vllm.kernels.gguf import ops, reference
from vllm.kernels.gguf.panels import pack
from vllm.utils.gguf_formats import BY_NAME

ROWS, COLUMNS = 32, 384
# The `checksum` of what `dequantize_row_*` in ggml-quants.c makes of `blocks_of`, in
# the llama.cpp of llama-cpp-python 0.3.38.
LLAMA_CPP = {
    "NVFP4": 0x71029AF7,
    "Q1_0": 0x74777F8A,
    "Q2_0": 0x2FDC7BC0,
    "F8_E4M3": 0x5415FBAA,
}
each_format = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[needs_gguf] * BY_NAME[n].has_grid) for n in LLAMA_CPP],
)


def blocks_of(format):
    """Arbitrary bytes, among them each value of a one-byte scale or float."""
    size = ROWS * format.row_bytes(COLUMNS)
    data = bytearray(hashlib.shake_128(format.name.encode()).digest(size))
    blocks = torch.frombuffer(data, dtype=torch.uint8).view(-1, format.block_bytes)
    if format.scales_at:
        blocks[:, 1] &= 0xFB  # a finite float16, which may be subnormal
    else:
        first = blocks[:, :4][: 256 // min(4, format.block_bytes)]
        first.copy_(torch.arange(256).view(first.shape))
    return blocks.view(ROWS, -1)


def checksum(values):
    """All NaNs count as one, and so do both zeros."""
    return zlib.crc32((values.cpu().nan_to_num(nan=1e30) + 0.0).numpy().tobytes())


@each_format
def test_the_reference_is_llama_cpps(name):
    values = reference.dequantize(blocks_of(BY_NAME[name]), BY_NAME[name])
    assert checksum(values) == LLAMA_CPP[name]


@each_format
def test_each_kernel_set_decodes_llama_cpps_values(kernels, name):
    packed = pack(blocks_of(BY_NAME[name]).to(kernels.device), BY_NAME[name])
    rows = ops.lookup(torch.arange(ROWS, device=kernels.device), packed, torch.float32)
    assert checksum(rows) == LLAMA_CPP[name]


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_factor_applies_before_float16_could_overflow(kernels, tokens):
    """A converter stretches weights to their type's range, and the factor undoes it."""
    raw = torch.full((16, 256), 448.0).to(torch.float8_e4m3fn).view(torch.uint8)
    factor = torch.tensor([1 / 448], device=kernels.device)
    packed = pack(raw.to(kernels.device), BY_NAME["F8_E4M3"]).with_factors(factor)
    x = torch.ones((tokens, 256), dtype=torch.float16, device=kernels.device)
    assert_rows_close(ops.matmul(x, [packed]), torch.full((tokens, 16), 256.0), 0)
