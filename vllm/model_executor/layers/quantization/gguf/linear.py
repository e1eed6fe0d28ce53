# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Linear layers, embeddings and the output head over packed weights."""

from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from vllm.kernels.common.operation import Operation
from vllm.kernels.gguf.operations.lookup import Lookup
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.samples import Shape
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    QKVParallelLinear,
)
from vllm.model_executor.layers.quantization.gguf import custom_ops
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.transformers_utils.gguf.configs.rules import Split
from vllm.transformers_utils.gguf.planning.plan import Assignment
from vllm.transformers_utils.gguf.planning.sharding import (
    covering_blocks,
    padded_size,
    parts_of,
    share,
)

logger = init_logger(__name__)

Layer: TypeAlias = LinearBase | VocabParallelEmbedding
# More logits would fill gigabytes, and take no other tile.
_MOST_LOGITS = 1024


class GGUFLinearMethod(PackedMethod, LinearMethodBase):
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.input_padding = (0, 0)

    def create_weights(
        self,
        layer: Layer,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.dtype = params_dtype
        rank, size = layer.tp_rank, layer.tp_size
        shapes = [(rows, input_size) for rows in self._full_rows(layer)]
        self.check_shapes([self._unpadded(shape, size) for shape in shapes])
        # A sequence-parallel layer is whole on every rank, and says so by its size.
        self.allocate(layer, parts_of(self.assignment, rank, size))
        assert self.rows == output_partition_sizes
        if self.assignment.split == Split.COLUMNS:
            mine = share(input_size, rank, size)
            held = covering_blocks(mine, self.parts[0].tensor)
            self.input_padding = (mine.start - held.start, held.stop - mine.stop)
        if any(self.input_padding):
            logger.warning_once(
                "Tensor parallel size %d cuts blocks of some weights. Ranks hold the "
                "whole blocks and pad their inputs with zeros: exact, but slower.",
                size,
            )

    def _unpadded(self, shape: tuple[int, int], size: int) -> tuple[int, ...]:
        """The file's shape, if `shape` is what `size` ranks pad that to."""
        stored = self.assignment.tensors[0].shape
        padded, axis = list(stored), int(self.assignment.split == Split.COLUMNS)
        padded[axis] = padded_size(self.assignment, stored[axis], size)
        return stored if shape == tuple(padded) else shape

    def _full_rows(self, layer: Layer) -> list[int]:
        if isinstance(layer, QKVParallelLinear):  # its sizes count each copy of a head
            keys = layer.total_num_kv_heads * layer.head_size
            return [layer.output_sizes[0], keys, keys]
        return getattr(layer, "output_sizes", [layer.output_size])

    def apply(
        self, layer: Layer, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.ndim != 2:
            return self.apply(layer, x.flatten(0, -2), bias).unflatten(0, x.shape[:-1])
        if any(self.input_padding):
            x = F.pad(x, self.input_padding)
        out = custom_ops.direct_matmul(
            x, self.parameters(layer), self.formats, self.rows, layer.weight_factors
        )
        return out if bias is None else out + bias

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        return [Matmul(shapes, self.has_factors)]


class GGUFEmbeddingMethod(GGUFLinearMethod):
    def _full_rows(self, layer: Layer) -> list[int]:
        return [layer.num_embeddings]

    def tie_weights(self, layer: Layer, embed_tokens: Layer) -> Layer:
        """The plan gives both layers one tensor, and the loader gives them one copy."""
        return layer

    def embedding(self, layer: Layer, ids: torch.Tensor) -> torch.Tensor:
        (weight,), shape = self.parameters(layer), [self.rows[0], layer.embedding_dim]
        rows = custom_ops.lookup(
            ids.flatten(), weight, self.formats[0], shape, self.dtype
        )
        return rows.view(*ids.shape, layer.embedding_dim)

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        return [Matmul(shapes, self.has_factors), Lookup(shapes[0])]

    def most_tokens(self, in_a_batch: int) -> int:
        return min(in_a_batch, _MOST_LOGITS)
