# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints what an engine does in this process, also when its weights are replaced."""

import gc
import json
from unittest import mock

import torch

from tests.models import FIXTURES, path_of
from vllm import LLM, SamplingParams
from vllm.transformers_utils.gguf import GGUFError
from vllm.v1.worker.cpu import dense_layers


def logprobs(llm):
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    (result,) = llm.generate([list(range(5, 90))], sampling)
    return result.outputs[0].cumulative_logprob


def finish_reason(llm, token):
    sampling = SamplingParams(temperature=0, max_tokens=4, logit_bias={token: 100})
    return llm.generate([[1, 2, 3]], sampling)[0].outputs[0].finish_reason


@torch.no_grad()
def erase(model):
    for parameter in model.parameters():
        parameter.zero_()


def classes(model):
    layer = model.model.layers[1]
    parts = layer.input_layernorm, layer.self_attn.rotary_emb, layer.mlp.experts.router
    return [type(part).__name__ for part in (layer, *parts)]


def dense_rows(llm):
    """Of each dequantized matrix that a prefill gives to our kernels."""
    matmul = dense_layers._direct_matmul
    with mock.patch.object(dense_layers, "_direct_matmul", wraps=matmul) as spy:
        logprobs(llm)
    return sorted({call.args[3] for call in spy.call_args_list})


def refusal(llm, **kwargs):
    try:
        llm.collective_rpc("reload_weights", kwargs=kwargs)
    except GGUFError as error:
        return str(error), logprobs(llm)


if __name__ == "__main__":
    gc.freeze()  # or the start would spend seconds on collections
    llm = LLM(str(path_of("glm5")), max_model_len=256, enable_prefix_caching=False)
    cases = json.loads((FIXTURES / "glm5/tokenizer_cases.json").read_text())
    found = {"stops": [finish_reason(llm, token) for token in cases["stop_ids"]]}
    found["first"] = logprobs(llm)
    (found["classes"],) = llm.apply_model(classes)
    found["dense"] = dense_rows(llm)
    found["path"] = refusal(llm, weights_path=str(path_of("glm52")))
    tensors = [("model.norm.weight", torch.zeros(256))]
    found["tensors"] = refusal(llm, weights_iterator=tensors)
    llm.apply_model(erase)
    found["erased"] = logprobs(llm)
    llm.collective_rpc("reload_weights")
    found["reloaded"] = logprobs(llm)
    print("\nRESULTS", json.dumps(found))
