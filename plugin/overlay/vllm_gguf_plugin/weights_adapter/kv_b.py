# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rebuilds MLA's ``kv_b_proj`` from the two halves that llama.cpp stores."""

from collections.abc import Iterator

import gguf
import torch

Halves = tuple[gguf.ReaderTensor, gguf.ReaderTensor]

_WHOLE = "attn_kv_b.weight"


def find_halves(gguf_files: list[str], name_map: dict[str, str]) -> dict[str, Halves]:
    """The halves of each ``kv_b_proj.weight`` that no file holds whole."""
    wanted = [name for name in name_map if name.endswith(f".{_WHOLE}")]
    if not wanted:
        return {}
    tensors = {
        tensor.name: tensor
        for gguf_file in gguf_files
        for tensor in gguf.GGUFReader(gguf_file).tensors
    }
    found = {}
    for name in wanted:
        layer = name.removesuffix(_WHOLE)
        k, v = f"{layer}attn_k_b.weight", f"{layer}attn_v_b.weight"
        if name in tensors or (k not in tensors and v not in tensors):
            continue
        if k not in tensors or v not in tensors:
            raise ValueError(
                f"{gguf_files[0]} has only one of {k} and {v}. "
                "Check that all its shards are present."
            )
        found[name_map[name]] = tensors[k], tensors[v]
    return found


def join_halves(halves: dict[str, Halves]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each head's key rows, then its value rows, as the checkpoint had them."""
    for name, pair in halves.items():
        # k is [heads, latent, key width] and v is [heads, value width, latent].
        k, v = (torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in pair)
        yield name, torch.cat([k.transpose(1, 2), v], dim=1).flatten(0, 1)
