# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A load ends at a NaN or an infinity, and names its tensor and its file."""

import numpy as np
import pytest
import torch

from tests.loader.ranks import rank_model
from tests.models import copy_shards, rewrite
from vllm.kernels.gguf import reference
from vllm.model_executor.model_loader import get_model_loader
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.format.scales import all_finite
from vllm.transformers_utils.gguf.sources.opening import open_model
from vllm.utils.gguf_formats import BY_NAME, FORMATS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in BY_NAME if name != "MXFP4"])
def test_a_block_is_refused_if_and_only_if_a_weight_of_it_is_not_finite(name):
    """MXFP4 is in test_scales.py: the gguf package reads its NaN as a large number."""
    format = BY_NAME[name]
    blocks = torch.randint(256, (2000, format.block_bytes), dtype=torch.uint8)
    expected = reference.dequantize(blocks, format).isfinite().all(1).tolist()
    assert [all_finite(block, format) for block in blocks.numpy()] == expected
    assert all_finite(blocks[expected].numpy(), format)
    assert all_finite(blocks.numpy(), format) == all(expected)


def spoil(shards, name):
    """Makes the last scale or value of a tensor NaN. Returns the tensor's file."""
    tensor = open_model(str(shards[0])).tensors[name]
    format = FORMATS[tensor.type]
    at = format.scales_at[-1] if format.scales_at else format.block_bytes - 2
    with open(tensor.path, "r+b") as file:
        file.seek(tensor.offset + tensor.nbytes - format.block_bytes + at)
        file.write(b"\xff\x7f")
    return tensor.path


@pytest.mark.parametrize(
    "name",
    [
        "token_embd.weight",
        "blk.0.indexer.proj.weight",  # which is dequantized
        "blk.1.attn_k_b.weight",
        "blk.2.ffn_down_exps.weight",
        "blk.2.ffn_norm.weight",
    ],
)
def test_the_tensor_and_its_shard_are_named(load, tmp_path, name):
    path = spoil(shards := copy_shards("glm5", tmp_path), name)
    with pytest.raises(GGUFError, match=f"{path}: tensor {name} has NaN or infinite"):
        load(shards[0])


def test_a_tensor_that_is_not_loaded_does_no_harm(load, tmp_path):
    spoil(shards := copy_shards("glm5", tmp_path), "blk.3.ffn_down_exps.weight")
    load(shards[0])


def test_a_factor_is_checked_too(load, tmp_path):
    tensors = {"blk.0.attn_output.scale": np.array([np.inf])}
    with pytest.raises(GGUFError, match="attn_output.scale has NaN or infinite values"):
        load(rewrite("glm52", tmp_path / "m.gguf", tensors=tensors))


def test_the_rank_that_holds_those_columns_finds_it(configure, tmp_path):
    spoil(shards := copy_shards("glm5", tmp_path), "blk.0.ffn_down.weight")
    config = configure(shards[0], tensor_parallel_size=2)
    loader = get_model_loader(config.load_config)
    with (
        rank_model(config, 1, "cpu") as model,
        pytest.raises(GGUFError, match="ffn_down.weight has NaN or infinite scales"),
    ):
        loader.load_weights(model, config.model_config)
