# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The job that times the fused layer at two commits, and prints both in one table."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools.check.gpu_kit.jobs import KIT, Job, Outcome, Verdict, execute

BASELINE = KIT / "baseline"
COMMIT_FILE = "COMMIT"
LayerTimes = dict[tuple[str, str], float]
"""µs per layer by batch size and context length, which are kept as printed."""
_CASE_HEADING = re.compile(r"^### Tokens: (\S+), context: (\S+).*$", re.MULTILINE)
_FIRST_DATA_ROW = re.compile(r"\| µs per layer \|.*\n.*\n\|[^|]*\| ([\d.]+) \|")


def parse_layer_times(output: str) -> LayerTimes:
    """Reads `benchmarks.kernels.fused_layer`'s times at the default settings."""
    _, *parts = _CASE_HEADING.split(output)
    cases = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return {
        (tokens, context): float(match[1])
        for tokens, context, section in cases
        if (match := _FIRST_DATA_ROW.search(section))
    }


def format_comparison(commit: str, baseline: LayerTimes, current: LayerTimes) -> str:
    lines = [f"| Tokens | Context | {commit}, µs | Current, µs | Speedup |"]
    lines.append("| --- " * 5 + "|")
    for case in current | baseline:
        old_us, new_us = baseline.get(case), current.get(case)
        cells = [*case, *(f"{us:.1f}" if us else "-" for us in (old_us, new_us))]
        cells.append(f"{old_us / new_us:.2f}×" if old_us and new_us else "-")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


@dataclass(frozen=True)
class BaselineComparison(Job):
    """Runs `command` in the kit, and then in the baseline's tree."""

    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    directory: Path = BASELINE

    def _get_baseline_env(self) -> dict[str, str]:
        paths = os.getenv("PYTHONPATH", "").split(os.pathsep)
        paths = [str(self.directory), *(path for path in paths if path != str(KIT))]
        return {
            **self.env,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            # Settings that were tuned for the current kernels must not apply.
            "VLLM_CACHE_ROOT": str(self.directory / "cache"),
        }

    def run(self, until: float) -> Outcome:
        commit = (self.directory / COMMIT_FILE).read_text()
        current = execute(self.command, self.env, until)
        old = execute(self.command, self._get_baseline_env(), until, self.directory)
        times = parse_layer_times(old.text), parse_layer_times(current.text)
        sections = [
            f"Time per layer:\n\n{format_comparison(commit, *times)}",
            f"Current: {current.verdict}\n\n{current.text.strip()}",
            f"Baseline {commit}: {old.verdict}\n\n{old.text.strip()}",
        ]
        verdict = old.verdict if current.verdict == Verdict.PASSED else current.verdict
        if verdict == Verdict.PASSED and not times[0].keys() & times[1].keys():
            verdict = Verdict.FAILED
            sections.insert(1, "No case has a time per layer in both outputs.")
        return Outcome(verdict, "\n\n".join(sections))
