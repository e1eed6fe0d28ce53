# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`make_glm5` against facts from the tensor lists of GLM-5.1 and 5.2 in Q4_K.

The lists are those of Thireus/GGUF-Tool-Suite, at commit 384c1f8.
"""

import zlib
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.loader.ranks import rank_model
from tools.check import make_glm5
from vllm.model_executor.model_loader.gguf_loader import plan_steps
from vllm.transformers_utils.gguf.planning.plan import MTP_LAYER

# Each list's bytes, its count of each type, and the CRC-32 of its sorted lines, which
# were written as "NAME TYPE SIZE SIZE ...", in numpy's order.
PUBLISHED = {
    "full-5.1": (
        456_439_993_344,
        {"F32": 630, "Q4_K": 786, "Q5_K": 79, "Q6_K": 77, "Q8_0": 237},
        0xBA5E9DAD,
    ),
    "full-5.2": (424_225_333_248, {"F32": 516, "Q4_K": 929, "Q5_0": 79}, 0x50436874),
}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_the_tensors_are_the_published_ones(preset):
    nbytes, types, checksum = PUBLISHED[preset]
    tensors = list(make_glm5.model_tensors(make_glm5.PRESETS[preset]))
    assert Counter(kind.name for *_, kind in tensors) == types
    assert sum(make_glm5.byte_size(shape, kind) for _, shape, kind in tensors) == nbytes
    lines = (" ".join([n, kind.name, *map(str, shape)]) for n, shape, kind in tensors)
    assert zlib.crc32("\n".join(sorted(lines)).encode()) == checksum


def test_the_mix_of_types_changes_no_name_or_shape():
    full, published = (
        [tensor[:2] for tensor in make_glm5.model_tensors(make_glm5.PRESETS[preset])]
        for preset in ("full", "full-5.1")
    )
    assert full == published


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0"])
def test_random_weights_keep_activations_near_unit_size(name):
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    values = gguf.dequantize(make_glm5.random_weights(rng, "w", (64, 1024), kind), kind)
    assert 32 * values.std() == pytest.approx(1, abs=0.05)
    assert 32 * values.mean() == pytest.approx(0, abs=0.02)


def test_a_rank_of_glm_5_2_finds_all_its_tensors(configure, tmp_path):
    preset = replace(make_glm5.PRESETS["full-5.2"], vocab=8192)
    make_glm5.write(path := tmp_path / "glm52.gguf", preset)
    config = configure(path, skip_tokenizer_init=True, tensor_parallel_size=8)
    plan, values = config.quant_config.plan, config.model_config.hf_config
    assert list(plan.skipped) == [MTP_LAYER] and not plan.draft_fault
    assert values.max_position_embeddings == 1_048_576
    with rank_model(config, 7, "meta") as model:
        assert plan_steps(model, plan)  # which matches the two, in both directions
    attention = [layer.self_attn for layer in model.model.layers]
    indexed = [index for index, layer in enumerate(attention) if layer.indexer]
    assert indexed == [0, 1, *range(2, 78, 4)]
    halves = attention[0].kv_b_proj.quant_method.parts
    assert [half.tensor.type_name for half in halves] == ["Q5_0", "Q4_K"]
    path.unlink()
