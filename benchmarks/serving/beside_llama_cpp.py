# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decode, prefill and peak memory on the CPU, taking turns with llama.cpp.

Ours are timed through the OpenAI server, with the prefix cache off. The peer's come
from llama-bench, which neither samples nor serves.
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path

import cpuinfo
import psutil

from benchmarks import llama_cpp
from tools.check.server import Server, serve
from vllm.utils.torch_utils import available_cpu_count

PROMPT, TOKENS = 512, 64
CACHE_BYTES = 64 << 20


def _seconds(server: Server, prompt: int, tokens: int) -> float:
    ids = [random.randrange(256) for _ in range(prompt)]
    start = time.perf_counter()
    # Sampled tokens vary, and so reach many experts, as llama-bench's random ones do.
    reply = server.post(
        "/v1/completions", prompt=ids, max_tokens=tokens, ignore_eos=True
    )
    assert reply["usage"]["completion_tokens"] == tokens
    return time.perf_counter() - start


def measure(server: Server) -> dict[str, float]:
    decode = _seconds(server, prompt=1, tokens=1 + TOKENS)
    decode -= _seconds(server, prompt=1, tokens=1)
    prefill = _seconds(server, prompt=PROMPT, tokens=1)
    return {"prefill": PROMPT / prefill, "decode": TOKENS / decode}


def peak_resident_bytes(server: Server) -> int:
    """The sum of each process's own peak, which counts shared libraries repeatedly."""
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    statuses = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in family)
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))


def _summary(values: list[float]) -> str:
    return f"{statistics.median(values):6.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from `make_glm5.py slice`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-bench", type=Path, help="instead of building one")
    args = parser.parse_args()
    peer = args.llama_bench or llama_cpp.build("llama-bench")
    threads = available_cpu_count()

    ours, theirs = [], []
    options = ["--max-model-len", 4096, "--kv-cache-memory-bytes", CACHE_BYTES]
    env = {"OMP_NUM_THREADS": str(threads)}
    with serve(args.model, *options, "--no-enable-prefix-caching", env=env) as server:
        measure(server)
        for _ in range(args.rounds):
            theirs.append(llama_cpp.bench(peer, args.model, threads, PROMPT, TOKENS))
            ours.append(measure(server))
        peak = peak_resident_bytes(server)
        kernels = ", ".join(sorted({r.backend for r in server.get_backends()}))

    print(f"{cpuinfo.get_cpu_info()['brand_raw']}; {kernels}")
    print(f"tokens/s, the median of {args.rounds} rounds and their range")
    for name in ("decode", "prefill"):
        mine, other = ([run[name] for run in runs] for runs in (ours, theirs))
        ratio = statistics.median(mine) / statistics.median(other)
        print(
            f"{name:8} ours {_summary(mine)}  llama.cpp {_summary(other)}  {ratio:.2f}x"
        )
    size = args.model.stat().st_size
    print(
        f"peak resident memory {peak / 1e9:.2f} GB, for a file of {size / 1e9:.2f} GB "
        f"and a cache of {CACHE_BYTES / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
