# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs `vllm serve` on loopback, for the demo, the tests and the benchmarks."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client.parser import text_string_to_metric_families

if TYPE_CHECKING:
    from vllm.kernels.common.backend_status import BackendRecord

VLLM = Path(sys.executable).with_name("vllm")
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    url: str

    def _headers(self) -> dict[str, str]:
        return {}

    def log(self) -> str:
        return ""

    def get(self, route: str) -> str:
        request = urllib.request.Request(self.url + route, headers=self._headers())
        with _opener.open(request, timeout=60) as reply:
            return reply.read().decode()

    def open(self, route: str, **body: Any) -> http.client.HTTPResponse:
        """Posts a request, and returns its reply unread."""
        headers = self._headers() | {"Content-Type": "application/json"}
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), headers
        )
        return _opener.open(request, timeout=3600)

    def post(self, route: str, **body: Any) -> Any:
        with self.open(route, **body) as reply:
            return json.load(reply)

    def metric(self, name: str) -> float:
        """The first sample that matches `name`, a pattern for what follows `vllm:`."""
        if not (
            match := re.search(rf"^vllm:{name}.* (\S+)$", self.get("/metrics"), re.M)
        ):
            raise KeyError(name)
        return float(match[1])

    def get_backends(self) -> list["BackendRecord"]:
        """Which backend serves each operator, on any rank of any engine."""
        # Importing vllm loads torch, which most clients do not need.
        from vllm.kernels.common.backend_status import BackendRecord

        return sorted(
            {
                BackendRecord.from_labels(sample.labels)
                for family in text_string_to_metric_families(self.get("/metrics"))
                for sample in family.samples
                if sample.name == "vllm:gguf_backend_info"
            }
        )


@dataclass(frozen=True)
class Remote(Client):
    """A server that someone else has started."""

    url: str
    api_key: str | None = None

    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


@dataclass(frozen=True)
class Server(Client):
    process: subprocess.Popen[bytes]
    url: str
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until_ready(self, seconds: float = 1800) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get("/health")
                return
            except OSError:
                time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self.log()[-8000:]}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """`process` must have been started with `start_new_session=True`."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def launch(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    program: Sequence[object] = (),
) -> Iterator[Server]:
    """Starts a server without waiting for it, and ends all its processes afterwards.

    Without a `program`, it runs whatever `VLLM` names at that moment.
    """
    port, program = free_port(), program or [VLLM]
    command = [*program, "serve", *arguments, "--host", "127.0.0.1", "--port", port]
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **LOOPBACK, **(env or {})},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield Server(process, f"http://127.0.0.1:{port}", Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            kill_process_group(process)
            process.wait()


@contextlib.contextmanager
def serve(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    program: Sequence[object] = (),
) -> Iterator[Server]:
    with launch(*arguments, env=env, program=program) as server:
        server.wait_until_ready()
        yield server
