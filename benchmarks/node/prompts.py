# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prompts of real text, since random tokens would mislead both the router and MTP."""

import itertools
import json
from typing import Any

from tools.build.upstream import ROOT
from tools.check.server import Client

_SOURCES = (("docs", "*.md"), ("vllm", "*.py"), ("csrc", "*.h"), ("tests", "*.py"))


def served_model(server: Client) -> dict[str, Any]:
    return json.loads(server.get("/v1/models"))["data"][0]


def longest_context(server: Client) -> int:
    return served_model(server)["max_model_len"]


def corpus(server: Client, tokens: int) -> list[int]:
    """This project's manual and then its source, repeated only if they run out."""
    paths = (p for top, kind in _SOURCES for p in sorted((ROOT / top).rglob(kind)))
    ids: list[int] = []
    for path in itertools.cycle(paths):
        if len(ids) >= tokens:
            break
        text = path.read_text("utf-8")
        ids += server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    return ids[:tokens]
