# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A chain of CUDA launches for one batch, with the buffers that pass between them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from vllm.kernels.common import cuda_library, native, tuning
from vllm.kernels.gguf import cuda_structs as c
from vllm.kernels.gguf.panels import PackedWeight, describe
from vllm.utils.gguf_formats import PANEL_ROWS

T = TypeVar("T")

Weight: TypeAlias = PackedWeight | torch.Tensor
"""A tensor is an unpacked matrix [rows, columns], contiguous, in the input's dtype."""

# Up to here, two batches of 8 tokens are less work than one of 32.
_MAX_SMALL_BATCH_TOKENS = 16
# Every plan has so many counters, besides those that it asks for.
_MIN_COUNTERS = 2048
# What memory delivers during an all-reduce. More would delay the next kernel's reads.
_MAX_PREFETCH_BYTES = 24 << 20

L2_PREFETCH_NEXT = "l2_prefetch_next"
"""A tuned setting, off by default: a block prefetches the next one's weights."""


class Launch(NamedTuple):
    name: str
    params: ctypes.Structure
    num_blocks: int
    num_threads: int
    shared_bytes: int = 0

    def run(self, device: torch.device) -> None:
        cuda_library.launch(*self[:4], device, self.shared_bytes)


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def is_quantized(weight: Weight) -> bool:
    return isinstance(weight, PackedWeight) and not weight.format.is_float


def rows_of(weight: Weight) -> int:
    return weight.rows if isinstance(weight, PackedWeight) else len(weight)


def packed(weight: Weight) -> native.Packed:
    if isinstance(weight, PackedWeight):
        return describe([weight])[0]
    return native.Packed(
        data=weight.data_ptr(),
        format=c.UNPACKED,
        count=1,
        rows=len(weight),
        columns=weight.shape[1],
        panel_bytes=PANEL_ROWS * weight.shape[1] * weight.element_size(),
    )


def array(tensor: torch.Tensor | None) -> native.Array:
    """A vector becomes a matrix of one row."""
    if tensor is None:
        return native.Array()
    return native.array(tensor[None] if tensor.ndim == 1 else tensor)


def address(tensor: torch.Tensor | None, dtype: torch.dtype) -> ctypes.c_void_p | None:
    return None if tensor is None else native.pointer(tensor, dtype)


class Plan:
    """Starts with `cuda_gemm.add_norm`, whose kernel sets all counters to zero."""

    def __init__(self, x: torch.Tensor, more_counters: int = 0) -> None:
        """`x` is [num_tokens, hidden_size], and gives the dtype and the device."""
        self.tokens, self.dtype, self.device = len(x), x.dtype, x.device
        self.hidden_size = x.shape[1]
        self.multiprocessors = tuning.multiprocessors(x.device)
        is_small = self.tokens <= _MAX_SMALL_BATCH_TOKENS
        self.batch = c.TILE_TOKENS * (1 if is_small else 4)
        """The tokens that a thread block of a dense GEMM takes."""
        self.launches: list[Launch] = []
        self.quantized: list[torch.Tensor] = []
        """Each int8 input of a GEMM: uint8 [num_steps, num_tiles, Q8_TILE_BYTES]."""
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._held: list[torch.Tensor] = []
        self._counters = self.empty(_MIN_COUNTERS + more_counters, dtype=torch.int32)

    def add(
        self,
        name: str,
        params: Any,
        num_blocks: int,
        num_threads: int,
        shared_bytes: int = 0,
    ) -> None:
        launch = Launch(name, params, num_blocks, num_threads, shared_bytes)
        self.launches.append(launch)

    def then(self, callback: Callable[[], None]) -> None:
        """Adds other work, such as a collective, before the next launch."""
        self._callbacks[len(self.launches)] = callback

    def run(self) -> None:
        for index, launch in enumerate(self.launches):
            if callback := self._callbacks.get(index):
                callback()
            launch.run(self.device)

    def choose(self, name: str, options: Sequence[T], default: T, shape: str = "") -> T:
        """A tuned setting. It covers the batch sizes that round up to one power of 2.

        `shape` tells launches apart that have the same `name` and hidden size.
        """
        max_tokens = 1 << (self.tokens - 1).bit_length()
        shape = f"{shape}, " if shape else ""
        case = f"{name}: {shape}hidden {self.hidden_size}, {max_tokens} tokens"
        return tuning.choose(self.device, case, options, default)

    def hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps its memory until the launches have been queued."""
        self._held.append(tensor)
        return tensor

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        return self.hold(torch.empty(shape, dtype=dtype, device=self.device))

    def scratch(self, count: int, dtype: torch.dtype = torch.float32) -> int:
        return self.empty(count, dtype=dtype).data_ptr()

    def counters(self, count: int) -> int:
        """The address of `count` int32 that start at zero."""
        norm: Any = self.launches[0].params
        first, norm.counters = norm.num_counters, self._counters.data_ptr()
        norm.num_counters += count
        assert norm.num_counters <= len(self._counters)
        return self._counters.data_ptr() + 4 * first

    def aligned(self, x: torch.Tensor) -> torch.Tensor:
        return self.hold(cuda_library.aligned(x))

    def activations(
        self,
        num_columns: int,
        consumers: Sequence[Weight],
        num_rows: int | None = None,
        *,
        head_dim: int | None = None,
        has_norm: bool = False,
    ) -> Any:
        """Allocates an input of the `consumers`, in the forms that they need.

        `head_dim` is for a consumer that is batched by head. `has_norm` is for an
        RMSNorm between the producer and the consumers.
        """
        num_rows = self.tokens if num_rows is None else num_rows
        head_dim = head_dim or num_columns
        buffer = c.Activations(
            num_chunks=num_columns // c.CHUNK, chunks_per_head=head_dim // c.CHUNK
        )
        if has_norm or any(map(is_quantized, consumers)):
            num_batches = divide_up(num_rows, self.batch)
            buffer.num_tiles = num_batches * self.batch // c.TILE_TOKENS
            steps_per_head = divide_up(buffer.chunks_per_head, c.STEP_CHUNKS)
            num_steps = num_columns // head_dim * steps_per_head
            shape = num_steps, buffer.num_tiles, c.Q8_TILE_BYTES
            self.quantized.append(self.empty(*shape, dtype=torch.uint8))
            buffer.quantized = self.quantized[-1].data_ptr()
        if not all(map(is_quantized, consumers)):
            buffer.unquantized = array(self.empty(num_rows, num_columns))
        return buffer

    def ahead(self, weights: Sequence[Weight]) -> Any:
        """The ranges that a kernel prefetches into L2. Empty if that is disabled."""
        ranges, remaining_bytes = c.PrefetchRanges(), _MAX_PREFETCH_BYTES
        if not weights:
            return ranges
        if not self.choose(L2_PREFETCH_NEXT, (False, True), False, "fused"):
            return ranges
        for index, weight in enumerate(weights[: c.MAX_PREFETCH_RANGES]):
            ranges.data[index] = weight.data.data_ptr()
            ranges.bytes[index] = min(weight.data.nbytes, remaining_bytes)
            remaining_bytes -= ranges.bytes[index]
        return ranges
