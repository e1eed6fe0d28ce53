# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which of the files in a folder or a repository is the model that a user means."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import regex as re

from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.format.shards import shard_names, stem_of
from vllm.transformers_utils.gguf.sources import byte_parts, side_files
from vllm.transformers_utils.gguf.sources.recognition import has_gguf_suffix
from vllm.transformers_utils.gguf.sources.side_files import Doubt

_MOST_CHOICES = 64


def _named(models: list[str], file: str) -> list[str]:
    first = shard_names(file)[0]
    if first in models:
        return [first]
    first = first.lower()
    whole = [name for name in models if name.lower() == first]
    return whole or [name for name in models if name.lower().endswith("/" + first)]


def _quantized_as(models: list[str], label: str) -> list[str]:
    """The models whose names have a quantization's label.

    Q4_K_M matches UD-Q4_K_M or Q4_K_M-fast only if no name ends in a plain Q4_K_M.
    """
    label = re.escape(label)
    for pattern in (
        rf"(^|[-._/ ])(?<!UD-){label}$",
        rf"(^|[-._/ ]){label}$",
        rf"(^|[-._/ ]){label}[-./ ]",
    ):
        if found := [n for n in models if re.search(pattern, stem_of(n), re.I)]:
            return found
    return []


def _doubt(name: str) -> Doubt:
    return side_files.by_name(stem_of(name))[0]


def _likeliest(files: list[str], label: str | None, folder: Path | None) -> list[str]:
    """The files that fit the label, and are the most likely to be models."""
    doubts = {name: _doubt(name) for name in files}
    # What is named as another kind of file is taken only if there is nothing else.
    models = [name for name in files if doubts[name] < Doubt.NAMED] or files
    found = models if label is None else _quantized_as(models, label)
    if folder and len(found) > 1:
        found = [n for n in found if not side_files.by_header(folder / n)] or found
    if folder and label is None:  # a model in the folder wins over its subfolders'
        found = [name for name in found if "/" not in name] or found
    least = min(map(doubts.__getitem__, found), default=None)
    return [name for name in found if doubts[name] == least]


def _unclear(
    source: str, files: list[str], found: list[str], choice: str | None
) -> GGUFError:
    if not files:
        return GGUFError(source, "it holds no GGUF file", "Check its name")
    models = [name for name in files if _doubt(name) < Doubt.NAMED] or files
    listed = name_some(found or models, _MOST_CHOICES)
    if not found:
        cause = f"it has no {choice}, but it has {listed}"
        for name in _quantized_as(files, choice or "")[:1]:
            cause += f". By its name, {name} is {side_files.by_name(stem_of(name))[1]}"
    elif choice:
        cause = f"{choice} fits {len(found)} of its GGUF models ({listed})"
    else:
        cause = f"it holds {len(found)} GGUF models ({listed})"
    remedy = f"Name one file as {source}/FILE, or a quantization as {source}:QUANT"
    return GGUFError(source, cause, remedy)


def choose(
    source: str, names: Iterable[str], choice: str | None, folder: Path | None = None
) -> str:
    """The first shard of the one model that a file name or a quantization means.

    If the files are in a local `folder`, their headers settle what names do not.
    """
    names = [name for name in names if not side_files.is_leftover(name)]
    wholes = {name: byte_parts.whole_of(name) for name in names}
    counts = Counter(wholes.values())
    # A name that ends in .gguf is that of a part only if there are further parts.
    present = {
        name
        for name in filter(has_gguf_suffix, names)
        if name == choice or not wholes[name] or counts[wholes[name]] == 1
    }
    cut = {
        whole for name, whole in wholes.items() if whole and name not in present
    } - present
    files = sorted({shard_names(name)[0] for name in present | cut})
    if choice and not has_gguf_suffix(choice):
        choice = byte_parts.whole_of(choice) or choice
    if choice and has_gguf_suffix(choice):
        found = _named(files, choice)
    else:
        found = _likeliest(files, choice, folder)
    found = [name for name in found if name not in cut] or found
    if len(found) != 1:
        raise _unclear(source, files, found, choice)
    for shard in shard_names(found[0]):
        if shard in cut:
            parts = byte_parts.parts_of(shard, names)
            raise byte_parts.unjoined(source, parts, str(folder) if folder else None)
    return found[0]
