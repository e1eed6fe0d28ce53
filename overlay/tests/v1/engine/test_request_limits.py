# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The front end lets no request through that a runner's tables cannot hold."""

import importlib
import math

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, TokenizersBackend

from vllm import SamplingParams
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

pytestmark = pytest.mark.skip_global_cleanup
VOCAB_SIZE, EOS, FURTHER_EOS = 1500, 1400, 1401


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = {f"w{index}": index for index in range(VOCAB_SIZE + 1)}  # one too many
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for part in (
        TokenizersBackend(tokenizer_object=tokenizer, eos_token=f"w{EOS}"),
        LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=VOCAB_SIZE),
        GenerationConfig(eos_token_id=[EOS, FURTHER_EOS]),
    ):
        part.save_pretrained(folder)
    model = ModelConfig(str(folder), max_logprobs=10**6)
    return InputProcessor(VllmConfig(model, device_config=DeviceConfig("cpu")))


@pytest.fixture
def admit(processor, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")

    def admit(request_id="request", **settings):
        prompt = {"type": "token", "prompt_token_ids": [1, 2, 3]}
        params = SamplingParams(**settings)
        request = processor.process_inputs(request_id, prompt, params, ("generate",))
        processor.assign_request_id(request)
        return request.sampling_params

    return admit


@pytest.mark.parametrize("runner", ["gpu.sample.logit_bias", "cpu.logits_processors"])
def test_a_list_may_be_as_long_as_the_runners_table(admit, runner):
    widths = importlib.import_module(f"vllm.v1.worker.{runner}")
    for name, most, make in (
        ("allowed_token_ids", widths.MAX_NUM_ALLOWED_TOKEN_IDS, list),
        ("logit_bias", widths.MAX_NUM_LOGIT_BIAS_TOKENS, lambda x: dict.fromkeys(x, 1)),
        ("stop_token_ids", widths.MAX_NUM_STOP_TOKEN_IDS - 2, list),  # the model has 2
    ):
        admit(min_tokens=1, **{name: make(range(most))})
        with pytest.raises(VLLMValidationError, match=f"{name} has"):
            admit(min_tokens=1, **{name: make(range(most + 1))})


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"stop_token_ids": list(range(128))}, "with the model's own"),
        ({"seed": 2**63}, "seed"),
        ({"seed": 2**63 - 1, "n": 2}, "seed"),
        ({"logprobs": VOCAB_SIZE + 1}, "logprobs"),
        ({"prompt_logprobs": VOCAB_SIZE + 1}, "prompt_logprobs"),
        ({"logit_bias": {1: math.nan}}, "logit_bias"),
        ({"top_k": 2**64}, "top_k"),
        ({"stop": "\ud800"}, "stop"),
        ({"bad_words": ["\ud800"]}, "bad_words"),
        ({"request_id": "\ud800"}, "request_id"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"extra_args": {"kv_transfer_params": "text"}}, "kv_transfer_params"),
        ({"trace_decode_token_ids": []}, "trace_decode_token_ids"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "No token is left"),
        ({"allowed_token_ids": [5], "bad_words": ["w5"]}, "No token is left"),
        ({"allowed_token_ids": [5], "logit_bias": {5: -math.inf}}, "No token is left"),
    ],
)
def test_a_refusal_names_its_cause(admit, settings, named):
    with pytest.raises(VLLMValidationError, match=named):
        admit(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 2**63 - 2, "n": 2},
        {"seed": -(2**63)},
        {"logprobs": VOCAB_SIZE, "prompt_logprobs": -1},
        {"top_k": 2**63, "top_p": 1e-9, "repetition_penalty": 1e6},
        {"max_tokens": 10**9, "min_tokens": 10**9},
        {"logit_bias": {1: -math.inf, 2: 1e9}},
        {"allowed_token_ids": [5], "bad_words": ["w5 w5"]},
        {"allowed_token_ids": [EOS]},
    ],
)
def test_what_a_runner_can_hold_is_unchanged(admit, settings):
    params = admit(**settings)
    assert {name: getattr(params, name) for name in settings} == settings


@pytest.mark.parametrize("penalty", [1e39, 1e-46])
def test_numbers_stay_finite_in_float32(admit, penalty):
    biases = {1: math.inf, 2: -1e39}
    params = admit(repetition_penalty=penalty, logit_bias=biases, top_p=1e-46)
    scale = max(params.repetition_penalty, 1 / params.repetition_penalty)
    largest = max(map(abs, params.logit_bias.values())) * scale / 0.01
    assert largest < float(np.finfo(np.float32).max) and np.float32(params.top_p) > 0
    assert (params.repetition_penalty > 1) == (penalty > 1)
    assert params.logit_bias[1] > 1e9 > -1e9 > params.logit_bias[2]


def test_lengths_fit_in_int32(admit):
    params = admit(max_tokens=2**63, min_tokens=2**40)
    assert 10**9 < params.min_tokens <= params.max_tokens < 2**31 - 3


def test_a_bad_word_beyond_the_logits_is_left_out(admit):
    assert admit(bad_words=[f"w{VOCAB_SIZE}", "w7"]).bad_words_token_ids == [[7]]
