# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the tests that send requests to an engine take for granted."""

import msgspec

from tools.check import fuzz_requests, request_values
from vllm import SamplingParams


def test_the_fuzzer_knows_every_sampling_field():
    fields = {field.name for field in msgspec.structs.fields(SamplingParams)}
    public = {name for name in fields if not name.startswith("_")}
    assert set(request_values.sampling_values(1000)) == public


def test_a_mixture_follows_from_its_seed():
    first, again, other = (fuzz_requests.mixture(1000, seed) for seed in (1, 1, 2))
    assert repr(first) == repr(again) and first.settings != other.settings
