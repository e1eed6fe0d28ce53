# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From an adapter's path to its checked factors, in either format."""

import functools
import os
from pathlib import Path
from typing import get_args

import regex as re

from vllm.config.lora import MaxLoRARanks
from vllm.transformers_utils.gguf.adapters import llama_cpp, peft
from vllm.transformers_utils.gguf.adapters.targets import MERGE, Base, Factors
from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.sources.recognition import has_gguf_suffix
from vllm.transformers_utils.gguf.sources.references import is_on_a_hub, locate
from vllm.transformers_utils.repo_utils import hf_api

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
_NAME_ONE = "Name a folder that PEFT saved, or one of llama.cpp's adapter files"


class MissingAdapterError(GGUFError):
    """There is nothing at the path."""


@functools.cache  # every request names its adapter, and must not wait for the hub
def _download(reference: str) -> Path:
    if not _REPOSITORY.fullmatch(reference):  # it also names a file or a quantization
        return locate(reference)
    try:
        return Path(hf_api().snapshot_download(reference))
    except Exception as error:  # the hub's, the network's or the disk's
        reason = type(error).__name__
        cause = f"there is no such folder, nor does the hub give it ({reason})"
        raise MissingAdapterError(reference, cause, "Check its name") from None


def files_of(reference: str) -> list[Path]:
    """One GGUF file, or else PEFT's config and its weights."""
    path = Path(os.path.abspath(os.path.expanduser(reference)))
    if not os.path.exists(path):
        if not is_on_a_hub(reference):
            raise MissingAdapterError(
                path, "there is no such adapter", "Check the path"
            )
        path = _download(reference)
    if not path.is_dir():
        if path.name in (peft.CONFIG, *peft.WEIGHTS):
            raise GGUFError(path, "this is a part of an adapter", "Name its folder")
        return [path]
    try:
        names = sorted(file.name for file in path.iterdir() if file.is_file())
    except OSError as error:
        cause = f"the folder cannot be read ({error.strerror})"
        raise GGUFError(path, cause, "Check its permissions") from None
    weights = [name for name in peft.WEIGHTS if name in names]
    if weights and peft.CONFIG in names:
        return [path / peft.CONFIG, path / weights[0]]
    packed = list(filter(has_gguf_suffix, names))
    if len(packed) == 1:
        return [path / packed[0]]
    if packed:
        cause = f"it holds {len(packed)} GGUF files ({name_some(packed)})"
        raise GGUFError(path, cause, "Name one of them")
    cause = f"it has no {peft.CONFIG if weights else peft.WEIGHTS[0]}"
    raise MissingAdapterError(path, cause, _NAME_ONE)


def fitted(
    source: object, adapter: dict[str, Factors], base: Base
) -> dict[str, Factors]:
    """The factors in the engine's dtype, if they fit its slots."""
    rank, most = max(len(a) for a, _ in adapter.values()), base.options.max_lora_rank
    if rank > most:
        enough = [size for size in get_args(MaxLoRARanks) if size >= rank]
        remedy = f"Start with --max-lora-rank {enough[0]}" if enough else MERGE
        raise GGUFError(
            source, f"its rank, {rank}, is over the limit of {most}", remedy
        )
    result = {}
    for module, factors in adapter.items():
        result[module] = Factors(*(factor.to(base.dtype) for factor in factors))
        if not all(factor.isfinite().all() for factor in result[module]):
            cause = f"its factors for {module} are NaN or infinite as {base.dtype}"
            remedy = "Use another checkpoint of the adapter"
            if all(factor.isfinite().all() for factor in factors):
                remedy = "Start with --dtype bfloat16"
            raise GGUFError(source, cause, remedy)
    return result


def load(reference: str, base: Base) -> dict[str, Factors]:
    """By transformers' names for the modules. The files are only read."""
    first, *weights = files_of(reference)
    if weights:
        return fitted(first.parent, peft.read(first, weights[0], base), base)
    return fitted(first, llama_cpp.read(first, base), base)
