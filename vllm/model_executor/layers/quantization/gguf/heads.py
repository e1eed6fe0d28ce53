# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`attn_k_b` and `attn_v_b` as packed parameters: a small matrix for each head."""

from typing import Any

import torch
from torch import nn

from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from vllm.kernels.common.operation import Operation
from vllm.kernels.gguf import ops
from vllm.kernels.gguf.floats import float_format
from vllm.kernels.gguf.operations.matmul_by_head import MatmulByHead
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import Shape
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
from vllm.transformers_utils.gguf.configs.rules import Storage
from vllm.transformers_utils.gguf.planning.plan import Assignment
from vllm.transformers_utils.gguf.planning.sharding import Part, halves_of, parts_of
from vllm.utils.gguf_formats import FORMATS
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op


def _by_head(
    x: torch.Tensor, weight: torch.Tensor, format: int, rows: int
) -> torch.Tensor:
    return ops.matmul_by_head(
        x, PackedWeight(weight, FORMATS[format], rows, x.shape[2])
    )


def _by_head_fake(
    x: torch.Tensor, weight: torch.Tensor, format: int, rows: int
) -> torch.Tensor:
    return x.new_empty((*x.shape[:2], rows))


direct_register_custom_op("gguf_matmul_by_head", _by_head, fake_impl=_by_head_fake)
_matmul_by_head = eager_bypass_custom_op("gguf_matmul_by_head", _by_head)


class GGUFHeadsMethod(PackedMethod, QuantizeMethodBase):
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.whole: Part | None = None
        """The rank's rows of `attn_kv_b`, if the file has that and not its halves."""

    def create_weights(self, layer: nn.Module, config: Any) -> None:
        heads, latent = config.num_attention_heads, config.kv_lora_rank
        nope, value = config.qk_nope_head_dim, config.v_head_dim
        rank = get_tensor_model_parallel_rank()
        parts = parts_of(self.assignment, rank, get_tensor_model_parallel_world_size())
        if self.assignment.storage == Storage.JOINED_KV_B:
            self.check_shapes([(heads, latent, nope), (heads, value, latent)])
        else:
            self.check_shapes([(heads * (nope + value), latent)])
            (self.whole,) = parts
            dtype = torch.get_default_dtype()
            parts = halves_of(self.whole, nope, value, float_format(dtype))
        self.allocate(layer, parts)

    def apply(self, layer: nn.Module, x: torch.Tensor, half: int) -> torch.Tensor:
        weight = self.parameters(layer)[half]
        return _matmul_by_head(x, weight, self.formats[half], self.rows[half])

    def operations(self, shapes: tuple[Shape, ...]) -> list[Operation]:
        heads = self.parts[0].shape[0]
        return [MatmulByHead(heads, shape) for shape in shapes]


class PackedHeads(nn.Module):
    """What `kv_b_proj` is to attention that stays in the latent's space."""

    def __init__(self, assignment: Assignment, config: Any) -> None:
        super().__init__()
        self.quant_method = GGUFHeadsMethod(assignment)
        self.quant_method.create_weights(self, config)

    def to_latent(self, q_nope: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, nope] to [tokens, heads, latent], by `attn_k_b`."""
        return self.quant_method.apply(self, q_nope, half=0)

    def to_values(self, mixed: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, latent] to [tokens, heads, value], by `attn_v_b`."""
        return self.quant_method.apply(self, mixed, half=1)
