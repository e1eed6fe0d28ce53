# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Small vocabularies, as the `tokenizer.ggml.*` keys of a file."""

from pathlib import Path

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from vllm.transformers_utils.gguf.format.model import GGUFModel

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = map(int, TokenType)


def _keys(keys):
    return {f"tokenizer.ggml.{k}": v for k, v in keys.items() if v is not None}


def byte_level(added, **keys):
    """The bytes, "ab", BOS at 257 and EOS at 258, then `added` with their types."""
    kinds = dict.fromkeys((*sorted(ByteLevel.alphabet()), "ab"), NORMAL)
    kinds |= {"<s>": CONTROL, "</s>": CONTROL} | added
    usual = {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}
    usual |= {"tokens": list(kinds), "token_type": list(kinds.values())}
    return _keys(usual | {"bos_token_id": 257, "eos_token_id": 258} | keys)


def pieces(scores, /, **keys):
    """SentencePiece's three markers and the bytes, then pieces with their scores."""
    usual = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *map("<0x{:02X}>".format, range(256))],
        "token_type": [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256],
        "scores": [0.0] * 259 + list(scores.values()),
    }
    usual["tokens"] += scores
    usual["token_type"] += [NORMAL] * len(scores)
    return _keys(usual | keys)


def model_of(metadata):
    return GGUFModel([Path("m.gguf")], {"general.architecture": "llama"} | metadata, {})


def tokenizer_of(metadata):
    """As transformers loads it from the resolved folder."""
    from transformers import TokenizersBackend

    from vllm.transformers_utils.gguf import cache
    from vllm.transformers_utils.gguf.tokenizers.tokenizer import tokenizer_files

    folder = cache.store(tokenizer_files(model_of(metadata)))
    return TokenizersBackend.from_pretrained(folder)
