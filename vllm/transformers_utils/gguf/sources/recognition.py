# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether an argument means a GGUF model. This runs for all models, and asks no hub."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

import regex as re

from vllm.transformers_utils.gguf.sources.byte_parts import whole_of

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
_LABEL = re.compile(r"[\w.-]+")


def has_gguf_suffix(path: str | Path) -> bool:
    return str(path).lower().endswith(".gguf")


def _is_gguf_or_part(name: str | Path) -> bool:
    return has_gguf_suffix(name) or whole_of(str(name)) is not None


def list_folder(folder: str | Path) -> list[str]:
    """Its entries, and those of the subfolders in which hubs keep quantizations."""
    patterns = ("*", "*/*")
    return [name for p in patterns for name in glob.glob(p, root_dir=folder)]


def holds_other_weights(names: Sequence[str]) -> bool:
    return any(name.endswith(_OTHER_WEIGHTS) and "/" not in name for name in names)


def holds_only_gguf(names: Sequence[str]) -> bool:
    return not holds_other_weights(names) and any(map(_is_gguf_or_part, names))


def is_gguf_reference(reference: str | Path) -> bool:
    """Whether a model or tokenizer argument means GGUF, be it usable or not."""
    if not isinstance(reference, str | os.PathLike):
        return False  # upstream has its own message for that
    if os.path.isdir(reference):
        ordinary = ("config.json", "params.json", "tokenizer.json")
        if any(os.path.exists(os.path.join(reference, name)) for name in ordinary):
            return False
        return holds_only_gguf(list_folder(reference))
    if has_gguf_suffix(reference):
        return True
    # A repository's own name may end like a part's, as in org/model.gguf-2.
    is_repository = _REPOSITORY.fullmatch(str(reference)) and not os.path.exists(
        reference
    )
    if whole_of(str(reference)) and not is_repository:
        return True
    if os.path.isfile(reference) and os.access(reference, os.R_OK):
        with open(reference, "rb") as file:
            return file.read(4) == b"GGUF"
    source, _, label = str(reference).rpartition(":")
    if not _LABEL.fullmatch(label):
        return False
    return os.path.isdir(source) or _REPOSITORY.fullmatch(source) is not None


def may_hold_gguf(model: str | Path) -> bool:
    """As a model, a folder or a repository may mean GGUF in spite of a config.json."""
    if not isinstance(model, str | os.PathLike) or is_gguf_reference(model):
        return is_gguf_reference(model)
    if os.path.isdir(model):
        return holds_only_gguf(list_folder(model))
    return "gguf" in str(model).lower() and bool(_REPOSITORY.fullmatch(str(model)))
