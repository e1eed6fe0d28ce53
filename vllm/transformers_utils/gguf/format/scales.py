# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds blocks whose scales are NaN or infinite. A float is a block of one value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vllm.transformers_utils.gguf.format.header import Tensor
from vllm.utils.gguf_formats import FORMATS, Format

_CHUNK_BYTES = 32 << 20
# A scale is not finite if all these bits are set.
_MASKS: dict[str, np.unsignedinteger] = {
    "F32": np.uint32(0x7F80_0000),
    "BF16": np.uint16(0x7F80),
    "F8_E4M3": np.uint8(0x7F),
    "MXFP4": np.uint8(0xFF),
    # Its float16 is the top nibbles of four 16-bit numbers.
    "IQ1_M": np.uint32(0x7000_C000),
}
_FLOAT16_MASK = np.uint16(0x7C00)


def _scales(raw: np.ndarray, format: Format) -> tuple[list[np.ndarray], Any]:
    """Views of each of a block's scales as integers [blocks], and their mask.

    NVFP4 has none to check, since llama.cpp gives each byte a finite value.
    """
    mask = _MASKS.get(format.name, _FLOAT16_MASK)
    blocks = raw.reshape(-1, format.block_bytes).view(mask.dtype)
    if format.is_float or format.name == "MXFP4":
        return [blocks[:, 0]], mask
    if format.name == "IQ1_M":
        return [blocks[:, -1]], mask
    return [blocks[:, at // 2] for at in format.scales_at], mask


def all_finite(raw: np.ndarray, format: Format) -> bool:
    """`raw` is uint8, contiguous, and whole blocks. This is cheap enough for a load."""
    scales, mask = _scales(raw, format)
    return all((scale & mask).max(initial=0) != mask for scale in scales)


def _not_finite(raw: np.ndarray, format: Format) -> np.ndarray:
    """The numbers of the blocks that have a NaN or infinite scale."""
    scales, mask = _scales(raw, format)
    return np.flatnonzero(np.any([scale & mask == mask for scale in scales], axis=0))


def bad_blocks(tensor: Tensor, progress: Callable[[int], object]) -> tuple[int, int]:
    """How many blocks are bad, and the first one."""
    format = FORMATS[tensor.type]
    total, step = (
        tensor.nbytes // format.block_bytes,
        _CHUNK_BYTES // format.block_bytes,
    )
    count, first = 0, -1
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset)
        for start in range(0, total, step):
            data = file.read(min(step, total - start) * format.block_bytes)
            bad = _not_finite(np.frombuffer(data, np.uint8), format)
            if len(bad) and not count:
                first = start + int(bad[0])
            count += len(bad)
            progress(len(data))
    return count, first
