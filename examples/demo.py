# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves the example model, asks it a question, and prints the answer and its speed."""

import argparse
import time
from pathlib import Path

from tools.check.server import Server, serve

MODEL = Path(__file__).with_name("tiny-glm5.gguf")


def ask(server: Server, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    start = time.perf_counter()
    reply = server.post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=200
    )
    seconds, tokens = time.perf_counter() - start, reply["usage"]["completion_tokens"]
    return (
        f"Q: {question}\nA: {reply['choices'][0]['message']['content']}\n"
        f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens per second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is this project?")
    question = parser.parse_args().question
    print(f"Starting `vllm serve {MODEL.name}`. That takes about a minute.", flush=True)
    with serve(MODEL) as server:
        ask(server, "Hello!")  # the first request pays for imports and compiling
        print(ask(server, question))


if __name__ == "__main__":
    main()
