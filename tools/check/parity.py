#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Check a running OpenAI-compatible vLLM server against a fixture's reference.

For each prompt it checks prefill against the reference's logprobs, and decode (after a
prefix-cache hit) against that prefill. It also checks the tokenizer and the chat
template. Exits 0 if everything holds. Needs only numpy.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

TOP = 20
# Rounding can flip an expert or a selected token and spoil a row,
# so limits apply to medians of rows.
WINDOW_ROWS = 24

Row = dict[int, float]


@dataclass(frozen=True)
class Result:
    name: str
    holds: bool
    detail: str


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.model = self.call("/v1/models")["data"][0]["id"]

    def call(self, route: str, **body: Any) -> Any:
        data = json.dumps({"model": self.model, **body}).encode() if body else None
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        try:
            with self.opener.open(request, timeout=3600) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            sys.exit(
                f"{route} answered {error.code}: "
                f"{error.read().decode(errors='replace')[:300]}"
            )
        except OSError as error:
            sys.exit(f"{self.url}{route} did not answer: {error}")

    def prefix_cache_hits(self) -> float:
        with self.opener.open(f"{self.url}/metrics", timeout=60) as reply:
            lines = reply.read().decode().splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith("vllm:prefix_cache_hits_total")
        )

    def complete(self, ids: list[int], tokens: int, **options: Any) -> Any:
        reply = self.call(
            "/v1/completions",
            prompt=ids,
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            **options,
        )
        return reply["choices"][0]

    def generate(self, ids: list[int], tokens: int) -> tuple[list[int], list[Row]]:
        reply = self.complete(
            ids, tokens, logprobs=TOP, return_tokens_as_token_ids=True
        )["logprobs"]
        rows = [
            {token_id(token): value for token, value in row.items()}
            for row in reply["top_logprobs"]
        ]
        return [token_id(token) for token in reply["tokens"]], rows

    def score(self, ids: list[int]) -> list[Row]:
        """Row i is the distribution that follows token i."""
        rows = self.complete(ids, 1, prompt_logprobs=TOP)["prompt_logprobs"][1:]
        return [
            {int(token): entry["logprob"] for token, entry in row.items()}
            for row in rows
        ]


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def token_id(label: str) -> int:
    return int(label.removeprefix("token_id:"))


def row_error(row: Row, expected: Row) -> float:
    """The mean absolute difference of the logprobs that both rows report."""
    differences = [
        abs(value - expected[token])
        for token, value in row.items()
        if token in expected
    ]
    if len(differences) < TOP // 4 or not np.isfinite(differences).all():
        return np.inf
    return float(np.mean(differences))


def median_errors(rows: list[Row], expected: list[Row]) -> tuple[float, float]:
    """The median error over all rows, and over the worst window of rows."""
    errors = np.array([row_error(*pair) for pair in zip(rows, expected, strict=True)])
    windows = np.array_split(errors, max(1, len(errors) // WINDOW_ROWS))
    return float(np.median(errors)), float(max(np.median(window) for window in windows))


def check_prompt(
    server: Server, fixture: Path, prompt: str, tokens: int
) -> list[Result]:
    with np.load(fixture / "reference.npz") as reference:
        ids, rows, logprobs = (
            reference[f"{prompt}.{part}"].tolist()
            for part in ("ids", "rows", "logprobs")
        )
    server.complete(ids[:-1], 1)  # leaves a prefix in the cache
    generated, decoded = server.generate(ids, tokens)
    scored = server.score(ids + generated)

    prefill, window = median_errors(
        [scored[row] for row in rows], [dict(enumerate(row)) for row in logprobs]
    )
    decode, _ = median_errors(decoded, scored[len(ids) - 1 :])
    limits = read_json(fixture / "limits.json")[prompt]
    results = [
        Result(
            f"{prompt} {name}",
            error < limits[name],
            f"error {error:.3f}, limit {limits[name]}",
        )
        for name, error in {
            "prefill": prefill,
            "worst window": window,
            "decode": decode,
        }.items()
    ]
    best = sum(
        row[token] == max(row.values())
        for token, row in zip(generated, decoded, strict=True)
    )
    return [
        *results,
        Result(
            f"{prompt} greedy",
            best == tokens,
            f"{best} of {tokens} tokens are their row's best",
        ),
    ]


def check_tokenizer(server: Server, cases: dict[str, Any]) -> Iterator[Result]:
    wrong = [
        c["text"]
        for c in cases["texts"]
        if server.call("/tokenize", prompt=c["text"])["tokens"] != c["ids"]
    ]
    yield Result(
        "tokenizer",
        not wrong,
        f"{len(wrong)} of {len(cases['texts'])} texts differ {wrong[:2] or ''}",
    )
    chat = server.call("/tokenize", messages=cases["chat"]["messages"])["tokens"]
    yield Result(
        "chat template",
        chat == cases["chat"]["ids"],
        f"{len(chat)} ids, {len(cases['chat']['ids'])} expected",
    )
    forced = [
        server.call(
            "/v1/completions",
            prompt=[1, 2, 3],
            max_tokens=4,
            temperature=0,
            logit_bias={str(stop): 100},
        )
        for stop in cases["stop_ids"]
    ]
    stopped = sum(reply["choices"][0]["finish_reason"] == "stop" for reply in forced)
    yield Result(
        "stop tokens",
        stopped == len(forced),
        f"{stopped} of {len(forced)} end the answer",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixture", type=Path, help="the fixture's folder")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompts", nargs="+", help="check only these prompts")
    parser.add_argument(
        "--tokens", type=int, default=32, help="tokens to decode for each prompt"
    )
    parser.add_argument(
        "--together", action="store_true", help="send each prompt twice, all at once"
    )
    args = parser.parse_args()

    prompts = args.prompts or list(read_json(args.fixture / "limits.json"))
    if args.together:
        prompts = prompts * 2
    server = Server(args.url)
    hits_before = server.prefix_cache_hits()
    with ThreadPoolExecutor(len(prompts) if args.together else 1) as pool:
        checked = pool.map(
            lambda prompt: check_prompt(server, args.fixture, prompt, args.tokens),
            prompts,
        )
        results = [result for group in checked for result in group]
    if "long" in prompts:  # the others may fill no whole cache block
        hits = server.prefix_cache_hits() - hits_before
        results.append(Result("prefix cache", hits > 0, f"{hits:.0f} tokens reused"))
    results += check_tokenizer(server, read_json(args.fixture / "tokenizer_cases.json"))

    for result in results:
        print(f"{'ok  ' if result.holds else 'FAIL'} {result.name}: {result.detail}")
    failed = [result.name for result in results if not result.holds]
    print(
        f"{args.fixture.name}: "
        f"{len(results) - len(failed)} of {len(results)} checks hold",
        *failed,
        sep="; ",
    )
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
