# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Throughput, load time and memory on one GGUF file, taking turns with llama.cpp.

Options that are not listed here go to `vllm serve`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp
from benchmarks.serving.comparison import ours, peer, results, workloads
from tools.build.upstream import ROOT

_FLASH_ATTENTION = ("on", "off")


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a GGUF reference")
    add("--peer", choices=["llama.cpp"], help="without it, only ours is measured")
    add(
        "--peer-binary", type=Path, help="a llama-batched-bench, instead of building it"
    )
    add("--peer-option", action="append", default=[], help="as --peer-option=-ub=2048")
    add("--tensor-parallel-size", type=int, default=1)
    both = "for both engines, on GPUs"
    add("--cpu-moe", "-cmoe", action="store_true", help=both)
    layers = f"{both}. `vllm gguf plan` gives the number for auto"
    add("--n-cpu-moe", "-ncmoe", type=int, metavar="N", help=layers)
    add("--cpu-moe-threads", type=int, metavar="N", help=both)
    add("--rounds", type=int, default=3)
    add("--long", type=int, default=8192, help="the long prompt's tokens; 0 for none")
    add("--long-rounds", type=int, help="how many of the rounds have the long prompt")
    add(
        "--long-flash-attn",
        nargs="+",
        choices=_FLASH_ATTENTION,
        default=_FLASH_ATTENTION,
        help="the peer's settings to try on it. Other workloads try both",
    )
    add("--decode-only", action="store_true", help="time only one stream's decode")
    add(
        "--wait-for-idle",
        type=float,
        default=0,
        metavar="SECONDS",
        help="repeat a workload that other programs disturb, for up to this long",
    )
    add("--output", type=Path, default=ROOT / "build/throughput", help="a folder")
    args, rest = parser.parse_known_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.wait_for_idle >= 0:
        parser.error("--wait-for-idle must be at least 0")
    if args.decode_only:
        args.long = 0
    return args, rest


def _facts(model: str) -> dict[str, Any]:
    local = Path(model).absolute() if Path(model).exists() else model
    command = [
        sys.executable,
        "-m",
        "benchmarks.serving.comparison.machine",
        str(local),
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr.strip())
    return json.loads(result.stdout.splitlines()[-1])


def _host_flags(args: argparse.Namespace) -> list[object]:
    """Both engines spell them alike."""
    some = ["--n-cpu-moe", args.n_cpu_moe] if args.n_cpu_moe else []
    return [*["--cpu-moe"] * args.cpu_moe, *some]


def _options(
    args: argparse.Namespace, facts: dict[str, Any]
) -> tuple[list[object], list[object]]:
    """Ours, and the peer's."""
    model, gpus = facts["model"], facts["hardware"]["gpus"]
    threads, ranks = facts["hardware"]["threads"], args.tensor_parallel_size
    context = max(args.long, 512) + 64
    if context > model["context"]:
        sys.exit(f"{args.model}: its context is {model['context']}. Lower --long.")
    options = ["--tensor-parallel-size", ranks, "--max-model-len", context]
    if args.cpu_moe_threads:
        options += ["--cpu-moe-threads", threads := args.cpu_moe_threads]
    peer_options: list[object] = ["--threads", threads, "--threads-batch", threads]
    if gpus:
        devices = ",".join(f"CUDA{index}" for index in range(ranks))
        peer_options += ["--n-gpu-layers", "all", "--device", devices]
    else:  # only as much cache as the workloads need, which is what llama.cpp takes
        options += ["--block-size", 16, "--num-gpu-blocks-override", context // 16 + 64]
    peer_options += [
        word for option in args.peer_option for word in option.split("=", 1)
    ]
    return options + _host_flags(args), peer_options + _host_flags(args)


def _rounds(
    args: argparse.Namespace, extra: list[str], facts: dict[str, Any]
) -> results.Rounds:
    model, gpus = facts["model"], facts["hardware"]["gpus"]
    threads, ranks = facts["hardware"]["threads"], args.tensor_parallel_size
    options, peer_options = _options(args, facts)
    rounds: results.Rounds = {results.OURS: []}
    if args.peer:
        rounds[args.peer] = []
        binary = args.peer_binary or llama_cpp.build(
            "llama-batched-bench", for_gpus=bool(gpus)
        )
        facts["versions"][args.peer] = (
            binary.name if args.peer_binary else f"llama-cpp-python {llama_cpp.VERSION}"
        )
    short = workloads.SHORT[:1] if args.decode_only else workloads.SHORT
    for index in range(args.rounds):
        work = dict.fromkeys(short, _FLASH_ATTENTION)
        if args.long and index < (args.long_rounds or args.rounds):
            work[workloads.long(args.long)] = args.long_flash_attn
        # The order alternates, since one engine's run affects the speed of the next.
        for engine in list(rounds)[:: -1 if index % 2 else 1]:
            if engine == results.OURS:
                each = 0 if gpus else max(1, threads // ranks)
                figures = ours.measure(
                    model["path"],
                    options=[*options, *extra],
                    workloads=list(work),
                    vocabulary=model["vocabulary"],
                    threads=each,
                    patience=args.wait_for_idle,
                )
            else:
                figures = peer.measure(
                    binary, model["path"], peer_options, work, args.wait_for_idle
                )
            rounds[engine].append(figures)
            shown = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
            print(f"Round {index + 1}, {engine}: {shown}", file=sys.stderr, flush=True)
    return rounds


def main() -> None:
    args, extra = _arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    facts = _facts(args.model)
    rounds = _rounds(args, extra, facts)
    summary, hardware = results.summarize(rounds, args.long), facts["hardware"]

    devices = args.tensor_parallel_size if hardware["gpus"] else 1
    bandwidth = devices * hardware["read_bytes_per_second"]
    shares = {
        engine: found["median"] * facts["model"]["bytes_per_token"] / bandwidth
        for engine, found in summary["decode"]["engines"].items()
        if not (hardware["gpus"] and _host_flags(args))  # two memories share the work
    }
    machine = (
        f"{devices} × {hardware['gpus'][0]}"
        if hardware["gpus"]
        else f"{hardware['threads']} threads of {hardware['cpu']}"
    )
    title = f"{Path(facts['model']['path']).name} on {machine}"
    print(f"{title}; {hardware['kernels']}\n\n{results.table(summary)}\n")
    shown = ", ".join(
        f"{engine} {share:.0%} ({share * bandwidth / 1e9:,.1f} GB/s)"
        for engine, share in shares.items()
    )
    if shown:
        print(
            f"Decode as a share of {bandwidth / 1e9:,.1f} GB/s, by torch.sum: {shown}"
        )

    facts |= {"arguments": sys.argv[1:], "summary": summary, "rounds": rounds}
    facts["decode_share_of_bandwidth"] = shares
    (args.output / "throughput.json").write_text(json.dumps(facts, indent=1))
    results.plot(summary, title, args.output / "throughput.png")
    print(f"Wrote throughput.json and throughput.png in {args.output}")


if __name__ == "__main__":
    main()
