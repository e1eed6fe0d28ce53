# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads one GGUF file's header, trusting none of its counts."""

import codecs
import contextlib
import itertools
import math
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.tensor_types import (
    CONTESTED,
    OTHER_QUANTIZATION,
    TYPES,
    foreign_names,
)

# GLM-5 has about 60 keys, 1,800 tensors, 320,000 merges and a header of 10 MB.
MAX_KEYS = 16_384
MAX_TENSORS = 65_536
MAX_NAME_BYTES = 1024
MAX_ARRAYS = 16_384
MAX_ARRAY_ITEMS = 2_000_000
MAX_HEADER_BYTES = 128 << 20
MAX_NESTING = 4

DOWNLOAD_AGAIN = "Download the file again"

_CODES = dict(enumerate(["B", "b", "H", "h", "I", "i", "f", "?"]))
_CODES |= {10: "Q", 11: "q", 12: "d"}
_SCALARS = {kind: np.dtype("<" + code) for kind, code in _CODES.items()}
_STRING, _ARRAY = 8, 9
_START = struct.Struct("<8xQQ")
_LENGTH = struct.Struct("<Q")
_KIND = struct.Struct("<I")
_KIND_AND_NUMBER = struct.Struct("<IQ")
_SHAPES = {rank: struct.Struct(f"<{rank}QIQ") for rank in range(1, 5)}

# A tensor's name, type, shape, and offset from the start of the data.
_Entry: TypeAlias = tuple[str, int, tuple[int, ...], int]


@dataclass(frozen=True)
class Tensor:
    name: str
    type: int
    shape: tuple[int, ...]
    """In numpy's order, the reverse of the file's."""
    path: str
    offset: int
    """From the start of the file."""
    matrix_stride: int = 0
    """For a part of a fused 3-D tensor, the bytes from one matrix to the next."""
    factors: "Tensor | None" = None
    """In a load plan, its `.scale`: a number that multiplies each of its matrices."""

    @property
    def type_name(self) -> str:
        return TYPES[self.type].name

    @property
    def block_values(self) -> int:
        return TYPES[self.type].block_values

    def bytes_of(self, values: int) -> int:
        _, block_values, block_bytes = TYPES[self.type]
        return values // block_values * block_bytes

    @property
    def nbytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))


class HeaderDigest(NamedTuple):
    size: int = 0
    checksum: int = 0

    def matches(self, path: str) -> bool:
        with opened(path) as file:
            return zlib.crc32(file.read(self.size)) == self.checksum


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: list[Tensor]
    digest: HeaderDigest = HeaderDigest()


class _Cursor:
    """Reads a header in order. Without `decodes`, it only checks the limits."""

    def __init__(self, path: Path, data: mmap.mmap, size: int, decodes: bool) -> None:
        self.path, self.data, self.size, self.decodes = path, data, size, decodes
        self.position = self.items = self.arrays = 0

    def broken(self, cause: str) -> GGUFError:
        return GGUFError(self.path, cause, DOWNLOAD_AGAIN)

    def advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            raise self.broken(f"its header claims more than {MAX_HEADER_BYTES} bytes")
        if self.position > len(self.data):
            raise self.broken("the file ends inside its header, so it was cut short")
        return start

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack_from(self.data, self.advance(layout.size))

    def within(self, count: int, what: str, limit: int) -> int:
        if count > limit:
            cause = f"its header claims {count} {what}, over the limit of {limit}"
            raise self.broken(cause)
        return count

    def name(self) -> str:
        (size,) = self.unpack(_LENGTH)
        start = self.advance(size)
        self.within(size, "bytes for a name", MAX_NAME_BYTES)
        return self.data[start : self.position].decode("utf-8", "replace")

    def strings(self, count: int) -> list[str]:
        """Nearly all of a header's time is spent in this loop."""
        data, end, decodes = self.data, self.position, self.decodes
        length_at, found = _LENGTH.unpack_from, []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(data, end)[0]
                if decodes:
                    found.append(data[start:end].decode("utf-8", "replace"))
        except (struct.error, OverflowError):
            end += 8  # the length is past the file's end; the next line reports it
        self.advance(end - self.position)
        return found

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            if depth == MAX_NESTING:
                raise self.broken(f"its header nests arrays more than {depth} deep")
            self.arrays = self.within(self.arrays + count, "arrays", MAX_ARRAYS)
            return [self.array(depth + 1) for _ in range(count)]
        if (dtype := _SCALARS.get(kind)) is None:
            raise self.broken(f"its header has a value of unknown type {kind}")
        start = self.advance(count * dtype.itemsize)
        if not self.decodes:
            return []
        values = np.frombuffer(self.data[start : self.position], dtype)
        if dtype == np.float32 and not depth:
            # Through the shortest decimal, 1e-5 stays 1e-5, as in the original config.
            return [float(str(value)) for value in values]
        return values.tolist()

    def array(self, depth: int) -> list[Any]:
        kind, count = self.unpack(_KIND_AND_NUMBER)
        self.items = self.within(self.items + count, "array items", MAX_ARRAY_ITEMS)
        return self.values(kind, count, depth)

    def tensor(self) -> _Entry:
        name, (rank,) = self.name(), self.unpack(_KIND)
        if rank not in _SHAPES:
            raise self.broken(f"tensor {name} claims {rank} dimensions")
        *sizes, kind, offset = self.unpack(_SHAPES[rank])
        return name, kind, tuple(reversed(sizes)), offset

    def walk(self) -> tuple[dict[str, Any], list[_Entry]]:
        tensor_count, key_count = self.unpack(_START)
        self.within(tensor_count, "tensors", MAX_TENSORS)
        metadata: dict[str, Any] = {}
        entries = []
        for _ in range(self.within(key_count, "keys", MAX_KEYS)):
            if (key := self.name()) in metadata:
                raise self.broken(f"its header has the key {key} twice")
            values = self.values(self.unpack(_KIND)[0], 1)
            if self.decodes:
                (metadata[key],) = values
        for _ in range(tensor_count):
            entry = self.tensor()
            if self.decodes:
                entries.append(entry)
        return metadata, entries


