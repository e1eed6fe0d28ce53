# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Latency over concurrency by `vllm bench serve`, without MTP and with it.

Options that are not listed here go to `vllm serve`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.build.upstream import ROOT
from tools.check.server import LOOPBACK, VLLM, Server, serve

_COLUMNS = {
    "mtp": "Drafts",
    "max_concurrency": "Streams",
    "output_throughput": "Tokens/s",
    "median_ttft_ms": "First token, ms",
    "p99_ttft_ms": "p99",
    # Time per output token. The gap between arrivals would mislead, since with MTP
    # several tokens arrive at once.
    "median_tpot_ms": "Between tokens, ms",
    "p99_tpot_ms": "p99",
}


def _bench(server: Server, args: argparse.Namespace, streams: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "--base-url": server.url,
            "--model": args.model,
            "--dataset-name": "random",
            "--random-input-len": args.input,
            "--random-output-len": args.output_tokens,
            "--max-concurrency": streams,
            "--num-prompts": args.requests * streams,
            "--num-warmups": streams,
            "--temperature": 0,
            "--result-dir": folder,
            "--result-filename": "result.json",
        }
        command = [str(VLLM), "bench", "serve", "--ignore-eos", "--save-result"]
        command += [str(word) for option in options.items() for word in option]
        env = os.environ | LOOPBACK | {"no_proxy": "127.0.0.1"}
        run = subprocess.run(command, env=env, capture_output=True, text=True)
        path = Path(folder, "result.json")
        result = json.loads(path.read_text()) if path.exists() else {}
    if result.get("completed") != args.requests * streams:
        sys.exit(f"`vllm bench serve` failed:\n{(run.stdout + run.stderr)[-4000:]}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a GGUF reference")
    add("--concurrency", type=int, nargs="+", default=[1, 4, 16, 32])
    add("--mtp", type=int, nargs="+", default=[0, 2], help="drafts a step; 0 for none")
    add("--input", type=int, default=1024, help="tokens of a prompt")
    add("--output-tokens", type=int, default=256)
    add("--requests", type=int, default=4, help="for each stream")
    add("--output", type=Path, default=ROOT / "build/throughput", help="a folder")
    args, extra = parser.parse_known_args()
    args.output.mkdir(parents=True, exist_ok=True)
    # `vllm bench` sends its random tokens as text, which may encode to more tokens.
    context = 2 * args.input + args.output_tokens
    options = ["--no-enable-prefix-caching", "--max-model-len", context]
    options += ["--max-num-seqs", max(args.concurrency), *extra]

    print(f"| {' | '.join(_COLUMNS.values())} |\n{'| --- ' * len(_COLUMNS)}|")
    rows = []
    for drafts in args.mtp:
        mtp = json.dumps({"method": "mtp", "num_speculative_tokens": drafts})
        speculation = ["--speculative-config", mtp] if drafts else []
        with serve(args.model, *options, *speculation) as server:
            for streams in args.concurrency:
                rows.append(_bench(server, args, streams) | {"mtp": drafts})
                cells = (f"{round(rows[-1][key], 1):g}" for key in _COLUMNS)
                print(f"| {' | '.join(cells)} |", flush=True)
                (args.output / "serving.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
