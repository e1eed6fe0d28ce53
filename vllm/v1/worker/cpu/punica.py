# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""LoRA's products on a CPU: one float32 matmul for each run of tokens with one adapter.

Upstream's copy a matrix for every token, which takes gigabytes in a prefill.
"""

from typing import Any

import torch

from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op


def _add_products(
    y: torch.Tensor,
    x: torch.Tensor,
    stacked: torch.Tensor,
    slots: torch.Tensor,
    offset: int,
    scale: float,
) -> None:
    """From column `offset` on, row t of y gains `scale * stacked[slots[t], 0] @ x[t]`.

    A slot of -1 means no adapter.
    """
    runs, lengths = slots[: len(x)].unique_consecutive(return_counts=True)
    columns, stop = slice(offset, offset + stacked.shape[2]), 0
    for slot, length in zip(runs.tolist(), lengths.tolist(), strict=True):
        rows = slice(stop, stop := stop + length)
        if slot >= 0:
            product = x[rows].float() @ stacked[slot, 0].float().T
            y[rows, columns].add_(product, alpha=scale)


direct_register_custom_op(
    "cpu_lora_products",
    _add_products,
    mutates_args=["y"],
    fake_impl=lambda *arguments, **options: None,
)
_products = eager_bypass_custom_op("cpu_lora_products", _add_products)


class CpuOnlyPunica(PunicaWrapperCPU):
    def _apply_shrink(
        self, y: torch.Tensor, x: torch.Tensor, w_t_all: torch.Tensor, scale: float
    ) -> None:
        _products(y, x, w_t_all, self._token_lora_indices, 0, scale)

    def _apply_expand(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        w_t_all: torch.Tensor,
        y_offset: int,
        y_slice_size: int,
        add_inputs: bool = True,
    ) -> None:
        assert add_inputs, "Only a GPU's second stream starts from nothing"
        _products(y, x, w_t_all, self._token_lora_indices, y_offset, 1.0)

    def add_lora_embedding(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        add_inputs: bool = True,
        **unused: Any,
    ) -> None:
        self._apply_expand(y, x, lora_b_stacked, 0, y.shape[1], add_inputs)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        scale: float,
        **unused: Any,
    ) -> None:
        shrunk = torch.zeros(len(x), lora_a_stacked.shape[2], dtype=torch.float32)
        _products(shrunk, x, lora_a_stacked, self.sampler_indices, 0, scale)
        _products(y, shrunk, lora_b_stacked, self.sampler_indices, 0, 1.0)
