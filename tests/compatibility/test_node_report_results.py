# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`--add` opens a node report that 26bd8eb stored. The sample's figures are made up."""

import json
import shutil
from pathlib import Path

from benchmarks.node import report
from benchmarks.node.checks import Node
from benchmarks.node.results import FILE, Outcome, Results, Status
from benchmarks.node.run import Run

SAMPLE = Path(__file__).with_name("26bd8eb") / "node-report" / FILE


def test_stored_report_keeps_its_results_when_a_step_is_added(tmp_path):
    shutil.copy(SAMPLE, tmp_path)
    run = Run(Node(tmp_path, {}), Results.load(tmp_path))
    run.step("Added", lambda: Outcome(Status.PASSED, "A new step."))
    text = (tmp_path / report.FILE).read_text()
    assert "| without MTP | 2,048 | 1 | **80** (70 to 90) |" in text
    assert "| Added | passed |" in text
    saved = json.loads((tmp_path / FILE).read_text())
    del saved["steps"]["Added"]
    assert saved == json.loads(SAMPLE.read_text())
