# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints the top-k that the MTP layer attends to in each step, from inside an engine.

The argument is JSON: the options of `vllm.LLM`.
"""

import json
import sys
from unittest import mock

from vllm import LLM, SamplingParams
from vllm.kernels.sparse_mla import ops

if __name__ == "__main__":
    llm, attend, calls = LLM(**json.loads(sys.argv[1])), ops.attend, []

    def watched(q_latent, q_rope, cache, context, selected, **options):
        calls.append((cache.data_ptr(), selected[len(q_latent) - 1].tolist()))
        return attend(q_latent, q_rope, cache, context, selected, **options)

    with mock.patch.object(ops, "attend", watched):
        llm.generate([list(range(5, 90))], SamplingParams(temperature=0, max_tokens=2))
    steps = [selected for cache, selected in calls if cache == calls[-1][0]]
    print("\nRESULTS", json.dumps(steps))
