# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The shards of a split model: their names, and whether they belong together."""

import math
import os
from collections import defaultdict
from pathlib import Path

import regex as re

from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.format.header import Header, read_header

SAME_DOWNLOAD = "Put all shards of one quantization in one folder, with their names"

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_LAYER_WEIGHT = re.compile(r"blk\.(\d{1,9})\.(.+)\.weight", re.ASCII)
_FEWEST_STRANGE_ROLES = 4


def shard_names(name: str) -> list[str]:
    """The names of all shards of the model that this file belongs to."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    numbers = range(1, int(count) + 1)
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in numbers] or [name]


def stem_of(name: str) -> str:
    """A file's name, without the shard's number and the suffix."""
    return match["stem"] if (match := _SHARD.fullmatch(name)) else name[: -len(".gguf")]


def _is_whole(header: Header) -> bool:
    """Whether a file is a whole model. A merged one may look like a first shard."""
    number, count, tensors = (
        header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")
    )
    return count in (None, 0, 1) or (number == 0 and tensors == len(header.tensors))


def _siblings(path: Path) -> list[Path]:
    """The paths of all shards, in the folder of this one.

    A symbolic link is followed only until it has a shard's name. In a hub's cache, that
    name links on to a blob named by its hash, which says nothing of the other shards.
    """
    while path.is_symlink() and path.exists() and not _SHARD.fullmatch(path.name):
        path = path.parent / os.readlink(path)
    return [path.with_name(name) for name in shard_names(path.name)]


def _check_numbers(headers: list[Header]) -> None:
    for number, header in enumerate(headers):
        index, count = (header.metadata.get(f"split.{key}") for key in ("no", "count"))
        if (index, count) != (number, len(headers)):
            cause = f"its name does not fit its header (split.no {index} of {count})"
            raise GGUFError(header.path, cause, SAME_DOWNLOAD)


def _check_keys(first: Header, others: list[Header]) -> None:
    for header in others:
        for key, value in header.metadata.items():
            own = key in ("split.no", "general.alignment")
            if not own and first.metadata.get(key, value) != value:
                cause = (
                    f"this shard is of another model or quantization than "
                    f"{first.path.name}: their keys {key} differ"
                )
                raise GGUFError(header.path, cause, SAME_DOWNLOAD)


def _check_tensors(headers: list[Header]) -> None:
    owners: dict[str, Header] = {}
    for header in headers:
        for tensor in header.tensors:
            if (owner := owners.setdefault(tensor.name, header)) is not header:
                cause = (
                    f"the model has the tensor {tensor.name} twice: here and in "
                    f"{owner.path.name}"
                )
                raise GGUFError(header.path, cause, SAME_DOWNLOAD)
    stated = headers[0].metadata.get("split.tensors.count", len(owners))
    if stated != len(owners):
        cause = f"it expects {stated} tensors in all, but the shards hold {len(owners)}"
        raise GGUFError(headers[0].path, cause, SAME_DOWNLOAD)


def _types_by_role(header: Header, layers: float) -> dict[str, set[str]]:
    types = defaultdict(set)
    for tensor in header.tensors:
        match = _LAYER_WEIGHT.fullmatch(tensor.name)
        if match and int(match[1]) < layers and tensor.type_name != "F32":
            types[match[2]].add(tensor.type_name)
    return types


def _check_types(headers: list[Header]) -> None:
    """Refuses a shard that was taken from another quantization of the same model.

    No key says which quantization a shard is from, so this compares the tensors' types
    by role, which is a name without its layer, such as `attn_q`. A quantizer gives some
    roles more bits in some layers, and often in the whole MTP layer. So a shard is
    refused only if most of its roles have types that they have in no other shard.
    """
    metadata = headers[0].metadata
    blocks, drafts = (
        metadata.get(f"{metadata.get('general.architecture')}.{key}", 0)
        for key in ("block_count", "nextn_predict_layers")
    )
    layers = blocks - drafts if type(blocks) is type(drafts) is int else math.inf
    found = [_types_by_role(header, layers) for header in headers]
    for index in reversed(range(len(headers))):
        mine, others = found[index], found[:index] + found[index + 1 :]
        theirs = {r: set().union(*(o.get(r, ()) for o in others)) for r in mine}
        shared = [role for role in mine if theirs[role]]
        strange = [role for role in shared if mine[role].isdisjoint(theirs[role])]
        if len(strange) >= max(_FEWEST_STRANGE_ROLES, len(shared) // 2 + 1):
            here, there = (name_some(sorted(t[strange[0]])) for t in (mine, theirs))
            cause = (
                f"this shard is of another quantization: {strange[0]} is {here} here "
                f"and {there} in the others, and {len(strange) - 1} more roles differ"
            )
            remedy = "If the mix is meant, join them with `llama-gguf-split --merge`"
            raise GGUFError(headers[index].path, cause, f"{SAME_DOWNLOAD}. {remedy}")


def read_shards(path: Path) -> list[Header]:
    """The headers of the model that a file belongs to, in order."""
    named = read_header(path) if path.exists() else None
    if named and _is_whole(named):
        return [named]
    paths = _siblings(path)
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise GGUFError(path, f"missing shards: {name_some(missing)}", SAME_DOWNLOAD)
    headers = [named if named and p == path else read_header(p) for p in paths]
    _check_numbers(headers)
    _check_keys(headers[0], headers[1:])
    _check_tensors(headers)
    _check_types(headers)
    return headers
