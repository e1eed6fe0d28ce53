# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints several models' embeddings. The models share one process's imports.

The argument is JSON: the texts, and for each model the options of `vllm.LLM`.
"""

import gc
import json
import sys

from tests.models import import_model_classes
from vllm import LLM


def embed(texts, options):
    gc.freeze()  # or each start would spend seconds on collections
    llm = LLM(**options)
    task = options.get("pooler_config", {}).get("task", "embed")
    outputs = llm.encode(texts, pooling_task=task)
    results = [(each.prompt_token_ids, each.outputs.data.tolist()) for each in outputs]
    llm.llm_engine.engine_core.shutdown()
    return results


if __name__ == "__main__":
    texts, models = json.loads(sys.argv[1])
    import_model_classes()
    results = {name: embed(texts, options) for name, options in models.items()}
    print("\nRESULTS", json.dumps(results))
