# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Layouts, options and faults of the disk that no other test meets."""

import os
from unittest import mock

import pytest

from tests.loader.ranks import rank_model
from tests.models import path_of, rewrite
from vllm.model_executor.model_loader import get_model_loader, gguf_loader
from vllm.model_executor.model_loader.gguf_reader import read_rows
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.divisibility import check_layout
from vllm.transformers_utils.gguf.planning.footprint import Layout
from vllm.transformers_utils.gguf.planning.sharding import parts_of
from vllm.transformers_utils.gguf.resolve import resolve

MTP = {"method": "mtp", "num_speculative_tokens": 1}


@pytest.mark.parametrize(
    "changes, layout, cause",
    [
        ({"n_routed_experts": 4}, Layout(8, expert_parallel=True), "its 4 experts"),
        ({"num_key_value_heads": 6}, Layout(4), "its 6 key-value heads"),
        ({"intermediate_size": 510}, Layout(4), "its 510 dense MLP rows"),
        ({"moe_intermediate_size": 6, "n_shared_experts": 2}, Layout(4), "6 expert"),
    ],
)
def test_a_size_that_the_ranks_cannot_divide(changes, layout, cause):
    config = resolve(str(path_of("glm5"))).config.values
    config = {k: v for k, v in config.items() if k != "kv_lora_rank"}  # no padding
    check_layout("m.gguf", config, layout)
    with pytest.raises(GGUFError, match=cause):
        check_layout("m.gguf", config | changes, layout)


def test_a_file_that_is_written_to_during_the_load(configure, tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf")
    config = configure(path)
    after_each_step = mock.patch.object(
        gguf_loader.gguf_progress, "note", lambda: os.utime(path, (1, 1))
    )
    with (
        rank_model(config, 0, "cpu") as model,
        mock.patch.object(gguf_loader.gguf_progress, "follow_the_log"),
        after_each_step,
        pytest.raises(GGUFError, match="m.gguf: the file changed while it was read"),
    ):
        get_model_loader(config.load_config).load_weights(model, config.model_config)


def test_a_ranks_columns_of_a_file_that_has_shrunk(tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf")
    output = resolve(str(path)).plan.require("model.layers.0.mlp.down_proj")
    (part,) = parts_of(output, rank=1, size=2)
    assert len(part.columns) < part.tensor.shape[1]
    os.truncate(path, part.tensor.offset + part.tensor.nbytes - 1)
    with pytest.raises(GGUFError, match="ends inside tensor blk.0.ffn_down.weight"):
        read_rows(part, 0, part.rows)


def test_the_mtp_layer_cannot_come_from_another_file(configure, tmp_path):
    other = str(rewrite("glm5", tmp_path / "other.gguf"))
    with pytest.raises(GGUFError, match="cannot come from another file"):
        configure(path_of("glm5"), speculative_config=MTP | {"model": other})


def test_a_deep_sleep_keeps_the_draft_which_no_reload_restores(configure):
    with mock.patch.object(current_platform, "is_sleep_mode_available", lambda: True):
        options = {"speculative_config": dict(MTP), "enable_sleep_mode": True}
        config = configure(path_of("glm5"), **options)
    assert config.model_config.sleep_preserve_parameter_names == ["draft.*"]
