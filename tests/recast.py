# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A whole model in one type, with the companions that a converter writes beside it."""

import numpy as np
import torch

from tests.models import write
from vllm.kernels.gguf import reference
from vllm.utils.gguf_formats import BY_NAME

NEWEST = ("NVFP4", "Q1_0", "Q2_0", "F8_E4M3")
_NEVER_SCALED = ("token_embd", "attn_k_b", "attn_v_b")


def recast(tensors, name):
    """New, random matrices of a type. Returns what to write, and every true value.

    Each matrix that may have a factor is stored 16 to 64 times too large.
    """
    format, stored, values = BY_NAME[name], {}, dict(tensors)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for key, tensor in tensors.items():
            stem, shape = key.removesuffix(".weight"), tensor.shape
            if tensor.ndim < 2 or shape[-1] % format.block_values or "gate_inp" in key:
                stored[key] = tensor
                continue
            is_scaled = not stem.endswith(_NEVER_SCALED)
            raw = _blocks(format, shape, 32 if is_scaled else 1)
            # The gguf package cannot derive the shape of a type that it lacks.
            stored[key] = raw.numpy(), format.id, shape
            values[key] = reference.dequantize(raw, format).numpy()
            if is_scaled:
                factors = (2 ** (2 * torch.rand(shape[:-2] or 1) - 6)).numpy()
                stored[f"{stem}.scale"], stored[f"{stem}.input_scale"] = (
                    factors,
                    factors,
                )
                values[key] *= factors.reshape(*shape[:-2], 1, 1)
    return stored, values


def _blocks(format, shape, gain):
    """Rows whose length is about `gain`."""
    if format.is_float:
        values = torch.randn(shape) * gain * shape[-1] ** -0.5
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    raw = reference.random_blocks(format, *shape)
    blocks = raw.view(-1, format.block_bytes)
    scales = 0.5 + torch.rand(len(blocks), 4)
    reference.set_scales(blocks, format, scales)
    length = reference.dequantize(raw, format).norm(dim=-1).mean()
    reference.set_scales(blocks, format, scales * gain / length)
    return raw


def write_recast(path, metadata, tensors, name):
    """Returns the true values of what it wrote."""
    stored, values = recast({k: np.asarray(t) for k, t in tensors.items()}, name)
    write(path, metadata, stored)
    return values
