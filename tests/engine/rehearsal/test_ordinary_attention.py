# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Models with ordinary attention, on upstream's GPU backend, against transformers."""

import pytest

from tests.engine.rehearsal.conftest import SITE
from tests.engine.test_architectures import TP2, compare, scored

# FlashAttention takes no float32.
HALVES = {"dtype": "float16"}
TOLERANCE = 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name, layout", [("llama3", {}), ("qwen3moe", TP2)])
def test_logprobs_equal_those_of_transformers(tmp_path, name, layout):
    results = scored(tmp_path, {name: HALVES | layout}, env=SITE)
    compare(name, results[name], TOLERANCE)
