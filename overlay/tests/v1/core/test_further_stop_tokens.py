# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A generation config's further stop tokens end a request in this process too."""

import pytest

from vllm import SamplingParams
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.request import Request

EOS, FURTHER, OWN, OTHER = range(4)


@pytest.mark.skip_global_cleanup
@pytest.mark.parametrize("token", [EOS, FURTHER, OWN, OTHER])
def test_a_stop_token_ends_the_request(token):
    params = SamplingParams(stop_token_ids=[OWN])
    params.update_from_generation_config({"eos_token_id": [EOS, FURTHER]}, EOS)
    request = Request("request", [9], params, None)
    request.append_output_token_ids(token)
    assert check_stop(request, max_model_len=100) == (token != OTHER)
