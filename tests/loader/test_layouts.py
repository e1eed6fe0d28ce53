# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The same model, written in other ways, loads to the same parameters."""

import struct

import numpy as np
import pytest
import torch
from gguf import GGUFValueType

from tests.models import (
    FIXTURES,
    metadata_of,
    path_of,
    raw_tensors,
    rewrite,
    values_of,
    write_shards,
)
from vllm.transformers_utils.gguf.planning.plan import SECOND_LAYOUT
from vllm.transformers_utils.gguf.resolve import resolve


def merged(folder):
    keys = {"split.no": 0, "split.count": 0, "split.tensors.count": 94}
    return rewrite("glm5", folder / "m-00001-of-00003.gguf", keys)


def merged_with_its_keys(folder):
    keys = {"split.no": 0, "split.count": 3, "split.tensors.count": 94}
    return rewrite("glm5", folder / "m.gguf", keys)


def first_shard_without_tensors(folder):
    return write_shards(folder, "m", metadata_of("glm5"), [{}, raw_tensors("glm5")])[0]


def a_shard_for_each_layer(folder):
    groups = {}
    for name, tensor in raw_tensors("glm5").items():
        groups.setdefault(name[:5], {})[name] = tensor
    return write_shards(folder, "m", metadata_of("glm5"), list(groups.values()))[-1]


def both_kv_b_layouts(folder):
    values, whole = values_of("glm5"), {}
    for layer in range(4):
        keys, results = (values[f"blk.{layer}.attn_{x}_b.weight"] for x in "kv")
        joined = np.concatenate([keys.transpose(0, 2, 1), results], axis=1)
        whole[f"blk.{layer}.attn_kv_b.weight"] = joined.reshape(-1, 512)
    path = rewrite("glm5", folder / "m.gguf", tensors=whole)
    assert len(resolve(str(path)).plan.skipped[SECOND_LAYOUT]) == 3
    return path


def flat_halves(folder):
    """ik_llama.cpp joins the heads of each half into one matrix."""
    flat = {
        name: (data.reshape(-1, data.shape[-1]), kind)
        for name, (data, kind) in raw_tensors("glm5").items()
        if name.endswith(("attn_k_b.weight", "attn_v_b.weight"))
    }
    path = rewrite("glm5", folder / "m.gguf", tensors=flat)
    assert len(flat) == 8 and not resolve(str(path)).plan.draft_fault
    return path


def _without_the_last_block(folder, metadata):
    gone = {name: None for name in raw_tensors("glm5") if name.startswith("blk.3.")}
    return rewrite("glm5", folder / "m.gguf", metadata, gone)


def mtp_layer_stripped(folder):
    return _without_the_last_block(folder, {})


def mtp_layer_never_converted(folder):
    keys = {"glm-dsa.block_count": 3, "glm-dsa.nextn_predict_layers": None}
    return _without_the_last_block(folder, keys)


def wide_alignment(folder):
    return rewrite("glm5", folder / "m.gguf", alignment=4096)


def narrow_alignment(folder):
    return rewrite("glm5", folder / "m.gguf", alignment=8)


def version_2(folder):
    with rewrite("glm5", folder / "m.gguf").open("r+b") as file:
        file.write(b"GGUF" + struct.pack("<I", 2))
    return folder / "m.gguf"


def other_integer_widths(folder):
    kinds = [GGUFValueType[f"{s}INT{bits}"] for bits in (64, 16) for s in ("U", "")]
    numbers = [item for item in metadata_of("glm5").items() if type(item[1]) is int]
    keys = {
        key: (value, kinds[index % (4 if value < 2**15 else 2)])
        for index, (key, value) in enumerate(numbers)
    }
    keys["glm-dsa.expert_count"] = (8, GGUFValueType.UINT8)
    keys["glm-dsa.attention.head_count"] = [8] * 4  # one for each layer
    return rewrite("glm5", folder / "m.gguf", keys)


@pytest.mark.parametrize(
    "layout",
    [
        merged,
        merged_with_its_keys,
        first_shard_without_tensors,
        a_shard_for_each_layer,
        both_kv_b_layouts,
        flat_halves,
        mtp_layer_stripped,
        mtp_layer_never_converted,
        wide_alignment,
        narrow_alignment,
        version_2,
        other_integer_widths,
    ],
)
def test_layout(load, tmp_path, layout):
    paths = layout(tmp_path), path_of("glm5")
    drafts = {"num_nextn_predict_layers": 0}
    ours, usual = (resolve(str(path)).config.values | drafts for path in paths)
    assert ours == usual
    ours, usual = (dict(load(path).named_parameters()) for path in paths)
    torch.testing.assert_close(ours, usual, rtol=0, atol=0)


def test_v32_labelled_deepseek2_runs_dense(load, tmp_path):
    old = metadata_of("deepseek_v32")
    keys = dict.fromkeys(key for key in old if key.startswith("deepseek32."))
    keys |= {key.replace("deepseek32.", "deepseek2."): old[key] for key in keys}
    keys["general.architecture"] = "deepseek2"
    gone = {name: None for name in raw_tensors("deepseek_v32") if ".indexer." in name}
    path = rewrite("deepseek_v32", tmp_path / "m.gguf", keys, gone)
    model = load(path, hf_config_path=str(FIXTURES / "deepseek_v32/hf"))
    assert model.model.layers[0].self_attn.indexer is None
    sparse = load(path_of("deepseek_v32")).named_parameters()
    expected = {name: value for name, value in sparse if ".indexer." not in name}
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)
