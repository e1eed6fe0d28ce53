# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks this node, measures a model on it, and writes one report.

Options that are not listed here go to `vllm serve`. See docs/node-report.md.
"""

import argparse
import importlib.util
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from benchmarks.node import answers, checks
from benchmarks.node.results import MTP, PLAIN, Results, Status
from tools.build.upstream import ROOT
from tools.check.server import VLLM, Remote

_STEPS = ("doctor", "kernels", "example", "plain", "mtp")
_REHEARSAL = ROOT / "tools/check/rehearsal/site"
_EXTRA = ("matplotlib", "pytest")


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", help="a GGUF reference")
    add("--url", help="of a server that already runs the model. It takes VLLM_API_KEY")
    add("--tensor-parallel-size", "-tp", type=_positive, help="all GPUs by default")
    add("--steps", nargs="+", choices=_STEPS, help="by default, all that apply")
    sizes = {"type": _positive, "nargs": "+", "metavar": "N"}
    add("--concurrency", default=[1, 4, 16, 32], **sizes)  # type: ignore[arg-type]
    add("--contexts", default=[2048, 8192, 32768, 131072], **sizes)  # type: ignore[arg-type]
    add("--tokens", type=_positive, default=256, help="that each stream decodes")
    add("--rounds", type=_positive, default=3)
    add("--questions", type=Path, default=answers.QUESTIONS, metavar="FILE")
    add("--needle", type=int, default=8192, help="the long question's tokens, or 0")
    add("--start-timeout", type=_positive, default=7200, metavar="SECONDS")
    add(
        "--output",
        type=Path,
        help="a folder. By default a new one in build/node-report",
    )
    add("--add", action="store_true", help="add to the report in --output")
    add("--rehearse", action="store_true", help="on faked cards")
    args, rest = parser.parse_known_args()
    if not (args.model or args.url):
        parser.error("name a --model, or the --url of a running server")
    if args.url and not args.url.startswith(("http://", "https://")):
        parser.error(f"--url {args.url} must start with http:// or https://")
    if args.url and rest:
        parser.error(f"{rest[0]} is for `vllm serve`, and --url starts no server")
    if any(word.replace("_", "-").startswith(("--spec", "-sc")) for word in rest):
        parser.error("to measure other drafts, start that server and name its --url")
    if args.add and not args.output:
        parser.error("--add needs the earlier report's folder in --output")
    if args.needle < 0:
        parser.error("--needle must be at least 0")
    try:
        args.questions = answers.read(args.questions)
    except (OSError, ValueError) as error:
        parser.error(f"--questions {args.questions}: {error}")
    if args.model and Path(args.model).exists():
        args.model = str(Path(args.model).absolute())
    return args, rest


def _require_the_extra() -> None:
    missing = [name for name in _EXTRA if not importlib.util.find_spec(name)]
    if missing := missing + ["vllm"] * (not VLLM.exists()):
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}. Install the wheel "
            "with its extra, as in `pip install 'vllm-….whl[gguf-bench]'`."
        )


def _results(args: argparse.Namespace, folder: Path) -> Results:
    facts = {"model": args.model or args.url, "rehearsal": args.rehearse}
    if not args.add and any(folder.glob("results.json")):
        sys.exit(f"error: {folder} has a report. Name another folder, or pass --add.")
    results = Results.load(folder) if args.add else Results(facts | {"commands": []})
    earlier = results.facts
    # A server's address does not say which model it had.
    names = {
        name for name in (args.model, earlier["model"]) if name and "://" not in name
    }
    if earlier["rehearsal"] != args.rehearse or len(names) > 1:
        sys.exit(f"error: {folder} has another model or machine. Name another folder.")
    earlier["commands"].append(shlex.join(["python", "-m", __package__, *sys.argv[1:]]))
    return results


def main() -> None:
    args, extra = _arguments()
    _require_the_extra()
    from benchmarks.node import report, speed  # these need the extra
    from benchmarks.node.run import Run, Trial

    # So that a closed terminal, too, ends the servers that were started here.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    now = time.strftime("%Y%m%d-%H%M%S")
    folder = (args.output or ROOT / "build/node-report" / now).absolute()
    results = _results(args, folder)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The report grows in {folder / report.FILE}")
    search = filter(None, [str(_REHEARSAL), os.getenv("PYTHONPATH")])
    faked = {"PYTHONPATH": os.pathsep.join(search)} if args.rehearse else {}
    run = Run(node := checks.Node(folder, faked), results)

    run.step("The machine", run.learn)
    if args.model:
        run.step("The model's header", lambda: run.learn(args.model))
    gpus = len(results.facts.get("gpus", ()))
    layout = ["--tensor-parallel-size", args.tensor_parallel_size or gpus or 1]
    # A faked card serves on the CPU's kernels.
    level = results.facts.get("cpu_level") if args.rehearse or not gpus else None
    # The kernels and the example would take memory from a running server.
    steps = args.steps or (("doctor", "plain", "mtp") if args.url else _STEPS)
    reason = "Not in --steps." if args.steps else "The running server holds the GPUs."
    for key, name, action in (
        ("doctor", "The doctor", lambda: checks.doctor(node)),
        (
            "kernels",
            "The kernels",
            lambda: checks.kernels(checks.Node(folder, {}), level),
        ),
        ("example", "The example model", lambda: checks.example(node, layout)),
    ):
        if key in steps:
            run.step(name, action)
        else:
            run.skip(name, reason)

    grid = speed.Grid(args.concurrency, args.contexts, args.tokens, args.rounds)
    trial = Trial(args.questions, args.needle, grid)
    variants = [v for key, v in (("plain", PLAIN), ("mtp", MTP)) if key in steps]
    if args.url and variants:
        url = args.url.rstrip("/").removesuffix("/v1")
        run.running(Remote(url, os.getenv("VLLM_API_KEY")), trial)
    for variant in () if args.url else variants:
        if variant == MTP and results.facts.get("has_mtp") is False:
            run.skip(f"Speed {MTP}", "The file has no MTP layer.")
            continue
        # As `vllm gguf plan` assumes, with as long a context as fits.
        defaults = [
            "--max-model-len",
            "auto",
            *["--gpu-memory-utilization", 0.9] * bool(gpus),
        ]
        arguments = [args.model, *layout, *defaults, *extra]
        run.launched(variant, arguments, trial, args.start_timeout)

    failed = [name for name, s in results.steps.items() if s.status == Status.FAILED]
    print(f"Wrote {folder / report.FILE}")
    sys.exit(f"Failed: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
