# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A hub's model without its download, for the commands that read only headers."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.format.header import (
    MAX_HEADER_BYTES,
    Header,
    read_header,
)
from vllm.transformers_utils.gguf.format.model import FREQUENCY_FACTORS
from vllm.transformers_utils.gguf.sources.hub import HubOptions, Repository
from vllm.transformers_utils.gguf.sources.references import find_on_hub, is_on_a_hub

_FIRST_BYTES = 1 << 18


def _fill(path: Path, repository: Repository, name: str, start: int, stop: int) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.write(repository.read(name, start, stop - start))


def _copy_header(path: Path, repository: Repository, name: str) -> Header:
    """Downloads a file's header into a sparse file of the true size.

    A header does not state its length, so this fetches more and more until it parses.
    """
    with path.open("wb") as file:
        file.truncate(size := repository.size(name))
    copied, most = 0, min(size, MAX_HEADER_BYTES)
    while copied < most:
        start, copied = copied, min(max(_FIRST_BYTES, 4 * copied), most)
        _fill(path, repository, name, start, copied)
        with contextlib.suppress(GGUFError):
            if (header := read_header(path)).digest.size <= copied:
                return header
    return read_header(path)


@contextlib.contextmanager
def preview(reference: str, options: HubOptions) -> Iterator[str]:
    """Yields a reference with the model's headers. Its weights may read as zeros."""
    if not is_on_a_hub(reference):
        yield reference
        return
    repository, names = find_on_hub(reference, options)
    there = [name for name in names if name in repository.files]
    if all((repository.snapshot / name).exists() for name in there):
        yield reference
        return
    with tempfile.TemporaryDirectory(prefix="vllm-gguf-") as folder:
        paths = {name: Path(folder, PurePosixPath(name).name) for name in names}
        try:
            for name in there:
                for tensor in _copy_header(paths[name], repository, name).tensors:
                    if tensor.name == FREQUENCY_FACTORS:
                        stop = tensor.offset + min(tensor.nbytes, _FIRST_BYTES)
                        _fill(paths[name], repository, name, tensor.offset, stop)
            yield str(paths[names[0]])
        except GGUFError as error:
            origins = {str(p): f"{repository.name}/{n}" for n, p in paths.items()}
            source = origins.get(str(error.source), error.source)
            raise GGUFError(source, error.cause, error.remedy) from None
