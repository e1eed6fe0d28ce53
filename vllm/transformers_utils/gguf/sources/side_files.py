# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The GGUF files that lie beside a model and are not one, and how to tell them.

A name is all that a hub's listing shows. A local file also has its header.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path, PurePosixPath
from typing import Any

import regex as re

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.header import read_header


@dataclass(frozen=True)
class _Kind:
    what: str
    """Why it is passed over."""
    names: str
    """Found in the names that llama.cpp's tools give it, in any letter case."""
    hints: str = ""
    """Found in its other names, but in those of some models too."""
    types: tuple[str, ...] = ()
    """Its `general.type`, or its architecture."""


_DRAFT = _Kind(
    "a draft for another model's speculative decoding",
    names=r"^(mtp|eagle3|dflash|dspark)-",
    # Only a model that has its MTP layer is usually named with these capitals.
    hints=r"(?-i:mtp-)|eagle3|dflash|dspark|\bdraft\b|\bmtp$",
    types=("eagle3", "dflash"),
)
_VOCABULARY = _Kind("a vocabulary without weights", names=r"^ggml-vocab-|-vocab$")
_KINDS = (
    _Kind("a multimodal projector (mmproj)", names="mmproj", types=("mmproj", "clip")),
    _Kind(
        "an importance matrix",
        names=r"(^|\.)imatrix([._]|$)",
        hints="imatrix",
        types=("imatrix",),
    ),
    _Kind(
        "an adapter file (a LoRA)",
        names="-lora$",
        hints=r"(\b|_)(lora|adapter)(\b|_)",
        types=("adapter",),
    ),
    _Kind(
        "a control vector",
        names="^control_vector$",
        hints="control.?vector",
        types=("controlvector",),
    ),
    _Kind("a model's table of per-layer embeddings", names="^ple-"),
    _DRAFT,
    _VOCABULARY,
)
# What macOS, a NAS or a download tool leaves. Such a file is never a candidate.
_LEFTOVER = re.compile(r"(^|/)(\.|__MACOSX/|@eaDir/)")


class Doubt(IntEnum):
    """How strongly a name says that its file is no model."""

    NONE = 0
    HINTED = 1
    NAMED = 2


def is_leftover(name: str) -> bool:
    return _LEFTOVER.search(name) is not None


def by_name(stem: str) -> tuple[Doubt, str]:
    """For a file's path without its shard's number and suffix: what else it may be."""
    stem = PurePosixPath(stem).name
    for kind in _KINDS:
        if re.search(kind.names, stem, re.I):
            return Doubt.NAMED, kind.what
    for kind in _KINDS:
        if kind.hints and re.search(kind.hints, stem, re.I):
            return Doubt.HINTED, kind.what
    return Doubt.NONE, ""


def by_keys(metadata: Mapping[str, Any]) -> str:
    """What a file says that it is, or nothing for a model."""
    stated = metadata.get("general.type") or "model"
    found = stated, metadata.get("general.architecture")
    kinds = (kind.what for name in found for kind in _KINDS if name in kind.types)
    return next(kinds, "" if stated == "model" else f"of type {stated}")


def by_header(path: Path) -> str:
    """What a local file is, or nothing for a model. A broken file may be the model."""
    try:
        header = read_header(path)
    except GGUFError:
        return ""
    if (what := by_keys(header.metadata)) or header.metadata.get("split.count"):
        return what  # a shard may hold any of the tensors, or none
    names = [tensor.name for tensor in header.tensors]
    if not names:
        return _VOCABULARY.what
    is_mtp = any(".nextn." in name for name in names)
    return _DRAFT.what if is_mtp and "blk.0.attn_norm.weight" not in names else ""
