# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""From launch to first token, beside stock vLLM's import of its engine."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.build import compose
from tools.build.upstream import ROOT
from tools.check.server import LOOPBACK, serve

_IMPORT = "import os, vllm.v1.engine.async_llm, vllm.v1.engine.core; os._exit(0)"


def _import_seconds(stock: str) -> float:
    start = time.perf_counter()
    env = os.environ | LOOPBACK
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-c", _IMPORT], cwd=stock, env=env, check=True)
    return time.perf_counter() - start


def _launch_seconds(model: str) -> float:
    start = time.perf_counter()
    with serve(model) as server:
        server.post("/v1/completions", prompt=[1], max_tokens=1)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=ROOT / "examples/tiny-glm5.gguf")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as stock:
        compose.unpack(Path(stock))
        # The first round fills the caches of bytecode, pages and configs.
        _, *rounds = (
            (_import_seconds(stock), _launch_seconds(args.model))
            for _ in range(1 + args.rounds)
        )
    medians = []
    names = "Stock import", "Launch to first token"
    for name, times in zip(names, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{name}: {medians[-1]:.1f} s ({min(times):.1f} to {max(times):.1f})")
    print(f"Ratio: {medians[1] / medians[0]:.2f}×")


if __name__ == "__main__":
    main()
