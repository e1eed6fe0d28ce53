# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Medians and ratios of the rounds, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.serving.comparison.workloads import FIGURES

OURS = "ours"
Rounds = dict[str, list[dict[str, float]]]
"""Each round's figures, by engine."""


def summarize(rounds: Rounds, long: int) -> dict[str, dict[str, Any]]:
    summary = {}
    for name, figure in FIGURES.items():
        engines = {}
        for engine, runs in rounds.items():
            if values := [run[name] for run in runs if name in run]:
                spread = {"min": min(values), "max": max(values), "runs": len(values)}
                engines[engine] = {"median": statistics.median(values)} | spread
        if engines:
            ours, *peer = (engine["median"] for engine in engines.values())
            summary[name] = {
                "title": figure.title.format(long=long),
                "unit": figure.unit,
                "engines": engines,
                "ratio": ours / peer[0] if peer else None,
            }
    return summary


def _cell(found: dict[str, float]) -> str:
    if found["runs"] == 1:
        return f"{found['median']:.2f} (one run)"
    return "{median:.2f} ({min:.2f} to {max:.2f})".format(**found)


def table(summary: dict[str, dict[str, Any]]) -> str:
    engines = list(summary["decode"]["engines"])
    rows = [["Measure", *engines, "Ratio"], ["---"] * (len(engines) + 2)]
    for row in summary.values():
        ratio = f"{row['ratio']:.2f}×" if row["ratio"] else ""
        cells = map(_cell, row["engines"].values())
        rows.append([f"{row['title']}, {row['unit']}", *cells, ratio])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(summary: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    """A panel for each measure, since their scales differ. Whiskers span the rounds."""
    figure = Figure(figsize=(7, 0.5 + 0.85 * len(summary)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    for axes, row in zip(figure.subplots(len(summary)), summary.values(), strict=True):
        for color, (engine, found) in zip(
            ("tab:blue", "tab:gray"), row["engines"].items(), strict=False
        ):
            median = found["median"]
            whiskers = [[median - found["min"]], [found["max"] - median]]
            bars = axes.barh(engine, median, xerr=whiskers, color=color)
            axes.bar_label(bars, fmt="%.2f", padding=4, fontsize=8)
        better = "more" if row["unit"] == "tokens/s" else "less"
        text = f"{row['title']}, {row['unit']} ({better} is better)"
        axes.set_title(text, loc="left", fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
