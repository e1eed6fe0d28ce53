# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A GGUF model can read its own files again, but takes no other checkpoint."""

from torch import nn

from vllm.transformers_utils.gguf import GGUFError


def refuse_other_weights(model: nn.Module) -> None:
    """Upstream calls this before an update changes anything."""
    # That module imports this package.
    from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod

    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod):
            raise GGUFError(
                method.assignment.tensors[0].path,
                "its packed weights cannot be replaced from another checkpoint, so "
                "they were kept",
                "Call reload_weights without arguments to read this file again, or "
                "start an engine on the other one",
            )
