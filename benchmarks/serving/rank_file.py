# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes a GGUF file with random weights at the shapes of a GLM-5 TP=8 rank."""

import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from tools.check import make_glm5
from vllm.kernels.common.model_shape import GLM_5_RANK


def make_rank_preset(num_layers: int) -> make_glm5.Preset:
    return dataclasses.replace(
        make_glm5.PRESETS["full"],
        heads=GLM_5_RANK.heads,
        dense_width=GLM_5_RANK.mlp_width,
        expert_width=GLM_5_RANK.expert_width,
        vocab=GLM_5_RANK.vocabulary,
        layers=num_layers,
        dense_layers=min(GLM_5_RANK.dense_layers, num_layers - 1),
        mtp_layers=0,
    )


def count_weight_bytes(preset: make_glm5.Preset) -> int:
    tensors = make_glm5.model_tensors(preset)
    return sum(make_glm5.byte_size(shape, ggml_type) for _, shape, ggml_type in tensors)


def _draw_tensor(
    role: str, shape: tuple[int, ...], ggml_type: gguf.GGMLQuantizationType, seed: int
) -> np.ndarray:
    rng = np.random.default_rng([seed, *role.encode()])
    values = make_glm5.random_weights(rng, role, shape, ggml_type)
    if role == "attn_kv_a_norm.weight":
        # At 1.0, attention averages the tokens, and they all route to the same experts.
        values *= 0.1
    return values.reshape(-1).view(np.uint8)


def _copy_to_file(path: Path, offset: int, data: np.ndarray) -> None:
    # Threads can fill mappings in parallel. write(2) would hold the file's inode lock.
    np.memmap(path, np.uint8, "r+", offset, data.shape)[:] = data


def write_rank_file(path: Path, preset: make_glm5.Preset) -> None:
    """All layers get the same random weights, except for their routers."""
    make_glm5.write(path, preset)  # the header, and a hole for the tensor data
    tensors = list(make_glm5.model_tensors(preset))
    padded_sizes = [
        gguf.GGUFWriter.ggml_pad(
            make_glm5.byte_size(shape, ggml_type), gguf.GGUF_DEFAULT_ALIGNMENT
        )
        for _, shape, ggml_type in tensors
    ]
    offset = path.stat().st_size - sum(padded_sizes)
    draw_tensor = functools.cache(_draw_tensor)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        copies = []
        for index, (name, shape, ggml_type) in enumerate(tensors):
            role = name.split(".", 2)[2] if name.startswith("blk.") else name
            seed = index if role == "ffn_gate_inp.weight" else 0
            data = draw_tensor(role, shape, ggml_type, seed)
            copies.append(pool.submit(_copy_to_file, path, offset, data))
            offset += padded_sizes[index]
        for copy in copies:
            copy.result()
