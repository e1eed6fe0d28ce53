# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The CUDA build serves a GGUF file on a machine that has no GPU."""

import pytest
import torch

from tests.models import tiny_glm_dsa as tiny
from tests.models import tiny_glm_gguf
from vllm import LLM, SamplingParams


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.skip_global_cleanup
def test_it_continues_a_prompt_as_transformers_does(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    reference = tiny_glm_gguf.write(tmp_path / "tiny.gguf")
    llm = LLM(str(tmp_path / "tiny.gguf"), dtype="float32", max_model_len=64)
    greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": tiny.PROMPT}, greedy)
    expected = list(tiny.PROMPT)
    for _ in range(greedy.max_tokens):
        expected.append(int(reference(torch.tensor([expected])).logits[0, -1].argmax()))
    assert [*tiny.PROMPT, *result.outputs[0].token_ids] == expected
