# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From a reference to a model whose headers have been read and checked."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.header import DOWNLOAD_AGAIN, read_header
from vllm.transformers_utils.gguf.format.model import GGUFModel
from vllm.transformers_utils.gguf.format.shards import read_shards, shard_names
from vllm.transformers_utils.gguf.sources.byte_parts import refuse_part
from vllm.transformers_utils.gguf.sources.hub import NO_OPTIONS, HubOptions
from vllm.transformers_utils.gguf.sources.references import locate


@contextlib.contextmanager
def _located(reference: str, options: HubOptions, first_only: bool) -> Iterator[Path]:
    path = locate(reference, options, first_only=first_only)
    try:
        yield path
    except GGUFError as error:
        if error.remedy == DOWNLOAD_AGAIN:  # which would not help with a part
            refuse_part(Path(str(error.source)))
        raise


def open_model(reference: str, options: HubOptions = NO_OPTIONS) -> GGUFModel:
    """Opens a file, any shard of a split model, or a model in a folder or on a hub."""
    with _located(reference, options, first_only=False) as path:
        headers = read_shards(path)
    return GGUFModel(
        [header.path for header in headers],
        headers[0].metadata,
        {tensor.name: tensor for header in headers for tensor in header.tensors},
        {str(header.path): header.digest for header in headers},
    )


def open_metadata(reference: str, options: HubOptions = NO_OPTIONS) -> GGUFModel:
    """A model without its tensors. That takes only the first shard."""
    with _located(reference, options, first_only=True) as path:
        first = path.with_name(shard_names(path.name)[0])
        header = read_header(first) if first.exists() else None
        if header is None or header.metadata.get("split.no"):
            header = read_shards(path)[0]
    return GGUFModel([header.path], header.metadata, {})
