# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each fault is found from the headers, with a message that names it and the file."""

import shutil
import struct

import gguf
import numpy as np
import pytest

from tests.models import copy_shards, path_of, rewrite, shards
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.resolve import resolve

Q8_K = np.zeros((128, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K


def refused(path, cause):
    with pytest.raises(GGUFError, match=cause) as caught:
        resolve(str(path))
    assert str(path.parent) in str(caught.value) and str(caught.value).isprintable()


@pytest.mark.parametrize(
    "tensors, cause",
    [
        (
            {"blk.1.attn_v_b.weight": None},
            r"lacks .*blk.1.attn_v_b.weight \(for .*kv_b_proj",
        ),
        (
            {"blk.0.indexer.k_norm.bias": None},
            "lacks the tensors blk.0.indexer.k_norm.bias",
        ),
        ({"blk.2.exp_probs_b.bias": None}, "lacks the tensors blk.2.exp_probs_b.bias"),
        (
            {"blk.1.novel.weight": np.ones(4)},
            "no parameter takes its tensors blk.1.novel",
        ),
        (
            {"blk.4.attn_norm.weight": np.ones(256)},
            "no parameter takes its tensors blk.4",
        ),
        ({"\x1b[2J": np.ones(4)}, r"no parameter takes its tensors \\x1b"),
        (
            {"blk.0.ffn_norm.weight": np.ones(255)},
            r"shape \[255\], but the model needs \[256\]",
        ),
        (
            {"blk.0.attn_q_a.weight": Q8_K},
            "attn_q_a.weight has the unsupported type Q8_K",
        ),
    ],
)
def test_tensors(tmp_path, tensors, cause):
    refused(rewrite("glm5", tmp_path / "m.gguf", tensors=tensors), cause)


@pytest.mark.parametrize(
    "metadata, cause",
    [
        ({"general.architecture": "novel"}, "novel, is not supported.*glm-dsa"),
        ({"general.type": "adapter"}, "an adapter file"),
        ({"glm-dsa.expert_count": None}, "lacks the key glm-dsa.expert_count"),
        ({"glm-dsa.expert_count": "eight"}, "expert_count is not of type int"),
        ({"glm-dsa.attention.head_count": 0}, "head_count is 0"),
        ({"glm-dsa.expert_used_count": 9}, "picks 9 of 8 experts"),
        ({"glm-dsa.rope.scaling.type": "linear"}, "linear, is not supported"),
        (
            {"glm-dsa.attention.indexer.types": [False, True, True]},
            "leaves a layer no top-k",
        ),
    ],
)
def test_metadata(tmp_path, metadata, cause):
    refused(rewrite("glm5", tmp_path / "m.gguf", metadata), cause)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML page"),
        (b"PK\3\4 something else", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, over the limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "claims more than"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    refused(tmp_path / "m.gguf", cause)


@pytest.mark.parametrize("kept", [100, 30_000, -64])
def test_a_download_cut_short(tmp_path, kept):
    (tmp_path / "m.gguf").write_bytes(path_of("glm52").read_bytes()[:kept])
    refused(tmp_path / "m.gguf", "cut short")


def test_a_missing_or_misplaced_shard(tmp_path):
    first, second, third = copy_shards("glm5", tmp_path)
    third.unlink()
    refused(first, f"missing shards: {third.name}")
    shutil.copy(second, third)
    refused(first, "does not fit its header")


def test_shards_that_link_to_nameless_blobs(tmp_path):
    for number, shard in enumerate(shards("glm5")):
        (tmp_path / shard.name).symlink_to(
            shutil.copy(shard, tmp_path / f"blob{number}")
        )
    resolved = resolve(str(tmp_path / shard.name))
    assert len(resolved.model.tensors) == 94
    assert not resolved.config.values["tie_word_embeddings"]
