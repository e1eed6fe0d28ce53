# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plots decode or prefill, with the projection and the baseline marked."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.node.references import REFERENCES
from benchmarks.node.results import MTP, Point

_AXES = {"streams": "Streams", "context": "Tokens in each prompt"}


def _panel(axes: Axes, kind: str, along: str, found: dict[str, list[Point]]) -> None:
    """The other quantity stays at its least."""
    other = "context" if along == "streams" else "streams"
    rated = [p for points in found.values() for p in points if p.median(kind)]
    least = min(getattr(point, other) for point in rated)
    labels = {"x": "Projected", "D": "Baseline, self-reported"}
    ticks: set[int] = set()
    for variant, points in found.items():
        line = [p for p in points if p.median(kind) and getattr(p, other) == least]
        color = "tab:orange" if variant == MTP else "tab:blue"
        xs, ys = [getattr(p, along) for p in line], [p.median(kind) or 0 for p in line]
        ticks.update(xs)
        axes.plot(xs, ys, "o-", color=color, label=f"Measured {variant}")
        for x, point in zip(xs, line, strict=True):
            if beside := REFERENCES.get((kind, variant, point.streams, point.context)):
                for mark, rate in (("x", beside.projected), ("D", beside.baseline)):
                    label = labels.pop(mark, None)
                    axes.plot(x, rate, mark, c=color, fillstyle="none", label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(ticks), [f"{tick:,}" for tick in sorted(ticks)])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    title = f"{_AXES[other]}: {least:,}"
    axes.set(xlabel=_AXES[along], ylabel="Tokens/s, all streams", title=title)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def write(kind: str, found: dict[str, list[Point]], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, along in zip(figure.subplots(1, 2), _AXES, strict=True):
        _panel(axes, kind, along, found)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
