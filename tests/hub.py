# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model hub on loopback, with as much of the API as a download needs."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "org/Model-GGUF"
# In seconds. Each is both an environment variable and a constant of huggingface_hub.
TIMEOUTS = {"HF_HUB_ETAG_TIMEOUT": 30, "HF_HUB_DOWNLOAD_TIMEOUT": 30}


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # the client cancelled
                self.wfile.write(body[:sent])

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        kind = "listing" if path.startswith("/api/") else self.command
        if status := next(hub.busy.get(kind, iter(())), None):
            return self.reply(status)
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, path)) or match[1] != REPOSITORY:
            return self.refuse(404, "RepoNotFound")
        _, action, wanted, name = match.groups()
        found = [r for r in hub.revisions if (wanted or "main") in (r, commit_of(r))]
        if not found:
            return self.refuse(404, "RevisionNotFound")
        files, commit = hub.revisions[found[0]], commit_of(found[0])
        if action == "resolve":
            return self.send_file(files, name, commit)
        siblings = [{"rfilename": name} for name in files]
        body = {"id": REPOSITORY, "sha": commit, "siblings": siblings}
        if action == "tree":
            body = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in files.items()
            ]
        self.reply(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def send_file(self, files, name, commit):
        hub = self.server
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(403, "GatedRepo")
        if (data := files.get(name)) is None:
            return self.refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if hub.has_xet:
            headers["X-Xet-Hash"] = hashlib.sha256(b"xet" + data).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/xet-read-token"
        if self.command == "HEAD":
            return self.reply(200, data, headers)
        asked = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, stop = int(asked[0]), int(asked[1] or len(data) - 1) + 1
        hub.downloads.append((name, start))
        hub.bytes_asked += stop - start
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "refuse":
            return self.reply(400)
        if fault == "corrupt":
            data = data[:-1] + bytes([data[-1] ^ 1])
        if is_part := "Range" in self.headers:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        sent = len(data) // 2 if fault == "drop" else None
        self.reply(206 if is_part else 200, data[start:stop], headers, sent)


class Hub(ThreadingHTTPServer):
    def __init__(self, revisions):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = revisions
        """For each one, the contents of its files by name."""
        self.requests = self.bytes_asked = 0
        self.downloads = []
        """Each file that was asked for, and from which byte."""
        self.faults = []
        """What happens to the next downloads."""
        self.busy = {}
        """For "listing", "HEAD" or "GET", an iterator of the next replies' statuses."""
        self.token = None
        self.has_xet = False
        """Whether file metadata has Xet's headers. No Xet storage is served."""

    def stop(self):
        self.shutdown()
        self.server_close()

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        } | {name: str(seconds) for name, seconds in TIMEOUTS.items()}


@contextlib.contextmanager
def running_hub(**revisions):
    hub = Hub(revisions)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        with mock.patch.multiple(constants, **TIMEOUTS):
            yield hub
    finally:
        hub.stop()
