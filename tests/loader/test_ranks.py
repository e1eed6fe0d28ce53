# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What each rank holds: at GLM-5's true size, and value by value on a fixture."""

from collections import Counter

import numpy as np
import pytest

from tests.loader.packed import kv_b_halves, unpacked
from tests.loader.ranks import rank_model
from tests.models import path_of, rewrite, values_of
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.gguf_loader import plan_steps
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import Layout, footprints
from vllm.transformers_utils.gguf.sources.opening import open_model


@pytest.mark.parametrize(
    "layout, ranks",
    [
        (Layout(8), range(8)),
        (Layout(4, 2, expert_parallel=True), (0, 7)),
        (Layout(6), (5,)),
        (Layout(3, 2, expert_parallel=True), (5,)),
    ],
    ids=["tp8", "tp4-pp2-ep", "tp6", "tp3-pp2-ep"],
)
def test_glm_5_on_the_meta_device(configure, full_glm5, layout, ranks):
    config = configure(
        full_glm5,
        skip_tokenizer_init=True,
        tensor_parallel_size=layout.tensor_parallel,
        pipeline_parallel_size=layout.pipeline_parallel,
        enable_expert_parallel=layout.expert_parallel,
    )
    plan = config.quant_config.plan
    planned = footprints(plan, config.model_config.hf_config.to_dict(), layout)
    for rank in ranks:
        with rank_model(config, rank, "meta") as model:
            # This raises for a parameter without a tensor, and for the reverse.
            read = sum(step.nbytes for step in plan_steps(model, plan))
            held = sum(parameter.nbytes for parameter in model.parameters())
        assert held == pytest.approx(planned[rank].weight_bytes, rel=1e-4)
        assert read == pytest.approx(held, rel=0.01)

    used = Counter(t.name for a in plan.assignments.values() for t in a.tensors)
    used.update(name for names in plan.skipped.values() for name in names)
    assert used == Counter(open_model(str(full_glm5)).tensors.keys())


@pytest.mark.parametrize("name, size", [("glm5", 8), ("deepseek_v2_lite", 4)])
def test_the_ranks_parts_join_to_the_whole(configure, name, size):
    config = configure(path_of(name), tensor_parallel_size=size, dtype="float32")
    values, pieces, experts = values_of(name), [], []
    for rank in range(size):
        with rank_model(config, rank, "cpu") as model:
            get_model_loader(config.load_config).load_weights(
                model, config.model_config
            )
        mlp = model.model.layers[1].mlp
        gate, _, down = unpacked(mlp.experts.routed_experts)
        halves = unpacked(model.model.layers[1].self_attn.kv_b_proj)
        pieces.append((unpacked(model.lm_head)[0], *halves))
        first = mlp.experts.routed_experts.quant_method.parts[0].rows.start
        experts.append((first, gate, down))
    heads, *halves = zip(*pieces, strict=True)
    _, gates, downs = zip(*sorted(experts, key=lambda share: share[0]), strict=True)
    for parts, expected in zip(halves, kv_b_halves(name, 1), strict=True):
        assert np.array_equal(np.concatenate(parts), expected)
    assert np.array_equal(np.concatenate(heads), values["output.weight"])
    assert np.array_equal(
        np.concatenate(gates, 1), values["blk.1.ffn_gate_exps.weight"]
    )
    assert np.array_equal(
        np.concatenate(downs, 2), values["blk.1.ffn_down_exps.weight"]
    )


def test_sizes_that_cannot_work_are_refused_with_those_that_can(configure):
    with pytest.raises(GGUFError, match="Pipeline sizes from 1 to 4 work"):
        configure(path_of("glm52"), pipeline_parallel_size=5)


def test_mtp_needs_a_whole_layer(configure, tmp_path):
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    with pytest.raises(
        GGUFError, match="glm52.gguf: MTP cannot run: the file has no MTP layer"
    ):
        configure(path_of("glm52"), **drafting)
    path = rewrite(
        "glm5", tmp_path / "m.gguf", tensors={"blk.3.nextn.enorm.weight": None}
    )
    with pytest.raises(GGUFError, match="lacks the tensors blk.3.nextn.enorm.weight"):
        configure(path, **drafting)


def test_a_file_that_shrinks_during_the_load_is_named(configure, tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf")
    config = configure(path)
    with rank_model(config, 0, "cpu") as model:
        *_, last = plan_steps(model, config.quant_config.plan)
        path.write_bytes(path.read_bytes()[:-64])
        with pytest.raises(
            GGUFError, match="m.gguf: the file ends inside tensor blk.3"
        ):
            last.run()
