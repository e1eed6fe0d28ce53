# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Judges a record, and writes the report."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.cli.gguf.doctor import all_reduces, hardware, host
from vllm.entrypoints.cli.gguf.doctor.findings import Finding, Status
from vllm.entrypoints.cli.gguf.doctor.record import Record
from vllm.transformers_utils.gguf import printable

_WIDTH, _INDENT = 100, 24


def _findings(record: Record) -> Iterator[Finding]:
    node, measurements = record.node, record.measurements
    yield from hardware.driver_and_cards(node)
    if not node.cards:
        return
    yield from hardware.links(node)
    if len(node.cards) == 1:
        return
    yield from hardware.topology(node)
    yield from hardware.peer_access(node)
    if node.pairs("pcie", "none", None):  # NVLink is subject to none of these
        trials = measurements.trials if measurements else ()
        yield from hardware.bar1(node)
        yield from host.acs(node)
        yield from host.iommu(node)
        yield from host.hmm(node, has_hung=any(trial.hung for trial in trials))
        yield from host.forced_p2p(node, all_reduces.rate_kernels(node, measurements))
    yield from host.shared_memory(node)
    yield from all_reduces.nccl_settings(node)
    yield from all_reduces.measured(node, measurements)


def report(record: Record) -> dict[str, Any]:
    findings = list(_findings(record))
    statuses = [finding.status for finding in findings]
    problems, unchecked = map(statuses.count, (Status.PROBLEM, Status.UNCHECKED))
    return {
        "ok": not (problems or unchecked),
        "problems": problems,
        "unchecked": unchecked,
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "settings": all_reduces.settings_to_use(record.node, record.measurements),
        "record": dataclasses.asdict(record),
    }


def _paragraph(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=label.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _verdict(problems: int, unchecked: int) -> str:
    found = f"{problems or 'No'} problem{'s' * (problems > 1)} found"
    rest = f"{unchecked} point{'s' * (unchecked > 1)} could not be checked"
    return f"{found}. {rest}." if unchecked else f"{found}."


def as_text(report: dict[str, Any], record: Record) -> str:
    lines = []
    for finding in report["findings"]:
        status = finding["status"]
        label = status.upper() if status == Status.PROBLEM else status
        lines += _paragraph(f"{label:11}{finding['check']}", finding["text"])
        if finding["remedy"]:
            lines += _paragraph("", f"Remedy: {finding['remedy']}")
        lines += [" " * (_INDENT + 2) + command for command in finding["commands"]]
    if record.measurements:
        lines += ["", *record.measurements.table()]
    if settings := report["settings"]:
        width = max(map(len, settings))
        lines += ["", "Settings for `vllm serve`:"]
        lines += [f"  {name:{width}}  {reason}" for name, reason in settings.items()]
    lines += ["", _verdict(report["problems"], report["unchecked"])]
    return "\n".join(map(printable, lines))
