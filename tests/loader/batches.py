# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Batches for a model that has no engine around it."""

from unittest import mock

import torch

from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder


def batch_of(starts, lengths, table, device="cpu"):
    starts, lengths = (torch.tensor(t, dtype=torch.int32) for t in (starts, lengths))
    tokens = int(starts[-1])
    return CommonAttentionMetadata(
        starts.to(device),
        starts,
        lengths.to(device),
        len(lengths),
        tokens,
        int(starts.diff().max()),
        int(lengths.max()),
        table.to(device),
        torch.arange(tokens, device=device),
    )


@torch.no_grad()
def prefill(config, model, tokens):
    """The hidden states of one prompt, on empty caches."""
    layers, blocks = config.compilation_config.static_forward_context, -(-tokens // 16)
    for layer in layers.values():
        if hasattr(layer, "kv_cache"):
            spec = layer.get_kv_cache_config(config).spec
            layer.kv_cache = torch.zeros(blocks, 16, spec.head_size, dtype=spec.dtype)
    batch = batch_of([0, tokens], [tokens], torch.arange(blocks).int()[None])
    metadata = TokenContextBuilder(mock.Mock(), [], config, "cpu").build(0, batch)
    slots = dict.fromkeys(layers, batch.slot_mapping)
    with set_forward_context(
        dict.fromkeys(layers, metadata), config, slot_mapping=slots
    ):
        return model(torch.arange(tokens) * 7 % 600, torch.arange(tokens))
