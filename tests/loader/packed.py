# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import torch

from tests.models import metadata_of, values_of
from vllm.kernels.gguf import ops
from vllm.kernels.gguf.panels import PackedWeight
from vllm.utils.gguf_formats import FORMATS


def unpacked(layer, with_spare=False):
    """The values of each of a layer's packed parameters, with stacks kept."""
    method, values = layer.quant_method, []
    for data, part in zip(method.parameters(layer), method.parts, strict=True):
        assert data.dtype == torch.uint8
        sizes = part.shape[1:] if with_spare else (len(part.rows), len(part.columns))
        shape, ids = (FORMATS[part.tensor.type], *sizes), torch.arange(sizes[0])
        matrices = [
            ops.lookup(ids, PackedWeight(matrix, *shape), torch.float32)
            for matrix in (data if data.ndim == 3 else [data])
        ]
        values.append(torch.stack(matrices).view(*data.shape[:-2], *shape[1:]).numpy())
    return values


def kv_b_halves(name, layer):
    """attn_k_b [heads, latent, nope] and attn_v_b [heads, value, latent]."""
    values = values_of(name)
    if (whole := values.get(f"blk.{layer}.attn_kv_b.weight")) is None:
        return [values[f"blk.{layer}.attn_{half}_b.weight"] for half in "kv"]
    keys = metadata_of(name)
    heads, value = (
        keys[f"deepseek2.attention.{key}"] for key in ("head_count", "value_length")
    )
    rows = whole.reshape(heads, -1, whole.shape[1])
    return rows[:, :-value].transpose(0, 2, 1), rows[:, -value:]
