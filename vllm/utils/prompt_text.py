# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells a prompt's text from its completion's, where the prompt ends in U+FFFD.

A decoder writes that character for itself, for invalid bytes, and for the first bytes
of a character that the completion may finish. Only what follows shows which it was.
"""

import os
from collections.abc import Callable
from typing import TypeVar

import tokenizers.decoders
from tokenizers import Tokenizer

_Token = TypeVar("_Token", int, str)
_MOST_UNFINISHED_BYTES = 3


def prompt_part(
    text: str, prompt: list[_Token], decode: Callable[[list[_Token]], str]
) -> str:
    """The start of `text` that is the prompt's, less a character finished after it."""
    if text.startswith(whole := decode(prompt)):
        return whole
    # One unfinished character makes SentencePiece's byte fallback replace the whole
    # run of bytes that it ends, so the prompt is also decoded without its last tokens.
    ends = range(len(prompt), max(len(prompt) - _MOST_UNFINISHED_BYTES - 1, -1), -1)
    shared = (os.path.commonprefix([text, decode(prompt[:end])]) for end in ends)
    return max(shared, key=len)


class CompletionStream:
    """A `DecodeStream` that never returns the prompt `ids` that it is primed with.

    `DecodeStream` holds back text that ends in U+FFFD, the prompt's too, and returns it
    with the next text.
    """

    def __init__(self, ids: list[int] | None, skip_special_tokens: bool) -> None:
        self._stream = tokenizers.decoders.DecodeStream(
            ids=ids, skip_special_tokens=skip_special_tokens
        )
        self._prompt, self._skip_special_tokens = ids, skip_special_tokens

    def step(self, tokenizer: Tokenizer, token_id: int) -> str | None:
        text = self._stream.step(tokenizer, token_id)
        if text is None or not self._prompt:
            return text

        def decode(ids: list[int]) -> str:
            return tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens)

        prompt, self._prompt = self._prompt, None
        if decode(prompt).endswith("\ufffd"):
            return text.removeprefix(prompt_part(text, prompt, decode))
        return text
