# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sends a running server every sampling setting, at and past its limits.

A request may be answered, or refused with a 400. Anything else is a fault, and so is a
server that does not answer afterwards. Each extreme value is sent alone, then random
mixtures follow. A mixture follows from its seed: `--first SEED --cases 1` repeats one.

Only a server with --enable-scale-out takes every field of `SamplingParams`.
"""

import argparse
import http.client
import itertools
import json
import random
import re
import sys
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tools.check import request_values

# The first takes `SamplingParams` as it is, and so the most fields.
TOKENS, TEXT, CHAT = "/inference/v1/generate", "/v1/completions", "/v1/chat/completions"
ANSWERED, REFUSED, FAULT = "answered", "refused", "faults"

_ENVELOPE, _OPENAI = request_values.envelope_values(), request_values.openai_values()
_MOST_CHUNKS = 8  # of a stream, before the client hangs up
# These may force a token that `allowed_token_ids` lacks.
_OVERRULING = {"structured_outputs", "thinking_token_budget", "trace_decode_token_ids"}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    settings: dict[str, Any]
    prompt_length: int = request_values.PROMPT_LENGTH

    def body(self) -> dict[str, Any]:
        settings = {"max_tokens": 2} | self.settings
        if settings["max_tokens"] is None or settings["max_tokens"] > _MOST_CHUNKS:
            settings |= {"stream": True, "stream_interval": 1}  # or it could take hours
        prompt = [1 + index % 50 for index in range(self.prompt_length)]
        if self.route == TOKENS:
            outer = {name: settings.pop(name) for name in _ENVELOPE if name in settings}
            return outer | {"token_ids": prompt, "sampling_params": settings}
        settings["return_token_ids"] = True
        if self.route == TEXT:
            return settings | {"prompt": prompt}
        if (count := settings.get("logprobs")) is not None:
            settings |= {"logprobs": True, "top_logprobs": count}
        return settings | {
            "messages": [{"role": "user", "content": "a " * len(prompt)}]
        }


def extremes(vocab_size: int, widest: str = TOKENS) -> Iterator[Case]:
    """Each extreme value alone, and each known conflict."""
    tables = request_values.sampling_values(vocab_size) | _ENVELOPE, _OPENAI
    for route, table in zip((widest, CHAT), tables, strict=True):
        for field, (_, values) in table.items():
            for index, value in enumerate(values):
                yield Case(f"{field} {index}", route, {field: value})
    for index, settings in enumerate(request_values.conflicts()):
        yield Case(f"conflict {index}", widest, settings)


def mixture(vocab_size: int, seed: int, widest: str = TOKENS) -> Case:
    rng = random.Random(seed)
    route = rng.choice([widest, widest, TEXT, CHAT])
    table = request_values.sampling_values(vocab_size) | _ENVELOPE
    table |= {} if route == TOKENS else _OPENAI
    settings = {}
    for field in rng.sample(sorted(table), rng.randint(2, 12)):
        ordinary, extreme = table[field]
        if values := extreme if extreme and rng.random() < 0.15 else ordinary:
            settings[field] = rng.choice(values)
    if rng.random() < 0.2:
        settings["temperature"] = 0
    length = rng.choice([1, 2, 17, 40, *[request_values.PROMPT_LENGTH] * 4])
    return Case(f"seed {seed}", route, settings, length)


def _post(url: str, body: dict[str, Any], seconds: float) -> list[dict[str, Any]]:
    """The reply, or a stream's first chunks. An error is a reply too."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with _opener.open(request, timeout=seconds) as reply:
            if not body.get("stream"):
                return [json.load(reply)]
            chunks = (line[6:] for line in reply if line.startswith(b"data: {"))
            return list(map(json.loads, itertools.islice(chunks, _MOST_CHUNKS)))
    except urllib.error.HTTPError as error:
        message = error.read().decode(errors="replace")
        return [{"error": {"code": error.code, "message": message}}]
    except (OSError, http.client.HTTPException) as error:
        return [{"error": {"code": None, "message": repr(error)}}]


@dataclass(frozen=True)
class Target:
    url: str
    seconds: float = 600
    """After which a silent server counts as hung."""

    def vocab_size(self) -> int:
        """As the server states it when it refuses a token."""
        body = Case("", TEXT, {"logit_bias": {-1: 1}}).body()
        reply = str(_post(self.url + TEXT, body, self.seconds))
        if not (match := re.search(r"Vocabulary size: (\d+)", reply)):
            raise RuntimeError(f"{self.url} is no vLLM that generates: {reply}")
        return int(match[1])

    def widest_route(self) -> str:
        """Of the routes that are enabled, the one that takes the most fields."""
        (reply,) = _post(self.url + TOKENS, Case("", TOKENS, {}).body(), self.seconds)
        return TEXT if reply.get("error", {}).get("code") == 403 else TOKENS

    def outcome(self, case: Case) -> tuple[str, str]:
        """How the request ended, and the details."""
        replies = _post(self.url + case.route, case.body(), self.seconds)
        if error := next((r["error"] for r in replies if r.get("error")), None):
            if error["code"] == 400:
                return REFUSED, error["message"]
            return FAULT, f"{error['code']}: {error['message']}"
        if not (choices := [c for reply in replies for c in reply["choices"]]):
            return FAULT, "The reply is empty."
        tokens = {
            token for choice in choices for token in choice.get("token_ids") or ()
        }
        allowed = set(case.settings.get("allowed_token_ids") or tokens)
        if tokens - allowed and _OVERRULING.isdisjoint(case.settings):
            return FAULT, f"The tokens {tokens - allowed} were not allowed."
        return ANSWERED, ""

    def run(self, cases: Iterable[Case], clients: int = 8) -> dict[str, list[str]]:
        """Describes each case, under its outcome. A plain request comes last."""
        found: dict[str, list[str]] = defaultdict(list)

        def send(case: Case) -> None:
            outcome, details = self.outcome(case)
            line = f"{case.name} at {case.route}: {case.settings!a:.400} {details:.300}"
            found[outcome].append(line)

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(send, cases))
        send(Case("afterwards", TEXT, {}))
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of your own server, such as http://127.0.0.1:8000")
    parser.add_argument("--first", type=int, help="the first seed; skips the extremes")
    parser.add_argument("--cases", type=int, default=2000, help="how many mixtures")
    parser.add_argument("--clients", type=int, default=8)
    args = parser.parse_args()
    target = Target(args.url.rstrip("/"))
    size, widest, first = target.vocab_size(), target.widest_route(), args.first or 0
    if widest != TOKENS:
        print(f"{TOKENS} is off, so only the OpenAI routes' fields are tried.")
    cases = list(extremes(size, widest)) if args.first is None else []
    cases += [mixture(size, seed, widest) for seed in range(first, first + args.cases)]
    found = target.run(cases, args.clients)
    for line in found[FAULT][:30]:  # after the engine's death, all the rest fail too
        print(line)
    print(", ".join(f"{len(lines)} {outcome}" for outcome, lines in found.items()))
    sys.exit(bool(found[FAULT]))


if __name__ == "__main__":
    main()
