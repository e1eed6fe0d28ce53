# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lists a hub's repository, and downloads files into huggingface_hub's own cache."""

import contextlib
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import regex as re
from tqdm import tqdm

from vllm.transformers_utils.gguf.errors import GGUFError, printable
from vllm.transformers_utils.gguf.sources.blobs import has_sha256, resume_blob
from vllm.transformers_utils.gguf.sources.transfer import download_in_parallel

GO_ONLINE = "To download, connect to the hub and unset HF_HUB_OFFLINE"

_UNREACHABLE = "the hub cannot be reached"
_LATER = "Try again later. After `hf auth login`, the hub allows more requests"
_ABSENT = "there is no such file here"
_COMMIT = re.compile("[0-9a-f]{40}")
_SHA_256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None
    token: bool | str | None = None
    cache_dir: str | None = None


NO_OPTIONS = HubOptions()


def _is_busy(status: int) -> bool:
    waits = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS
    return status in waits or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


class Repository:
    """One commit of a repository. While the hub is out of reach, what the cache has.

    Every retry is huggingface_hub's, which also honours the hub's rate limits.
    """

    def __init__(self, reference: str, name: str, options: HubOptions) -> None:
        from huggingface_hub import HfApi, constants, errors
        from huggingface_hub.file_download import repo_folder_name

        self.reference, self.name, self.options = reference, name, options
        self.api = HfApi(token=options.token)
        self.cache = Path(options.cache_dir or constants.HF_HUB_CACHE).expanduser()
        self.out_of_reach, self.remedy = "HF_HUB_OFFLINE is set", GO_ONLINE
        self.commit, self._has_waited = "", False
        self.files: list[str] = []
        with self._explained():
            folder = repo_folder_name(repo_id=name, repo_type="model")
            self.folder = self.cache.absolute() / folder
            with contextlib.suppress(errors.RevisionResolutionError):
                self._list_the_cache()
            if self.files:  # these may do, so a busy hub is not waited for yet
                self._list_the_hub(max_retries=0)
        if not self.files:
            self.wait_for_the_hub()
        if not self.commit:
            cause = f"{_ABSENT} or in the hub's cache, and {self.out_of_reach}"
            raise GGUFError(reference, cause, self.remedy)

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshots" / self.commit

    def wait_for_the_hub(self) -> None:
        """For when the cache will not do. `out_of_reach` may stay set."""
        if not self._has_waited:
            self._has_waited = True
            with self._explained():
                self._list_the_hub()

    def _list_the_cache(self) -> None:
        self.commit = self.api.resolve_revision(
            self.name,
            revision=self.options.revision,
            cache_dir=self.cache,
            local_files_only=True,
        ).resolved
        paths = filter(Path.is_file, self.snapshot.rglob("*"))
        self.files = [str(path.relative_to(self.snapshot)) for path in paths]

    def _list_the_hub(self, **patience: Any) -> None:
        """Makes the request of `HfApi.model_info`, which itself never retries."""
        import httpx2
        from huggingface_hub import constants, errors, utils

        if is_offline():
            return
        url = f"{self.api.endpoint}/api/models/{self.name}"
        if revision := self.options.revision:
            url += f"/revision/{quote(revision, safe='')}"
        options = {"headers": self._headers(), "timeout": constants.HF_HUB_ETAG_TIMEOUT}
        try:
            reply = utils.http_backoff("GET", url, **options, **patience)
            utils.hf_raise_for_status(reply)
        except httpx2.TransportError:
            self.out_of_reach, self.remedy = _UNREACHABLE, GO_ONLINE
        except errors.HfHubHTTPError as error:
            if not _is_busy(status := error.response.status_code):
                raise
            self.out_of_reach = f"{_UNREACHABLE} for now (HTTP {status})"
            self.remedy = _LATER
        else:
            self._take_listing(reply.json())

    def _take_listing(self, listing: Any) -> None:
        commit = isinstance(listing, dict) and listing.get("sha")
        if not _COMMIT.fullmatch(str(commit)):
            raise ValueError("the hub's listing names no commit")
        self.commit, self.out_of_reach = str(commit), ""
        self.files = [file["rfilename"] for file in listing.get("siblings") or ()]
        if not self.files:
            self.files = self.api.list_repo_files(self.name, revision=self.commit)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import httpx2
        from huggingface_hub import errors

        try:
            yield
            return
        except errors.GatedRepoError:
            cause = f"the hub's repository {self.name} is gated"
            remedy = "Accept its terms there, and log in with `hf auth login`"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = f"{_ABSENT}, and the hub shows no repository {self.name}"
            remedy = "Check the name. For a private one, log in with `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"the repository has no revision {self.options.revision}"
            remedy = "Check --revision"
        # hf_xet raises RuntimeError.
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            cause = f"the download failed ({' '.join(str(error).split())})"
            remedy = "Check the network and the disk's space, and run this again"
            if isinstance(error, errors.HfHubHTTPError) and _is_busy(
                error.response.status_code
            ):
                remedy = _LATER
        raise GGUFError(self.reference, cause, remedy) from None

    def download(self, names: list[str]) -> None:
        """Afterwards, these files are in `snapshot`."""
        if missing := [name for name in names if not (self.snapshot / name).exists()]:
            # vLLM's log goes to stdout, where `vllm gguf --json` prints its report.
            print(f"Downloading {self.reference} into {self.cache}.", file=sys.stderr)
            with self._explained():
                download_in_parallel(self._download, missing)
        self._note_the_commit()

    def _note_the_commit(self) -> None:
        """Only after a download, so a failed one leaves the last commit in use."""
        revision = self.options.revision or "main"
        ref = self.folder / "refs" / revision
        with contextlib.suppress(OSError):  # the cache may be read-only
            if revision != self.commit and not (
                ref.exists() and ref.read_text() == self.commit
            ):
                ref.parent.mkdir(parents=True, exist_ok=True)
                # Another start may be reading it.
                (new := Path(f"{ref}.{uuid.uuid4().hex}")).write_text(self.commit)
                new.replace(ref)

    def size(self, name: str) -> int:
        with self._explained():
            return self._metadata(name).size

    def read(self, name: str, start: int, count: int) -> bytes:
        """A part of a file, which is not kept."""
        from huggingface_hub import utils

        with self._explained(), self._request(name, start, count) as reply:
            utils.hf_raise_for_status(reply)
            if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                return reply.read()
        cause = "this hub does not send parts of files"
        raise GGUFError(self.reference, cause, "Download it with `vllm gguf check`")

    def _request(self, name: str, start: int, count: int) -> Any:
        from huggingface_hub import constants, utils

        return utils.http_stream_backoff(
            "GET",
            self._url(name),
            headers=self._headers() | {"Range": f"bytes={start}-{start + count - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )

    def _headers(self) -> dict[str, str]:
        from huggingface_hub import utils

        return utils.build_hf_headers(token=self.options.token)

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, name, revision=self.commit)

    def _metadata(self, name: str) -> Any:
        from huggingface_hub import constants, get_hf_file_metadata

        return get_hf_file_metadata(
            self._url(name),
            token=self.options.token,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            retry_on_errors=True,
        )

    def _download(self, name: str, tqdm_class: type[tqdm]) -> None:
        from huggingface_hub import errors

        metadata = self._metadata(name)
        try:
            self._fetch(name, metadata, tqdm_class)
        except errors.HfHubHTTPError as error:
            if error.response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            # The library's download gives up at a server's error. Its plain requests
            # do not, so one of those waits until the file is served again.
            with self._request(name, 0, 1):
                pass
            self._fetch(name, metadata, tqdm_class)

    def _fetch(self, name: str, metadata: Any, tqdm_class: type[tqdm]) -> None:
        """`hf_hub_download` transfers the file, or links to a blob that is cached."""
        from huggingface_hub.utils._runtime import is_xet_available

        blob = self.folder / "blobs" / str(metadata.etag)
        has_checksum = _SHA_256.fullmatch(metadata.etag or "") is not None
        if has_checksum and not blob.exists():
            self._resume(name, blob, metadata.size, tqdm_class)
        # Xet addresses chunks by their hashes. Over HTTP, only the size is checked.
        uses_xet = metadata.xet_file_data and is_xet_available()
        needs_verification = has_checksum and not uses_xet and not blob.exists()
        self.api.hf_hub_download(
            self.name,
            name,
            revision=self.commit,
            cache_dir=self.cache,
            tqdm_class=tqdm_class,
        )
        # A concurrent download may be replacing the symlink. Without symlinks, the
        # blob has been moved into the snapshot.
        path = blob if blob.exists() else self.snapshot / name
        if needs_verification and not has_sha256(path, blob.name):
            (self.snapshot / name).unlink(missing_ok=True)
            blob.unlink(missing_ok=True)
            cause = f"the download of {name} does not match the hub's checksum"
            raise GGUFError(self.reference, cause, "Run this again")

    def _resume(
        self, name: str, blob: Path, size: int | None, tqdm_class: type[tqdm]
    ) -> None:
        from huggingface_hub import constants, file_download

        def append_remainder(file: BinaryIO) -> None:
            if size and file.tell() < size:
                file_download.http_get(
                    self._url(name),
                    file,
                    resume_size=file.tell(),
                    headers=self._headers(),
                    expected_size=size,
                    displayed_filename=printable(name),
                    tqdm_class=tqdm_class,
                )

        # The hub serves larger files only through Xet.
        if size and size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            resume_blob(blob, append_remainder)
