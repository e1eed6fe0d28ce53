# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`TopKRelay`, over the helpers that `deepseek_v2.py` now calls itself."""

from collections.abc import Callable
from typing import Any

import torch

from vllm.model_executor.models.utils import compute_skip_topk_layers, copy_pp_buffers
from vllm.sequence import IntermediateTensors

_KEY = "topk_indices"


class TopKRelay:
    """Hands the last top-k to a pipeline stage whose first layer reuses it."""

    def __init__(self, model: Any = None) -> None:
        self.incoming: torch.Tensor | None = None
        self.outgoing: torch.Tensor | None = None
        if (buffer := getattr(model, "relayed_buffers", {}).get(_KEY)) is not None:
            reusing = compute_skip_topk_layers(model.config)
            self.incoming = buffer if model.start_layer in reusing else None
            self.outgoing = buffer if model.end_layer in reusing else None

    def extend(
        self, make_empty: Callable[..., IntermediateTensors]
    ) -> Callable[..., IntermediateTensors]:
        """Adds the indices to the tensors that this stage expects."""
        if (buffer := self.incoming) is None:
            return make_empty

        def with_indices(
            batch_size: int, *args: Any, **kwargs: Any
        ) -> IntermediateTensors:
            tensors = make_empty(batch_size, *args, **kwargs)
            tensors[_KEY] = buffer.new_full((batch_size, buffer.shape[1]), -1)
            return tensors

        return with_indices

    def receive(self, tensors: IntermediateTensors | None) -> None:
        if self.incoming is not None and tensors is not None:
            copy_pp_buffers(tensors, {_KEY: self.incoming})

    def send(self, output: Any) -> Any:
        if self.outgoing is not None:
            output[_KEY] = self.outgoing[: len(output["hidden_states"])].clone()
        return output
