# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a rank's part of a GGUF tensor into a parameter, a few megabytes at a time.

No file stays mapped, so its pages never add to the process's own memory.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vllm.kernels.gguf import reference
from vllm.kernels.gguf.floats import float_dtype, pack_floats
from vllm.kernels.gguf.panels import pack_into
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.configs.rules import Storage
from vllm.transformers_utils.gguf.format.header import DOWNLOAD_AGAIN
from vllm.transformers_utils.gguf.format.scales import all_finite
from vllm.transformers_utils.gguf.planning.sharding import Part, whole
from vllm.utils.gguf_formats import FORMATS, PANEL_ROWS

_CHUNK_BYTES = 8 << 20


class Step(NamedTuple):
    """A piece of the load that depends on no other."""

    run: Callable[[], None]
    nbytes: int
    position: tuple[str, int]
    """The file and the offset, to put steps in the disk's order."""


def _offset(part: Part, matrix: int, row: int) -> int:
    tensor = part.tensor
    *_, rows, columns = (1, *tensor.shape)
    stride = tensor.matrix_stride or tensor.bytes_of(rows * columns)
    return tensor.offset + matrix * stride + tensor.bytes_of(row * columns)


def _read_whole(file: BinaryIO, offset: int, shape: tuple[int, int]) -> np.ndarray:
    raw = np.empty(shape, np.uint8)
    file.seek(offset)
    if file.readinto(raw.data) != raw.size:  # type: ignore[attr-defined]
        raise EOFError
    return raw


def _read_columns(
    file: BinaryIO, offset: int, shape: tuple[int, int], columns: slice
) -> np.ndarray:
    """Ranks share these pages, and each copies only its own bytes out of them."""
    size = shape[0] * shape[1]
    if os.fstat(file.fileno()).st_size < offset + size:
        raise EOFError
    os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
    return np.array(np.memmap(file, np.uint8, "r", offset, shape)[:, columns])


