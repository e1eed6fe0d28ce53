# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From what a user typed, be it a path, a folder or a hub's model, to a local file."""

import os
import sys
from pathlib import Path

import regex as re

from vllm.transformers_utils.gguf.errors import GGUFError, printable
from vllm.transformers_utils.gguf.format.shards import shard_names
from vllm.transformers_utils.gguf.sources import byte_parts
from vllm.transformers_utils.gguf.sources.choice import choose
from vllm.transformers_utils.gguf.sources.hub import (
    NO_OPTIONS,
    HubOptions,
    Repository,
    is_offline,
)
from vllm.transformers_utils.gguf.sources.recognition import (
    has_gguf_suffix,
    holds_only_gguf,
    holds_other_weights,
    list_folder,
)

_ON_A_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<choice>.+))?")


def _in_folder(folder: Path, choice: str | None) -> Path:
    names = (name for name in list_folder(folder) if not (folder / name).is_dir())
    return folder / choose(str(folder), names, choice, folder)


def _local(reference: str) -> Path | None:
    path = Path(os.path.abspath(os.path.expanduser(reference)))
    if os.path.isdir(path):
        return _in_folder(path, None)
    if os.path.exists(path):
        for name in shard_names(path.name):
            byte_parts.refuse_unjoined(path.with_name(name))
        return path
    folder, _, choice = str(path).rpartition(":")
    if os.path.isdir(folder):
        return _in_folder(Path(folder), choice)
    byte_parts.refuse_unjoined(path)
    return None


def _on_a_hub(reference: str) -> re.Match[str] | None:
    match = _ON_A_HUB.fullmatch(reference)
    if match is None or os.path.exists(match["repository"]):
        return None
    # `models/x.gguf` looks like a repository's name, but is a mistyped path.
    return match if match["choice"] or not has_gguf_suffix(reference) else None


def is_on_a_hub(reference: str) -> bool:
    return not os.path.exists(reference) and _on_a_hub(str(reference)) is not None


def has_only_gguf_weights(model: str, options: HubOptions = NO_OPTIONS) -> bool:
    """Whether a folder or a whole repository has GGUF files, and no other weights."""
    if os.path.isdir(model):
        return holds_only_gguf(list_folder(model))
    repository = Repository(model, model, options)
    has_weights = holds_only_gguf(repository.files) or holds_other_weights(
        repository.files
    )
    if repository.out_of_reach and not has_weights:
        repository.wait_for_the_hub()
    return holds_only_gguf(repository.files)


def _holds(repository: Repository, choice: str | None, first_only: bool) -> bool:
    try:
        names = shard_names(choose(repository.name, repository.files, choice))
    except GGUFError:
        return False
    return set(names[:1] if first_only else names) <= set(repository.files)


def find_on_hub(
    reference: str, options: HubOptions, first_only: bool = False
) -> tuple[Repository, list[str]]:
    """The repository, and the names of all the model's shards, be they there or not."""
    if not (match := _on_a_hub(reference)):
        remedy = "Check the path, or name a model on a hub as org/repo:QUANT"
        raise GGUFError(reference, "there is no such file", remedy)
    repository = Repository(reference, match["repository"], options)
    if repository.out_of_reach and not _holds(repository, match["choice"], first_only):
        repository.wait_for_the_hub()
    try:
        first = choose(repository.name, repository.files, match["choice"])
    except GGUFError as error:
        if not repository.out_of_reach:
            raise
        cause = f"{repository.out_of_reach}, and in the cache {error.cause}"
        raise GGUFError(
            reference, cause, f"{error.remedy}. {repository.remedy}"
        ) from None
    if repository.out_of_reach and not is_offline():
        note = f"Taking {first} from the cache: {repository.out_of_reach}."
        print(printable(note), file=sys.stderr)
    return repository, shard_names(first)


def locate(
    reference: str, options: HubOptions = NO_OPTIONS, *, first_only: bool = False
) -> Path:
    """A local file of the model. From a hub, this downloads its shards or the first."""
    if path := _local(reference):
        return path
    repository, names = find_on_hub(reference, options, first_only)
    wanted = names[:1] if first_only else names
    repository.download([name for name in wanted if name in repository.files])
    return repository.snapshot / names[0]
