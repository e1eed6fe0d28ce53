# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A layer's packed parameters: one for each tensor, so each keeps its own format."""

import math
from typing import Any

import torch

from vllm.config import get_current_vllm_config
from vllm.kernels.common.operation import Operation
from vllm.kernels.gguf.cpu import prefer_huge_pages
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import Shape
from vllm.kernels.gguf.self_check import check_packed
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf.planning.plan import Assignment, check_shape
from vllm.transformers_utils.gguf.planning.sharding import Part
from vllm.utils.gguf_formats import FORMATS


class PackedMethod:
    """What the methods share. The loader fills `parameters` from `parts`."""

    assignment: Assignment
    parts: list[Part]
    is_duplicate = False
    """Whether a dequantized parameter is loaded from the same assignment too."""

    def check_shapes(self, needed: list[tuple[int, ...]]) -> None:
        """The plan follows the file, but `--hf-overrides` can change the model."""
        remedy = "Drop the overrides of its sizes"
        for tensor, shape in zip(self.assignment.tensors, needed, strict=True):
            check_shape(tensor, shape, remedy, self.assignment.target)

    def allocate(self, layer: torch.nn.Module, parts: list[Part]) -> None:
        self.parts = parts
        self.names = [f"qweight_{index}" for index in range(len(parts))]
        self.formats = [part.tensor.type for part in parts]
        self.rows = [part.shape[1] for part in parts]
        # The dummy loader leaves bytes alone, and stray ones could be NaN scales.
        is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        create = torch.zeros if is_dummy else torch.empty
        for name, part in zip(self.names, parts, strict=True):
            data = create(part.packed_shape, dtype=torch.uint8)
            if current_platform.is_cpu():
                prefer_huge_pages(data)
            layer.register_parameter(
                name, torch.nn.Parameter(data, requires_grad=False)
            )
        self.has_factors = any(part.tensor.factors for part in parts)
        factors = None
        if self.has_factors:
            ones = torch.ones(len(parts), parts[0].shape[0], dtype=torch.float32)
            factors = torch.nn.Parameter(ones, requires_grad=False)
        layer.register_parameter("weight_factors", factors)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Our loader has checked the layer's kernels by now. The dummy one has not."""
        if current_platform.is_cuda():
            dtype = get_current_vllm_config().model_config.dtype
            self.check_kernels(dtype, torch.device(current_platform.device_type))

    def check_kernels(self, dtype: torch.dtype, device: torch.device) -> None:
        """The start-up check. Layers of the same shapes are checked once."""
        most = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        for operation in self.get_operations():
            check_packed(operation, dtype, device, self.most_tokens(most))

    def get_operations(self) -> list[Operation]:
        if not all(math.prod(part.packed_shape) for part in self.parts):
            return []  # this rank has no shard of the layer
        shapes = tuple(
            Shape(FORMATS[part.tensor.type], *part.shape[1:]) for part in self.parts
        )
        return self.operations(shapes)

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        """Each one that the method calls, given the shapes of its parameters."""
        raise NotImplementedError

    def most_tokens(self, in_a_batch: int) -> int:
        """The most that one of those calls needs to be checked with."""
        return in_a_batch

    def parameters(self, layer: torch.nn.Module) -> list[torch.Tensor]:
        return [getattr(layer, name) for name in self.names]

    def factors(self, layer: Any) -> torch.Tensor | None:
        """float32 [parts, matrices], if the file has any."""
        return layer.weight_factors

    def weights(self, layer: torch.nn.Module) -> list[PackedWeight]:
        """The parameters, as kernels take them."""
        factors = self.factors(layer)
        return [
            PackedWeight(data, FORMATS[part.tensor.type], *part.shape[1:]).with_factors(
                None if factors is None else factors[index]
            )
            for index, (data, part) in enumerate(
                zip(self.parameters(layer), self.parts, strict=True)
            )
        ]
