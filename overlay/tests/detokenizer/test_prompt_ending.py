# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A completion holds none of its prompt's text and all of its own, whatever ends it."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from vllm import SamplingParams
from vllm.v1.engine.detokenizer import (
    FastIncrementalDetokenizer,
    SlowIncrementalDetokenizer,
)

pytestmark = pytest.mark.skip_global_cleanup
SPECIAL = 256
EURO, REPLACEMENT = "€".encode(), "\ufffd".encode()


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def tokenizer(request):
    """A token's id is its byte."""
    names, decoder = bytes_to_unicode(), decoders.ByteLevel()
    if request.param == "byte fallback":
        names = {b: chr(b) if b < 128 else f"<0x{b:02X}>" for b in range(256)}
        decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend = Tokenizer(models.BPE({name: byte for byte, name in names.items()}, []))
    backend.decoder = decoder
    return TokenizersBackend(tokenizer_object=backend, eos_token="<end>")


@pytest.mark.parametrize(
    "kind", [FastIncrementalDetokenizer, SlowIncrementalDetokenizer]
)
@pytest.mark.parametrize(
    "ending, output, expected",
    [
        (b"", b" yes", " yes"),
        (REPLACEMENT, b" yes", " yes"),
        (REPLACEMENT * 3, b" yes", " yes"),
        (REPLACEMENT, REPLACEMENT + b" yes", "\ufffd yes"),
        (REPLACEMENT, EURO, "€"),
        ([*REPLACEMENT, SPECIAL], [SPECIAL, *b" yes"], " yes"),
        (b"\xff", b" yes", " yes"),
        (EURO[:2], b" yes", " yes"),
        (EURO[:2], EURO[2:] + b" yes", "€ yes"),
        ("é".encode() + EURO[:1], EURO[1:] + b" yes", "€ yes"),
    ],
)
def test_the_completion_is_its_own_text(tokenizer, kind, ending, output, expected):
    request = SimpleNamespace(
        request_id="request",
        prompt_token_ids=[*b"A private prompt ", *ending],
        prompt_embeds=None,
        sampling_params=SamplingParams(),
    )
    detokenizer, streamed = kind(tokenizer, request), ""
    for token in output:
        detokenizer.update([token], stop_terminated=False)
        streamed += detokenizer.get_next_output_text(finished=False, delta=True)
    assert streamed == detokenizer.output_text == expected
