# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks and measures the GPU path on this machine, and adds to one report."""

import argparse
import compileall
import os
import sys
import time
from pathlib import Path

from tools.check.gpu_kit import shims
from tools.check.gpu_kit.jobs import KIT, Verdict, execute
from tools.check.gpu_kit.scheduler import run_jobs
from tools.check.gpu_kit.steps import CACHE, STEPS, get_quick_steps, select_jobs
from tools.check.server import LOOPBACK

_SECONDS = 500  # of a step
_DESCRIBE = """
import torch, transformers, triton, vllm
sm = "%d%d" % torch.cuda.get_device_capability()
print(f"{torch.cuda.get_device_name()} (sm_{sm})", end="")
for module in (vllm, torch, triton, transformers):
    print(f", {module.__name__} {module.__version__}", end="")
"""


def _arguments() -> argparse.Namespace:
    full, quick = (
        "\n".join(f"  {number}  {step.title}" for number, step in steps.items())
        for steps in (STEPS, get_quick_steps())
    )
    parser = argparse.ArgumentParser(
        "run",
        description=__doc__,
        epilog=f"steps:\n{full}\n\nsteps with --quick:\n{quick}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("steps", type=int, nargs="*", choices=STEPS, help="without any, all of them")
    add("--only", default="", metavar="TEXT", help="only jobs with this in their name")
    add("--quick", action="store_true", help="the quick steps, in at most 8 minutes")
    add(
        "--seconds", type=float, help=f"each step's timeout; {_SECONDS} without --quick"
    )
    add(
        "--llama-cpp-source", type=Path, metavar="DIR", help="with --quick, time it too"
    )
    add("--report", type=Path, default=KIT / "report.md", help="the file to add to")
    add("--rehearse", action="store_true", help="on a faked card; needs a C++ compiler")
    args = parser.parse_args()
    if args.llama_cpp_source and not args.quick:
        parser.error("--llama-cpp-source requires --quick")
    return args


def _prepare(is_rehearsal: bool) -> str:
    """Sets up the jobs' environment, and describes the card."""
    if sys.version_info[:2] != (3, 12):
        sys.exit(f"{sys.executable} is not Python 3.12. Set PYTHON to one that is.")
    os.environ.update(LOOPBACK, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ["PYTHONPATH"] += f"{os.pathsep}{KIT / 'tools/check/gpu_kit/site'}"
    os.environ["VLLM_CACHE_ROOT"] = str(CACHE / "vllm")
    os.environ["TRITON_CACHE_DIR"] = str(CACHE / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE / "inductor")
    # By default, each server would start a compiler process for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ[shims.REHEARSAL] = "1" if is_rehearsal else ""
    for folder in ("vllm", "packages"):  # or each process would do it for itself
        compileall.compile_dir(KIT / folder, quiet=2, workers=0)
    verdict, text = execute(
        [sys.executable, "-c", _DESCRIBE], {}, time.monotonic() + 300
    )
    if verdict != Verdict.PASSED:
        needs = "a GPU with its driver, torch 2.11 or newer, triton and transformers"
        sys.exit(f"{text}\nThe kit needs {needs}. --rehearse fakes the GPU.")
    return text.splitlines()[-1]


def _add(report: Path, heading: str, text: str = "") -> None:
    print(heading.lstrip("# "), flush=True)
    with report.open("a", encoding="utf-8") as file:
        file.write(f"{heading}\n\n" + (f"```\n{text.strip()}\n```\n\n" if text else ""))


def main() -> None:
    start, args = time.monotonic(), _arguments()
    steps = get_quick_steps(args.llama_cpp_source) if args.quick else STEPS
    selected = select_jobs(steps, args.steps, args.only, args.rehearse)
    card, has_failed = _prepare(args.rehearse), False
    step_start = start
    for number, jobs in selected.items():
        step = steps[number]
        _add(args.report, f"# Step {number}: {step.title}", card)
        deadline = step_start + (args.seconds or _SECONDS)
        if step.quick_deadline and not args.seconds:
            deadline = start + step.quick_deadline
        for job, (verdict, text), seconds in run_jobs(jobs, step.max_jobs, deadline):
            _add(args.report, f"## {job.name}: {verdict}, {seconds:.0f} s", text)
            has_failed |= verdict not in (Verdict.PASSED, Verdict.SKIPPED)
        _add(args.report, f"Step {number} took {time.monotonic() - step_start:.0f} s.")
        step_start = time.monotonic()
    print(f"The report is {args.report}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
