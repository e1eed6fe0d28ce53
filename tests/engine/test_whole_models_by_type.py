# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A whole model in each of llama.cpp's newest types, through `vllm.LLM`."""

import numpy as np
import pytest
import torch

from tests import ordinary
from tests.engine.test_architectures import EP2, OPTIONS, TP2, scores_of
from tests.models import metadata_of, values_of, write
from tests.recast import NEWEST, write_recast

LAYOUTS = {"NVFP4": TP2, "Q1_0": {}, "Q2_0": {}, "F8_E4M3": {}}


def assert_close(name, logprobs, expected):
    """F8_E4M3 is exact. The others round activations, which may change a route."""
    errors = np.abs(np.concatenate(logprobs) - np.concatenate(expected))
    if name == "F8_E4M3":
        assert errors.max() < 1e-3
    else:
        assert np.median(errors) < 0.03 and np.quantile(errors, 0.9) < 0.1


@pytest.fixture(scope="module")
def glm4(tmp_path_factory):
    """By type, transformers' model with the file's true values, and our scores."""
    folder, originals, models = tmp_path_factory.mktemp("newest"), {}, {}
    for name, layout in LAYOUTS.items():
        originals[name] = ordinary.build("glm4moe")
        metadata, tensors = ordinary.contents("glm4moe", originals[name])
        path = folder / f"{name}.gguf"
        for key, values in write_recast(path, metadata, tensors, name).items():
            tensors[key][...] = values  # a view of the model's parameter
        models[name] = {"model": str(path)} | OPTIONS | layout
    return originals, scores_of(models)


@pytest.mark.slow
@pytest.mark.xdist_group("newest-types")
@pytest.mark.parametrize("name", NEWEST)
@torch.no_grad()
def test_logprobs_equal_those_of_transformers(glm4, name):
    model, sequences = (by_type[name] for by_type in glm4)
    expected = []
    for ids in (torch.tensor(ids) for ids, _ in sequences):
        everything = model(ids[None]).logits[0, :-1].log_softmax(-1)
        expected.append(everything.gather(1, ids[1:, None])[:, 0])
    assert_close(name, [logprobs for _, logprobs in sequences], expected)


def errors_of_glm_5_2(folder, name, layout):
    """The errors of the prompts' logprobs, against the file's true values in F32."""
    metadata, packed = metadata_of("glm52"), folder / f"{name}.gguf"
    values = write_recast(packed, metadata, values_of("glm52"), name)
    plain = write(folder / f"{name}-plain.gguf", metadata, values)
    models = {
        "packed": {"model": str(packed)} | OPTIONS | layout,
        "plain": {"model": str(plain)} | OPTIONS,
    }
    ours, true = (
        np.concatenate([steps[: len(ids) - 9] for ids, steps in sequences])
        for sequences in scores_of(models).values()
    )
    return np.abs(ours - true)


@pytest.mark.slow
def test_glm_5_2_in_fp8_is_exact_with_its_experts_on_two_ranks(tmp_path):
    assert errors_of_glm_5_2(tmp_path, "F8_E4M3", EP2).max() < 1e-3


@pytest.fixture(scope="module")
def error_of_q8_0(tmp_path_factory):
    """What rounded activations cost a random model, whose top-k they change."""
    return np.median(errors_of_glm_5_2(tmp_path_factory.mktemp("q8"), "Q8_0", {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NVFP4", "Q1_0", "Q2_0"])
def test_glm_5_2_is_as_exact_as_in_q8_0(tmp_path, name, error_of_q8_0):
    assert np.median(errors_of_glm_5_2(tmp_path, name, TP2)) < 2 * error_of_q8_0
