# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a model's answers are sane: known facts, and one fact from a long prompt."""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.node import prompts
from benchmarks.node.markdown import row, table
from benchmarks.node.results import Outcome, Status
from tools.check.server import Client

QUESTIONS = Path(__file__).with_name("questions.txt")
# A model may reason before it answers.
_ANSWER_TOKENS = 2048
# For the chat template, and the question about the needle.
_FRAME_TOKENS = 128


class Question(NamedTuple):
    text: str
    expected: str
    """What the answer must hold, in any case."""
    label: str = ""


def read(path: Path) -> list[Question]:
    """Each paragraph is a question and its answer. After ` | ` come other wordings."""
    questions = []
    for paragraph in re.split(r"\n\s*\n", path.read_text("utf-8-sig").strip()):
        match paragraph.strip().splitlines():
            case [question, answer]:
                questions.append(Question(question.split(" | ")[0], answer.strip()))
            case [_, *_]:
                raise ValueError(
                    f"the paragraph {paragraph.strip()[:40]!r} is not two "
                    "lines. Give a question, its answer, and then an empty line."
                )
    if not questions:
        raise ValueError("it is empty. Give a question, and then its answer.")
    return questions


def _needle(server: Client, tokens: int) -> Question:
    """Past the top-k's 2,048 tokens, only a sound indexer finds it."""
    ids, word = (
        prompts.corpus(server, tokens),
        str(10**5 + secrets.randbelow(9 * 10**5)),
    )
    early, late = (
        server.post("/detokenize", tokens=part)["prompt"]
        for part in (ids[: tokens // 4], ids[tokens // 4 :])
    )
    text = (
        f"{early}\n\nThe secret number is {word}.\n\n{late}\n\n"
        "What is the secret number in the text above? Answer with the number alone."
    )
    return Question(text, word, f"A number hidden in {tokens:,} tokens")


def _ask(server: Client, question: Question, room: int) -> str:
    messages = [{"role": "user", "content": question.text}]
    used = server.post("/tokenize", messages=messages)["count"]
    limit = max(1, min(_ANSWER_TOKENS, room - used))
    reply = server.post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=limit
    )
    return reply["choices"][0]["message"]["content"] or ""


def _cell(text: str) -> str:
    return " ".join(text.split())[:160].replace("<", "&lt;")


def check(server: Client, questions: list[Question], needle: int) -> Outcome:
    """Asks the first alone and then all at once, since those take other kernels."""
    room, note = prompts.longest_context(server), ""
    if needle and needle + _FRAME_TOKENS + _ANSWER_TOKENS <= room:
        questions = [*questions, _needle(server, needle)]
    elif needle:
        note = f" A context of {room:,} has no room for the long prompt."
    replies = [_ask(server, questions[0], room)]
    with ThreadPoolExecutor(len(questions)) as pool:
        replies += pool.map(lambda question: _ask(server, question, room), questions)
    rows, right = [table("Question", "Expected", "Answer", "")], 0
    for question, reply in zip([questions[0], *questions], replies, strict=True):
        right += (is_right := question.expected.casefold() in reply.casefold())
        cells = question.label or question.text, question.expected, reply
        verdict = "right" if is_right else "**wrong**"
        rows.append(row(*map(_cell, cells), verdict))
    status = Status.INCOMPLETE if note else Status.PASSED
    return Outcome(
        status if right == len(replies) else Status.FAILED,
        f"{right} of {len(replies)} answers are right.{note}",
        "\n".join(rows),
    )
