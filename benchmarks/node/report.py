# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns results into one Markdown file and its plots."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.node import plots
from benchmarks.node.markdown import row, table
from benchmarks.node.references import DESCRIPTION, REFERENCES
from benchmarks.node.results import Point, Results, Status

FILE = "report.md"
ANSWERS = "Answers"
_KINDS = {
    "decode": "All streams' tokens a second, while every stream is decoding.",
    "prefill": "All prompts' tokens, over the time until every answer has begun.",
}
_GLM_5_LAYERS, _CARDS = 78, 8


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _machine(facts: dict[str, Any]) -> str:
    gpus = [f"{n} × {name}" for name, n in Counter(facts.get("gpus", ())).items()]
    host = [f"{facts['cores']} cores of {facts['cpu']}"] if "cpu" in facts else []
    return ", ".join(gpus + host) or "unknown"


def _is_the_setting(facts: dict[str, Any]) -> bool:
    cards = [name for name in facts.get("gpus", ()) if "RTX PRO 6000" in name]
    return len(cards) == _CARDS and facts.get("layers") == _GLM_5_LAYERS


def _head(results: Results) -> Iterator[str]:
    facts = results.facts
    yield f"# Node report: {facts['model']}\n"
    if facts["rehearsal"]:
        yield "> **A rehearsal on faked cards. Its speeds mean nothing.**\n"
    checks = [s for name, s in results.steps.items() if name.startswith(ANSWERS)]
    if any(step.status == Status.FAILED for step in checks):
        yield "> **The model's answers failed their check. Trust no speed below.**\n"
    versions = ", ".join(f"{k} {v}" for k, v in facts.get("versions", {}).items())
    yield f"- Machine: {_machine(facts)}\n- Software: {versions or 'unknown'}"
    yield from (f"- Command: `{command}`" for command in facts["commands"])
    yield "\n" + table("Step", "Result", "", "Took", "Ended")
    for name, step in results.steps.items():
        yield row(name, step.status, step.summary, f"{step.seconds:,.0f} s", step.ended)


def _rates(kind: str, variant: str, point: Point) -> list[str]:
    rates, median = getattr(point, kind), point.median(kind)
    beside = REFERENCES.get((kind, variant, point.streams, point.context))
    measured = f"Not measured: {point.obstacle}"
    if median:
        spread = f" ({_number(min(rates))} to {_number(max(rates))})"
        measured = f"**{_number(median)}**" + spread * (len(rates) > 1)
    if not beside:
        return [measured, "", "", ""]
    share = f"{median / beside.projected:.0%}" if median else ""
    return [measured, f"{beside.projected:,}", share, f"{beside.baseline:,}"]


def _speed(kind: str, results: Results, folder: Path) -> Iterator[str]:
    yield f"\n## {kind.title()}\n\n{_KINDS[kind]} Medians, with their ranges.\n"
    if any(p.median(kind) for points in results.points.values() for p in points):
        title = kind.title() + ", rehearsed" * results.facts["rehearsal"]
        plots.write(kind, results.points, title, folder / f"{kind}.png")
        yield f"![{title} over concurrency and context]({kind}.png)\n"
    more = ["Tokens a step"] * (kind == "decode")
    titles = "Measured", "Projected", "Of the projection", "Baseline", *more
    yield table("Server", "Prompt", "Streams", *titles)
    for variant, points in results.points.items():
        for point in points:
            step = f"{point.tokens_per_step:.2f}" if point.tokens_per_step else ""
            cells = *_rates(kind, variant, point), *[step] * len(more)
            yield row(variant, f"{point.context:,}", point.streams, *cells)


def _lines(results: Results, folder: Path) -> Iterator[str]:
    yield from _head(results)
    if any(results.points.values()):
        yield f"\n{DESCRIPTION} An empty cell has no such figure."
        if not _is_the_setting(results.facts):
            yield "**This run is not known to have that model and machine.**"
        for kind in _KINDS:
            yield from _speed(kind, results, folder)
    for name, step in results.steps.items():
        if step.details:
            yield f"\n## {name}\n\n{step.details}"


def write(results: Results, folder: Path) -> None:
    results.save(folder)
    (folder / FILE).write_text("\n".join(_lines(results, folder)) + "\n", "utf-8")
