# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The order of the steps. One that fails is recorded, and the next still runs."""

import json
import re
import time
import urllib.error
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.node import answers, checks, prompts, report, speed
from benchmarks.node.checks import Node
from benchmarks.node.markdown import quoted
from benchmarks.node.results import MTP, PLAIN, Outcome, Results, Status, Step
from tools.check.server import Client, Server
from vllm.entrypoints.cli.gguf.plan.projection import DRAFT_TOKENS

# Log lines that the report quotes for its reader. No result depends on them.
_QUOTED_LINES = re.compile(r"ll-reduce|KV cache size|WARNING")


@dataclass(frozen=True)
class Trial:
    """What a server of the real model is asked."""

    questions: list[answers.Question]
    needle: int
    grid: speed.Grid


def _cause(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        hint = " Set VLLM_API_KEY." * (error.code == 401)
        return f"{error.url}: {error}. {error.read().decode(errors='replace')}{hint}"
    return str(error) or type(error).__name__


@dataclass(frozen=True)
class Run:
    node: Node
    results: Results

    def step(self, name: str, action: Callable[[], Outcome]) -> Status:
        print(f"{name}…", flush=True)
        start = time.monotonic()
        try:
            outcome = action()
        except Exception as error:
            cause, _, rest = _cause(error).partition("\n")
            outcome = Outcome(Status.FAILED, cause, rest and quoted(rest))
        self.results.steps[name] = Step(*outcome, time.monotonic() - start)
        print(f"  {outcome.status}: {outcome.summary}", flush=True)
        report.write(self.results, self.node.folder)
        return outcome.status

    def skip(self, name: str, reason: str) -> None:
        """An earlier run's result stays."""
        if name not in self.results.steps:
            self.step(name, lambda: Outcome(Status.SKIPPED, reason))

    def learn(self, *model: str) -> Outcome:
        self.results.facts |= (found := self.node.facts(*model))
        if model:
            mtp = "an" if found["has_mtp"] else "no"
            sizes = f"{found['bytes'] / 1e9:,.3g} GB, {found['layers']} layers"
            return Outcome(Status.PASSED, f"{sizes}, and {mtp} MTP layer.")
        return Outcome(Status.PASSED, f"{len(found['gpus']) or 'No'} GPUs.")

    def _speed(self, server: Client, variant: str, grid: speed.Grid) -> Outcome:
        points = self.results.points[variant] = []
        for point in speed.points(server, grid):
            points.append(point)
            rates = (f"{k} {point.median(k) or 0:,.1f}" for k in ("prefill", "decode"))
            found = point.obstacle or ", ".join(rates)
            print(f"  {point.streams} × {point.context:,}: {found}", flush=True)
            report.write(self.results, self.node.folder)
        count = sum(bool(point.decode) for point in points)
        summary = f"{count} of {len(points)} workloads were measured."
        return Outcome(Status.PASSED if count else Status.FAILED, summary)

    def examine(self, server: Client, variant: str, trial: Trial) -> None:
        self.step(f"Backends {variant}", lambda: checks.check_backends(server))
        self.step(
            f"{report.ANSWERS} {variant}",
            lambda: answers.check(server, trial.questions, trial.needle),
        )
        self.step(f"Speed {variant}", lambda: self._speed(server, variant, trial.grid))

    def running(self, server: Client, trial: Trial) -> None:
        """Measures a server as it is, and leaves it running."""
        variants: list[str] = []

        def reach() -> Outcome:
            name = prompts.served_model(server)["id"]
            version = json.loads(server.get("/version"))["version"]
            variants.append(MTP if speed.has_drafts(server) else PLAIN)
            summary = f"vllm {version} serves {name} {variants[0]}, at {server.url}."
            return Outcome(Status.PASSED, summary)

        if self.step("The running server", reach) == Status.PASSED:
            self.skip(f"Load {variants[0]}", "The server was already running.")
            self.examine(server, variants[0], trial)
            self.skip(
                f"Speed {PLAIN if variants[0] == MTP else MTP}",
                "Start the server that way, and run again with --add.",
            )

    def _load(self, server: Server, seconds: float) -> Outcome:
        start = time.monotonic()
        print(f"  Its log grows in {server.log_path}", flush=True)
        if failure := checks.await_start(server, seconds):
            return failure
        server.post("/v1/completions", prompt=[1], max_tokens=1)
        took = time.monotonic() - start
        summary = f"{took:,.0f} s from launch to the first token"
        if size := self.results.facts.get("bytes"):
            summary += f", or {size / took / 1e9:.2g} GB/s of the files"
        lines = dict.fromkeys(filter(_QUOTED_LINES.search, server.log().splitlines()))
        details = quoted("\n".join(lines)) if lines else ""
        return Outcome(Status.PASSED, f"{summary}.", details)

    def launched(
        self, variant: str, arguments: Sequence[object], trial: Trial, seconds: float
    ) -> None:
        """Loads the model once for all of a variant's steps."""
        if variant == MTP:
            drafts = {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS}
            arguments = [*arguments, "--speculative-config", json.dumps(drafts)]
        self.results.points.pop(variant, None)
        later = [f"{name} {variant}" for name in ("Backends", report.ANSWERS, "Speed")]
        for name in later:
            self.results.steps.pop(name, None)
        with self.node.server(variant.lower().replace(" ", "-"), *arguments) as server:
            load = self.step(f"Load {variant}", lambda: self._load(server, seconds))
            if load == Status.PASSED:
                self.examine(server, variant, trial)
        for name in later:
            self.skip(name, "The server did not start.")
