# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plain, slow versions of the kernels' work, and random blocks to try them on.

These read blocks as a file has them, byte by byte, and share nothing with the kernels.
The formats with a grid are left to the `gguf` package.
"""

import numpy as np
import torch
import torch.nn.functional as F

from vllm.utils.gguf_formats import Format

_FLOATS = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """For each run of bytes: their lowest `bits` bits, then their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1).astype(np.float32)


def _six_bit_pairs(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low = _fields(data[:, 8:], 4, 4).reshape(-1, 2, 4)
    first = data[:, :8].reshape(-1, 2, 4)
    pairs = np.concatenate([first & 63, low + 16 * (first >> 6)], axis=2)
    return pairs[:, 0].repeat(32, 1), pairs[:, 1].repeat(32, 1)


def _trits(data: np.ndarray, count: int) -> np.ndarray:
    """The bytes' first base-3 digits as fractions of 256, then their second, ..."""
    return np.hstack([data.astype(int) * 3 ** (n + 1) // 256 % 3 for n in range(count)])


def _values(format: Format, b: np.ndarray) -> np.ndarray:
    name = format.name
    if format.has_grid:
        import gguf

        return gguf.dequantize(b, gguf.GGMLQuantizationType(format.id))
    d, *rest = (
        b[:, at : at + 2].view(np.float16).astype(np.float32) for at in format.scales_at
    )
    if name == "Q8_0":
        return d * b[:, 2:].view(np.int8)
    if name == "Q1_0":
        return d * (2 * _fields(b[:, 2:], 1, 1) - 1)
    if name == "Q2_0":
        return d * (_fields(b[:, 2:], 2, 1) - 1)
    if name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1"):
        q, zero = _fields(b[:, -16:], 4, 16), 8
        if name.startswith("Q5"):
            q, zero = q + 16 * _fields(b[:, -20:-16], 1, 1), 16
        return d * q + rest[0] if rest else d * (q - zero)
    if name == "TQ1_0":
        runs = _trits(b[:, :32], 5), _trits(b[:, 32:48], 5), _trits(b[:, 48:52], 4)
        return d * (np.hstack(runs) - 1).astype(np.float32)
    if name == "TQ2_0":
        return d * (_fields(b[:, :64], 2, 32) - 1)
    if name == "Q2_K":
        scale, minimum = np.split(_fields(b[:, :16], 4, 16).repeat(16, 1), 2, axis=1)
        return d * scale * _fields(b[:, 16:80], 2, 32) - rest[0] * minimum
    if name == "Q3_K":
        scale = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
        q = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
        return d * scale.repeat(16, 1) * q
    if name == "Q6_K":
        q = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
        return d * b[:, 192:208].view(np.int8).repeat(16, 1) * q
    scale, minimum = _six_bit_pairs(b[:, 4:16])
    q = _fields(b[:, -128:], 4, 32)
    if name == "Q5_K":
        q += 16 * _fields(b[:, 16:48], 1, 32)
    return d * scale * q - rest[0] * minimum


def dequantize(raw: torch.Tensor, format: Format) -> torch.Tensor:
    """uint8 [..., bytes] to float32 [..., columns], on the CPU."""
    raw = raw.cpu().contiguous()
    if format.is_float:
        return raw.view(_FLOATS[format.name]).float()
    values = _values(format, raw.numpy().reshape(-1, format.block_bytes))
    return torch.from_numpy(values).view(*raw.shape[:-1], -1)


def set_scales(blocks: torch.Tensor, format: Format, scales: torch.Tensor) -> None:
    """Gives uint8 [blocks, bytes] the scales [blocks, scales in a block]."""
    if format.name == "MXFP4":
        blocks[:, 0] = (scales[:, 0].abs().log2().round() + 128).clamp(1, 254).byte()
    elif format.name == "NVFP4":  # four to a block, so fewer are repeated
        halved = scales.repeat(1, 4)[:, :4].abs()  # its grid holds twice the values
        blocks[:, :4] = (2 * halved).to(torch.float8_e4m3fn).view(torch.uint8)
    elif format.name == "IQ1_M":
        halves = scales[:, :1].half().view(torch.int16)
        nibbles = (halves >> torch.tensor([0, 4, 8, 12])).byte() << 4
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles
    else:
        places = [at // 2 for at in format.scales_at]
        blocks.view(torch.float16)[:, places] = scales[:, : len(places)].half()


def random_blocks(format: Format, *shape: int) -> torch.Tensor:
    """Rows of `shape[-1]` values, of about unit length. Any quant can occur."""
    *leading, columns = shape
    if format.is_float:
        return (
            (torch.randn(shape) * columns**-0.5)
            .to(_FLOATS[format.name])
            .view(torch.uint8)
        )
    count = int(np.prod(shape)) // format.block_values
    blocks = torch.randint(0, 256, (count, format.block_bytes), dtype=torch.uint8)
    per_block = 4 if format.name == "NVFP4" else len(format.scales_at) or 1
    scales = torch.randn(count, per_block).half().float()
    set_scales(blocks, format, scales)
    size = dequantize(blocks[:64], format).square().mean().sqrt()
    set_scales(blocks, format, scales / (size * columns**0.5))
    return blocks.view(*leading, format.row_bytes(columns))


def round_to_int8(x: torch.Tensor) -> torch.Tensor:
    """As the C++ and CUDA kernels round their input: 32 values to a scale."""
    chunks = x.unflatten(-1, (-1, 32))
    scale = chunks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((chunks / scale).round() * scale).flatten(-2)


def decode_q8(
    tiles: torch.Tensor, num_columns: int, head_dim: int | None = None
) -> torch.Tensor:
    """The values of a tensor of csrc/cuda/activations.h's Q8Tile.

    `tiles` is uint8 [num_steps, num_tiles, bytes]. Returns [num_rows, num_columns].
    """
    # [step, tile, pair, token, t, chunk in pair, word t or t + 4, byte]
    quants = tiles[..., :2048].view(torch.int8).unflatten(2, (4, 8, 4, 2, 2, 4))
    quants = quants.permute(1, 3, 0, 2, 5, 6, 4, 7).flatten(0, 1).flatten(1)
    scales = tiles[..., 2048:2304].view(torch.float32).unflatten(2, (8, 8))
    scales = scales.permute(1, 2, 0, 3).flatten(0, 1).flatten(1)
    values = quants * scales.repeat_interleave(32, dim=1)
    head_dim = head_dim or num_columns
    return values.unflatten(1, (num_columns // head_dim, -1))[..., :head_dim].flatten(1)


def moe(
    x: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    scales: torch.Tensor,
    rounds_hidden: bool = False,
    hidden_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    out = torch.zeros(len(x), down.shape[1])
    for expert in range(len(gate)):
        hidden = F.silu(x @ gate[expert].T) * (x @ up[expert].T)
        hidden = round_to_int8(hidden) if rounds_hidden else hidden
        hidden = hidden.to(hidden_dtype).float()
        out += (scales * (ids == expert)).sum(1, keepdim=True) * (
            hidden @ down[expert].T
        )
    return out