def _check_signature(path: Path, start: bytes) -> None:
    if not start:
        raise GGUFError(path, "the file is empty", DOWNLOAD_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise GGUFError(path, "this is a Git LFS pointer", "Run `git lfs pull`")
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        raise GGUFError(path, "this is an HTML page, not a model", DOWNLOAD_AGAIN)
    if not b"GGUF".startswith(start[:4]):
        raise GGUFError(path, "this is not a GGUF file", DOWNLOAD_AGAIN)
    if len(start) < 8:
        raise GGUFError(path, "the file was cut short", DOWNLOAD_AGAIN)
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise GGUFError(path, "the file is big-endian", "Use a little-endian one")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        cause = f"this is GGUF version {version}"
        raise GGUFError(path, cause, "Use a file of version 2 or 3")


def _check_type(tensor: Tensor, following: Tensor | None, alignment: int) -> None:
    if tensor.type not in TYPES:
        names = foreign_names(tensor.type)
        what = f"type {names}" if names else f"unknown type {tensor.type}"
        cause = f"tensor {tensor.name} has the {what}"
        raise GGUFError(tensor.path, cause, OTHER_QUANTIZATION)
    # Only its size tells a fork's type from llama.cpp's of the same number.
    if tensor.type in CONTESTED and following:
        room = following.offset - tensor.offset
        if not 0 <= room - tensor.nbytes < alignment:
            cause = (
                f"tensor {tensor.name} takes {room:,} bytes, and as {tensor.type_name} "
                f"it would take {tensor.nbytes:,}. So its type {tensor.type} may be "
                f"{foreign_names(tensor.type) or 'that of a fork'}"
            )
            raise GGUFError(tensor.path, cause, OTHER_QUANTIZATION)


def _check_extents(cursor: _Cursor, tensors: list[Tensor], alignment: int) -> None:
    end, previous, names = cursor.position, "the header", set()
    in_order = sorted(tensors, key=lambda tensor: tensor.offset)
    for tensor, following in itertools.zip_longest(in_order, in_order[1:]):
        if tensor.name in names:
            raise cursor.broken(f"the file has the tensor {tensor.name} twice")
        names.add(tensor.name)
        _check_type(tensor, following, alignment)
        if not all(tensor.shape):
            raise cursor.broken(f"tensor {tensor.name} has a dimension of size 0")
        if tensor.shape[-1] % tensor.block_values:
            raise cursor.broken(
                f"the rows of {tensor.name} are not whole {tensor.type_name} blocks"
            )
        if tensor.offset < end:
            raise cursor.broken(f"tensor {tensor.name} overlaps {previous}")
        if tensor.offset % alignment:
            cause = f"tensor {tensor.name} is not aligned to {alignment} bytes"
            raise cursor.broken(cause)
        end, previous = tensor.offset + tensor.nbytes, tensor.name
    if end > cursor.size:
        raise cursor.broken(
            f"the file was cut short: it has {cursor.size:,} of {end:,} bytes"
        )


def _parse(path: Path, data: mmap.mmap, size: int) -> Header:
    # A header that breaks a limit at its very end is refused before it takes memory.
    _Cursor(path, data, size, decodes=False).walk()
    cursor = _Cursor(path, data, size, decodes=True)
    metadata, entries = cursor.walk()
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.broken("its general.alignment is not a power of two")
    start = cursor.position + -cursor.position % alignment
    tensors = [
        Tensor(name=name, type=kind, shape=shape, path=str(path), offset=start + offset)
        for name, kind, shape, offset in entries
    ]
    _check_extents(cursor, tensors, alignment)
    digest = HeaderDigest(cursor.position, zlib.crc32(data[: cursor.position]))
    return Header(path, metadata, tensors, digest)


@contextlib.contextmanager
def opened(path: Path | str) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait
            raise GGUFError(path, "this is not a regular file", "Name the model's file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        cause = f"the file cannot be read ({error.strerror})"
        raise GGUFError(path, cause, "Check its path and permissions") from None


def read_header(path: Path) -> Header:
    with opened(path) as file:
        _check_signature(path, file.read(64))
        size = os.fstat(file.fileno()).st_size
        mapped = min(size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), mapped, access=mmap.ACCESS_READ) as data:
            return _parse(path, data, size)