def read_rows(part: Part, matrix: int, rows: range) -> torch.Tensor:
    """uint8 [rows, bytes]: the part's columns of some rows, in the model's order."""
    if not (run := part.interleaved_rows):
        return _read_stored(part, matrix, rows)
    first, stop = rows.start - rows.start % run, rows.stop + -rows.stop % run
    pairs = _read_stored(part, matrix, range(first, stop)).unflatten(
        0, (-1, run // 2, 2)
    )
    return pairs.transpose(1, 2).flatten(0, 2)[rows.start - first : rows.stop - first]


def _read_stored(part: Part, matrix: int, rows: range) -> torch.Tensor:
    tensor, offset = part.tensor, _offset(part, matrix, rows.start)
    shape = (len(rows), tensor.bytes_of(tensor.shape[-1]))
    try:
        with open(tensor.path, "rb") as file:
            if len(part.columns) == tensor.shape[-1]:
                raw = _read_whole(file, offset, shape)
            else:
                ends = map(tensor.bytes_of, (part.columns.start, part.columns.stop))
                raw = _read_columns(file, offset, shape, slice(*ends))
    except EOFError:
        cause = f"the file ends inside tensor {tensor.name}"
        raise GGUFError(tensor.path, cause, DOWNLOAD_AGAIN) from None
    except OSError as error:
        cause = f"tensor {tensor.name} cannot be read ({error.strerror})"
        raise GGUFError(tensor.path, cause, "Check the file and its disk") from None
    if not all_finite(raw, format := FORMATS[tensor.type]):
        what = "values" if format.is_float else "scales"
        cause = f"tensor {tensor.name} has NaN or infinite {what}"
        remedy = f"{DOWNLOAD_AGAIN}. If that changes nothing, use another quantization"
        raise GGUFError(tensor.path, cause, remedy)
    return torch.from_numpy(raw)


def _factors(part: Part) -> torch.Tensor:
    """float32 [matrices]: what each is multiplied by."""
    if (tensor := part.tensor.factors) is None:
        return torch.ones(part.shape[0], dtype=torch.float32, device="cpu")
    stored = dequantize(Part(tensor, *whole(tensor)))[0, 0, list(part.matrices)]
    return F.pad(stored, (0, part.spare_matrices), value=1)


def _fill_factors(factors: torch.Tensor, parts: list[Part]) -> None:
    factors.copy_(torch.stack([_factors(part) for part in parts]))


def factors_step(factors: torch.Tensor, parts: list[Part]) -> Step:
    """Fills float32 [parts, matrices], for weights that stay packed."""
    run = functools.partial(_fill_factors, factors, parts)
    return Step(run, 0, (parts[0].tensor.path, parts[0].tensor.offset))


def dequantize(part: Part) -> torch.Tensor:
    """float32 [matrices, rows, columns], with their factors and their spare zeros."""
    format = FORMATS[part.tensor.type]
    values = torch.zeros(part.shape, dtype=torch.float32, device="cpu")
    for place, matrix in enumerate(part.matrices if part.rows else ()):
        stored = reference.dequantize(read_rows(part, matrix, part.rows), format)
        values[place, : len(part.rows), : len(part.columns)] = stored
    return values.mul_(_factors(part)[:, None, None])


def _fill_dense(parameter: torch.Tensor, parts: list[Part], storage: Storage) -> None:
    if storage == Storage.JOINED_KV_B:
        keys, values = (dequantize(part).to(parameter) for part in parts)
        weight = torch.cat([keys.transpose(1, 2), values], dim=1).flatten(0, 1)
    else:
        weight = torch.cat([dequantize(part)[0] for part in parts])
    first = parts[0].tensor
    if parameter.ndim == 1:
        weight = weight.flatten()
    if weight.shape != parameter.shape:
        cause = (
            f"tensor {first.name} gives the shape {list(weight.shape)}, but its "
            f"parameter has {list(parameter.shape)}"
        )
        raise GGUFError(first.path, cause, "Drop the overrides of its sizes")
    parameter.copy_(weight)


def dense_step(parameter: torch.Tensor, parts: list[Part], storage: Storage) -> Step:
    nbytes = sum(part.tensor.bytes_of(part.values) for part in parts)
    position = parts[0].tensor.path, parts[0].tensor.offset
    return Step(
        functools.partial(_fill_dense, parameter, parts, storage), nbytes, position
    )


def _fill_halves(
    parameters: list[torch.Tensor], halves: list[Part], kv_b: Part
) -> None:
    rows = dequantize(kv_b).view(len(halves[0].matrices), -1, len(kv_b.columns))
    keys, values = rows.split([len(halves[0].columns), len(halves[1].rows)], dim=1)
    dtype = float_dtype(FORMATS[halves[0].tensor.type])
    for parameter, half in zip(parameters, (keys.mT, values), strict=True):
        parameter.copy_(pack_floats(half.to(parameter.device, dtype)).data)


def halves_step(parameters: list[torch.Tensor], halves: list[Part], kv_b: Part) -> Step:
    """Fills packed `attn_k_b` and `attn_v_b` from a file that has only `attn_kv_b`."""
    run = functools.partial(_fill_halves, parameters, halves, kv_b)
    tensor = kv_b.tensor
    return Step(run, tensor.bytes_of(kv_b.values), (tensor.path, tensor.offset))


def _fill_spare(panels: torch.Tensor) -> None:
    """In every format, a block of zero bytes decodes to zeros."""
    panels.zero_()


def _fill_panels(panels: torch.Tensor, part: Part, matrix: int, rows: range) -> None:
    if rows and part.columns:
        pack_into(panels, read_rows(part, matrix, rows), FORMATS[part.tensor.type])
    else:
        _fill_spare(panels)


def _prefer_huge_pages(parameter: torch.Tensor) -> None:
    """Faulting in small pages would take longer than reading the disk. Only a hint."""
    start = parameter.data_ptr() + -parameter.data_ptr() % mmap.PAGESIZE
    size = max(0, parameter.nbytes - mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
    )


def packed_steps(parameter: torch.Tensor, part: Part) -> Iterator[Step]:
    if not parameter.numel():
        return
    if parameter.is_cpu:
        _prefer_huge_pages(parameter)
    tensor = part.tensor
    step = max(1, _CHUNK_BYTES // tensor.bytes_of(PANEL_ROWS * tensor.shape[-1]))
    stack = parameter if parameter.ndim == 3 else parameter[None]
    stack, spare = stack.split([len(part.matrices), part.spare_matrices])
    if part.spare_matrices:
        position = tensor.path, tensor.offset
        yield Step(functools.partial(_fill_spare, spare), 0, position)
    for matrix, panels in zip(part.matrices, stack, strict=True):
        for first in range(0, len(panels), step):
            rows = part.rows[first * PANEL_ROWS : (first + step) * PANEL_ROWS]
            chunk = panels[first : first + step]
            yield Step(
                functools.partial(_fill_panels, chunk, part, matrix, rows),
                tensor.bytes_of(len(rows) * len(part.columns)),
                (tensor.path, _offset(part, matrix, rows.start)),
            )
