# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints each token's logprob under several models, which share one process's imports.

The argument is JSON: the prompts, and for each model the options of `vllm.LLM`.
"""

import gc
import json
import sys

from tests.models import import_model_classes
from vllm import LLM, SamplingParams

# Apart, since a CPU's last layer skips the tokens of a prompt that is not scored.
GENERATING = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
SCORING = SamplingParams(max_tokens=1, prompt_logprobs=0)


def score(prompts, options):
    gc.freeze()  # or each start would spend seconds on collections
    llm, scored = LLM(**options), []
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(requests, GENERATING), llm.generate(requests, SCORING)
    for generated, prompt in zip(*results, strict=True):
        ids = [*prompt.prompt_token_ids, *generated.outputs[0].token_ids]
        steps = [*prompt.prompt_logprobs[1:], *generated.outputs[0].logprobs]
        logprobs = [step[id].logprob for id, step in zip(ids[1:], steps, strict=True)]
        scored.append((ids, logprobs))
    llm.llm_engine.engine_core.shutdown()
    return scored


if __name__ == "__main__":
    prompts, models = json.loads(sys.argv[1])
    import_model_classes()
    results = {name: score(prompts, options) for name, options in models.items()}
    print("\nRESULTS", json.dumps(results))
